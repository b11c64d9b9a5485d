"""The previews and the exported file of one per-rank program."""

import functools
import threading

from hp_explore.codegen.emit.listing import Form, Forward
from hp_explore.codegen.emit.namespace import Namespace
from hp_explore.codegen.exported import python_file
from hp_explore.codegen.file.assemble import file_text, forwards_text
from hp_explore.codegen.file.contents import Contents, ExportedCall
from hp_explore.codegen.file.step_notes import no_file_can
from hp_explore.codegen.modules.module_call import ModuleCall
from hp_explore.codegen.patcher.original import original_lines
from hp_explore.codegen.select import Selector
from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.program import Region
from hp_explore.inference.steps import RankProgram


class Generated:
    """The code of one per-rank program. Each part is generated when it is first asked for."""

    def __init__(self, ranks: RankProgram) -> None:
        self._ranks = ranks
        self._lock = threading.RLock()  # A preview may be drawn while an export runs.

    @functools.cached_property
    def _selector(self) -> Selector:
        return Selector(self._ranks, Namespace())

    @functools.cached_property
    def _call(self) -> ExportedCall:
        with self._lock:
            call = ExportedCall(self._selector)
            _ = call.variants
            return call

    @functools.cached_property
    def text(self) -> str:
        """The standalone file. It accepts other sizes and modes where the code is right.

        For a plan that no file can run, it has only the reasons and the forwards.
        """
        if reasons := list(no_file_can(self._ranks)):
            with self._lock:
                return forwards_text(self._call, reasons)
        return python_file(self._ranks)  # With a selector of its own: no preview waits for it.

    @functools.cached_property
    def text_as_traced(self) -> str:
        """The file for the traced call alone, which is quicker to make. Runs use it."""
        with self._lock:
            return file_text(Contents([self._call], zero=0))

    @functools.cached_property
    def forwards(self) -> list[Forward]:
        """Every distinct forward, the root's first."""
        return [self._forward(each.calls[0], tuple(each.modules)) for each in self._call.variants]

    def preview(self, region: Region | None = None) -> Forward:
        """The code that does the work of one call of a module, or of the root."""
        with self._lock:
            calls, region = self._selector.calls, region or self._ranks.program.root
            host = self._selector.host(calls.by_region.get(region) or calls.in_control[region])
            inside = f"{region.name} has no forward of its own here; this is its caller's. "
            return self._forward(host, (host.region.name,), inside * (host.region is not region))

    def _forward(self, call: ModuleCall, modules: tuple[str, ...], note: str = "") -> Forward:
        with self._lock:
            rewrite = self._selector.rewrite(call)
        original = tuple(original_lines(call))
        title = self._ranks.program.name if call.module is None else type(call.module).__name__
        generated = original if rewrite.form is Form.UNTOUCHED else rewrite.lines
        return Forward(title, modules, rewrite.form, note + rewrite.why, original, generated)


generated_for = cached_analysis(Generated)
