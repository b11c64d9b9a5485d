"""The exported file: the forwards, `parallelize`, and the plumbing that those use."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hp_explore.codegen.emit.expressions import comment_lines, is_name, snake_case, unused, wrapped
from hp_explore.codegen.emit.imports import import_block
from hp_explore.codegen.emit.link_runtime import global_names, needed
from hp_explore.codegen.emit.listing import Form, Rewrite
from hp_explore.codegen.emit.name_lists import names_summary, names_text
from hp_explore.codegen.emit.namespace import Borrowed
from hp_explore.codegen.file.parallelize import parallelize_text, pipeline_stage_text
from hp_explore.codegen.file.traced_record import AcceptedCalls
from hp_explore.codegen.modules.module_call import ModuleCall
from hp_explore.codegen.select import Forms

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
    frames: list[ModuleCall]

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(frame.region.name for frame in self.frames))


def variants_of(forms: Forms) -> list[Variant]:
    found: dict[object, Variant] = {}
    for frame, first in forms.in_use():
        rewrite = forms.rewrite(first)
        ruling = forms.rulings.get(frame.region.name)
        key = type(frame.region.callee), frame.parent is None, rewrite.text, ruling
        found.setdefault(key, Variant(rewrite, [])).frames.append(frame)
    return list(found.values())


def file_text(forms: Forms, variants: Sequence[Variant], leeway: AcceptedCalls) -> str:
    namespace = forms.namespace
    functions: dict[str, str] = {}
    installing: list[tuple[int, str]] = []
    for variant in variants:
        if variant.rewrite.form is not Form.UNTOUCHED:
            name = _name(variant, forms, functions)
            functions[name] = _function(variant, name)
            depth = max(module.count(".") + bool(module) for module in variant.modules)
            installing += [(-depth, line) for line in _installing(variant, name, forms)]
    # Inner modules come first, so that a factory is given ones that have their forwards.
    lines = [line for _, line in sorted(installing, key=lambda entry: entry[0])]
    lines = lines or ["function = model"] * (forms.outline.root.module is None)
    lines += _on_this_device(variants)
    parts = list(functions.values())
    used = sorted(global_names("\n".join(parts)) & namespace.bindings.keys())
    bindings = {name: namespace.bindings[name] for name in used}
    borrowed = {name: x.origin for name, x in bindings.items() if isinstance(x.origin, Borrowed)}
    parts.append(parallelize_text(forms, lines, borrowed, leeway))
    offered = ["MESH", "CONSTANTS", "issue"]
    if forms.outline.root.module is not None:
        offered += ["accumulating", "sharded_optimizer"]
        parts += [pipeline_stage_text(forms.ranks)] if forms.ranks.pipeline else []
    plumbing, names = needed([*global_names("\n".join(parts)), *offered])
    head = [_docstring(forms), "\n".join(_layouts(forms))]
    if any(variant.rewrite.form is Form.EDITED for variant in variants):
        head.append("from __future__ import annotations")  # As its source's own file may have.
    head += import_block(namespace.imports(names))
    head.append("\n".join(f"{name} = {x.value}" for name, x in bindings.items() if not x.origin))
    if borrowed:
        unset = [f"{name} = None" for name in borrowed]
        head.append("\n".join(["# These cannot be imported, so parallelize finds them.", *unset]))
    return "\n\n\n".join(["\n\n".join(filter(None, head)), *parts, _PLUMBING, *plumbing]) + "\n"


def _name(variant: Variant, forms: Forms, taken: dict[str, str]) -> str:
    first = variant.frames[0]
    if first.parent is None:
        return "forward"
    name = f"{snake_case(type(first.module).__name__)}_forward"
    own = first.region.name.split(".")[-1]
    if name in taken and is_name(own):
        name = f"{snake_case(own)}_forward"
    return unused(name, taken, forms.namespace)


def _function(variant: Variant, name: str) -> str:
    callee = variant.frames[0].region.callee
    title = getattr(callee, "__name__", type(callee).__name__)
    where = "" if variant.modules == [""] else f" at {names_summary(variant.modules)}"

    def renamed(line: re.Match[str]) -> str:
        text = f"def {name}{line[1]}"
        return "\n".join(wrapped(text)) if text.endswith(":") and "#" not in text else text

    text = re.sub(r"^def forward(.*)", renamed, variant.rewrite.text, count=1, flags=re.MULTILINE)
    return "\n".join([*comment_lines(f"{title}{where}. {variant.rewrite.why}"), text])


def _installing(variant: Variant, name: str, forms: Forms) -> list[str]:
    first, rewrite, modules = variant.frames[0], variant.rewrite, names_text(variant.modules)
    is_edited = rewrite.form is Form.EDITED
    if first.module is None:
        return [f"function = {f'redecorated(model, {name})' if is_edited else name}"]
    lines = [f"{'patch' if is_edited else 'install'}(model, {modules}, {name})"]
    if (ruling := forms.rulings.get(first.region.name)) and ruling.replacement:
        factory = forms.namespace.by_path(ruling.replacement)
        replacing = f"replace(model, {modules}, {factory})"
        lines.insert(0, replacing if first.parent else f"model = {factory}(model)")
    return lines + ([f"wrap(model, {modules}, {rewrite.wrapper})"] if rewrite.wrapper else [])


def _on_this_device(variants: Sequence[Variant]) -> list[str]:
    """Printed code names the device. Source that is kept may leave it to torch's default."""
    kept = [
        frame for each in variants if each.rewrite.form is not Form.PRINTED for frame in each.frames
    ]
    frames = [frame for frame in kept if frame.region.uses_default_device]
    if frames and frames[0].module is None:
        return ["function = on_this_device(function)"]
    names = names_text(frame.region.name for frame in frames)
    return [f"wrap(model, {names}, on_this_device)"] if frames else []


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
            shape = list(local.value.type.shape)
            yield from comment_lines(f"{kind} {name}: {shape} as {local.layout}")
