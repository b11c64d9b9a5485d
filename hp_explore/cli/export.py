"""`hp-explore export`: a plan in another form."""

import argparse
import sys
import warnings

from hp_explore.cli import loading
from hp_explore.cli.output import progress, show
from hp_explore.errors import PlanError
from hp_explore.exporters import FORMATS, export_text
from hp_explore.exporters.refusal import ExportError
from hp_explore.exporters.registry import format_for, script_text
from hp_explore.inference import partition
from hp_explore.plan.writing import write_file


def export(options: argparse.Namespace) -> int:
    output = options.output or FORMATS[options.format].filename
    chosen = FORMATS[options.format] if output == "-" else format_for(output, options.format)
    loading.protect_model_file(options, output)
    if options.script:
        loading.protect_model_file(options, options.script)
    loading.setting(options)  # A typing mistake shows before the slow part.
    rank_program = loading.planned(options)
    given = {"source": loading.function_source(options.model), **loading.setting(options)}
    script = options.script and script_text(rank_program, chosen.name, output, options.script)
    with progress(f"Writing {output}"):
        try:
            text = export_text(rank_program, chosen.name, **given)
        except ExportError as error:
            if error.nearest is None:
                raise
            if not options.nearest:
                raise PlanError(f"{error} Add --nearest to write that one.") from None
            warnings.warn(f"{error} That one is written.", stacklevel=1)
            text = export_text(partition(rank_program.program, error.nearest), chosen.name, **given)
    if output == "-":
        sys.stdout.buffer.write(text.encode())
    else:
        write_file(output, text)
        show(options, {}, f"Wrote {output}: {chosen.title}.")
    if script:
        write_file(options.script, script)
        show(options, {}, f"Wrote {options.script}, whose first lines say how to start it.")
    return 0
