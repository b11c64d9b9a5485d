"""The exported file: the forwards, `parallelize`, and the plumbing that those use."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hp_explore.codegen.forms import Forms
from hp_explore.codegen.frames import Frame
from hp_explore.codegen.library import global_names, needed
from hp_explore.codegen.listing import EDITED, UNTOUCHED, Rewrite
from hp_explore.codegen.name_lists import names_summary, names_text
from hp_explore.codegen.namespace import Borrowed, import_block
from hp_explore.codegen.set_up import Leeway, parallelize_text, pipeline_stage_text
from hp_explore.codegen.spelling import WIDTH, in_comment, snake_case, unused

_DOCSTRING = '''\
"""A parallel plan as plain PyTorch, written by hp_explore. Run it on every rank:

    model = parallelize(model, init_device_mesh(device_type, {shape}, mesh_dim_names={names}))

Each rank passes its shards of the inputs and gets its shards of the outputs. After `backward()`
on its own part of the loss, each `.grad` is its shard of the whole gradient.
"""'''
_PLUMBING = "# What follows is plumbing, the same for every plan that needs it."


@dataclass
class Variant:
    """One distinct forward, with the calls that it serves."""

    rewrite: Rewrite
    frames: list[Frame]

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(frame.region.name for frame in self.frames))


def variants_of(forms: Forms) -> list[Variant]:
    found: dict[object, Variant] = {}
    for frame, first in forms.in_use():
        rewrite = forms.rewrite(first)
        key = (type(frame.region.callee), rewrite.form, rewrite.text, frame.parent is None)
        found.setdefault(key, Variant(rewrite, [])).frames.append(frame)
    return list(found.values())


def file_text(forms: Forms, variants: Sequence[Variant], leeway: Leeway) -> str:
    namespace = forms.namespace
    functions: dict[str, str] = {}
    installing = []
    for variant in variants:
        if variant.rewrite.form != UNTOUCHED:
            name = _name(variant, forms, functions)
            functions[name] = _function(variant, name)
            installing.append(_installing(variant, name))
    parts = list(functions.values())
    origins = {
        name: namespace.bindings[name].origin
        for name in sorted(global_names("\n".join(parts)) & namespace.bindings.keys())
    }
    borrowed = {name: origin for name, origin in origins.items() if isinstance(origin, Borrowed)}
    parts.append(parallelize_text(forms, installing, borrowed, leeway))
    offered = ["MESH", "CONSTANTS", "issue"]
    if forms.outline.root.module is not None:
        offered += ["accumulating", "sharded_optimizer"]
        parts += [pipeline_stage_text(forms.ranks)] if forms.ranks.pipeline else []
    plumbing, names = needed([*global_names("\n".join(parts)), *offered])
    head = [_docstring(forms), "\n".join(_layouts(forms))]
    head += ["\n".join(section) for section in import_block(namespace.imports(names))]
    if borrowed:
        lines = [f"{name} = None" for name in borrowed]
        head.append("\n".join(["# These cannot be imported, so parallelize finds them.", *lines]))
    return "\n\n\n".join(["\n\n".join(filter(None, head)), *parts, _PLUMBING, *plumbing]) + "\n"


def _name(variant: Variant, forms: Forms, taken: dict[str, str]) -> str:
    first = variant.frames[0]
    if first.parent is None:
        return "forward"
    name = f"{snake_case(type(first.module).__name__)}_forward"
    if name in taken:
        name = f"{snake_case(first.region.name.rpartition('.')[2])}_forward"
    return unused(name, taken, forms.namespace)


def _comment(text: str) -> list[str]:
    return textwrap.wrap(in_comment(text), WIDTH, initial_indent="# ", subsequent_indent="# ")


def _function(variant: Variant, name: str) -> str:
    callee = variant.frames[0].region.callee
    title = getattr(callee, "__name__", type(callee).__name__)
    where = "" if variant.modules == [""] else f" at {names_summary(variant.modules)}"
    text = re.sub(r"^def forward\(", f"def {name}(", variant.rewrite.text, count=1, flags=re.M)
    return "\n".join([*_comment(f"{title}{where}. {variant.rewrite.why}"), text])


def _installing(variant: Variant, name: str) -> str:
    is_edited = variant.rewrite.form == EDITED
    if variant.frames[0].module is None:
        return f"model = redecorated(model, {name})" if is_edited else f"model = {name}"
    return f"{'patch' if is_edited else 'install'}(model, {names_text(variant.modules)}, {name})"


def _docstring(forms: Forms) -> str:
    shape = forms.ranks.mesh.shape
    names = str(tuple(shape)).replace("'", '"')
    return _DOCSTRING.format(shape=tuple(shape.values()), names=names)


def _layouts(forms: Forms) -> Iterator[str]:
    ranks = forms.ranks
    given = {name: ranks.sources[value].local for name, value in ranks.program.inputs.items()}
    made = dict(zip(ranks.program.outputs, ranks.outputs, strict=True))
    for kind, locals_ in (("Input", given), ("Output", made)):
        for name, local in locals_.items():
            yield from _comment(f"{kind} {name}: {list(local.value.type.shape)} as {local.layout}")
