"""Assembles the exported file: a header, the forwards, `parallelize`, and the runtime."""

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
from hp_explore.codegen.file.step_notes import step_comment
from hp_explore.codegen.file.traced_record import AcceptedCalls
from hp_explore.codegen.modules.module_call import ModuleCall
from hp_explore.codegen.select import Selector

_DOCSTRING = '''\
"""A parallel plan as plain PyTorch, written by hp_explore. Run it on every rank:

    model = parallelize(model, init_device_mesh(device_type, {shape}, mesh_dim_names={names}))

Each rank passes its shards of the inputs and gets its shards of the outputs. After `backward()`
on its own part of the loss, each `.grad` is its shard of the unsharded gradient.

Shards are plain tensors. `torch.distributed.checkpoint` takes them for replicas and saves only one
rank's, and `clip_grad_norm_` gives each rank the norm of its own. Both are then silently wrong.
"""'''
_AUTOCAST_NOTE = "# The casts of torch.autocast are written out, so a call needs no autocast block."
_RUNTIME_NOTE = "# What follows is the runtime. It is the same for every plan that needs it."


@dataclass
class Variant:
    """One distinct forward, with the calls that it serves."""

    rewrite: Rewrite
    calls: list[ModuleCall]

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(call.region.name for call in self.calls))


def variants_of(selector: Selector) -> list[Variant]:
    found: dict[object, Variant] = {}
    for call, first in selector.in_use():
        rewrite = selector.rewrite(first)
        rules = selector.source_rules.get(call.region.name)
        key = type(call.region.callee), call.parent is None, rewrite.text, rules
        found.setdefault(key, Variant(rewrite, [])).calls.append(call)
    return list(found.values())


def file_text(selector: Selector, variants: Sequence[Variant], accepted: AcceptedCalls) -> str:
    namespace = selector.namespace
    rewritten = _rewritten(selector, variants)
    installing: list[tuple[int, str]] = []
    for name, variant in rewritten.items():
        depth = max(module.count(".") + bool(module) for module in variant.modules)
        installing += [(-depth, line) for line in _installing(variant, name, selector)]
    # Inner modules come first, so that a factory is given ones that have their forwards.
    lines = [line for _, line in sorted(installing, key=lambda entry: entry[0])]
    lines = lines or ["function = model"] * (selector.calls.root.module is None)
    lines += _on_this_device(variants)
    parts = [_function(variant, name) for name, variant in rewritten.items()]
    used = sorted(global_names("\n".join(parts)) & namespace.bindings.keys())
    bindings = {name: namespace.bindings[name] for name in used}
    borrowed = {name: x.origin for name, x in bindings.items() if isinstance(x.origin, Borrowed)}
    parts.append(parallelize_text(selector, lines, borrowed, accepted))
    offered = ["MESH", "CONSTANTS", "issue"]
    if selector.calls.root.module is not None:
        offered += ["accumulating", "sharded_optimizer"]
        parts += [pipeline_stage_text(selector.ranks)] if selector.ranks.pipeline else []
    runtime, names = needed([*global_names("\n".join(parts)), *offered])
    head = [_docstring(selector), "\n".join(_layouts(selector))]
    head.append(step_comment(selector.ranks.plan).rstrip())
    if selector.ranks.program.root.has_autocast:
        head.append(_AUTOCAST_NOTE)
    if any(variant.rewrite.form is Form.EDITED for variant in variants):
        head.append("from __future__ import annotations")  # As its source's own file may have.
    head += import_block(namespace.imports(names))
    head.append("\n".join(f"{name} = {x.value}" for name, x in bindings.items() if not x.origin))
    if borrowed:
        unset = [f"{name} = None" for name in borrowed]
        head.append("\n".join(["# These cannot be imported, so parallelize finds them.", *unset]))
    return "\n\n\n".join(["\n\n".join(filter(None, head)), *parts, _RUNTIME_NOTE, *runtime]) + "\n"


def forwards_text(selector: Selector, variants: Sequence[Variant], reasons: Sequence[str]) -> str:
    """The forwards alone, to be read, for a plan that no file can run."""
    functions = [_function(each, name) for name, each in _rewritten(selector, variants).items()]
    notes = ["These forwards are only to be read. The Python file cannot run this plan:"]
    notes += [f"- {reason}" for reason in reasons]
    head = [line for note in notes for line in comment_lines(note)]
    return "\n\n\n".join(["\n".join([*head, *_layouts(selector)]), *functions]) + "\n"


def _rewritten(selector: Selector, variants: Sequence[Variant]) -> dict[str, Variant]:
    """The variants that need a function, by its name."""
    found: dict[str, Variant] = {}
    for variant in variants:
        if variant.rewrite.form is not Form.UNTOUCHED:
            found[_name(variant, selector, found)] = variant
    return found


def _name(variant: Variant, selector: Selector, taken: dict[str, Variant]) -> str:
    first = variant.calls[0]
    if first.parent is None:
        return "forward"
    name = f"{snake_case(type(first.module).__name__)}_forward"
    own = first.region.name.split(".")[-1]
    if name in taken and is_name(own):
        name = f"{snake_case(own)}_forward"
    return unused(name, taken, selector.namespace)


def _function(variant: Variant, name: str) -> str:
    callee = variant.calls[0].region.callee
    title = getattr(callee, "__name__", type(callee).__name__)
    where = "" if variant.modules == [""] else f" at {names_summary(variant.modules)}"

    def renamed(line: re.Match[str]) -> str:
        text = f"def {name}{line[1]}"
        return "\n".join(wrapped(text)) if text.endswith(":") and "#" not in text else text

    text = re.sub(r"^def forward(.*)", renamed, variant.rewrite.text, count=1, flags=re.MULTILINE)
    return "\n".join([*comment_lines(f"{title}{where}. {variant.rewrite.why}"), text])


def _installing(variant: Variant, name: str, selector: Selector) -> list[str]:
    first, rewrite, modules = variant.calls[0], variant.rewrite, names_text(variant.modules)
    is_edited = rewrite.form is Form.EDITED
    if first.module is None:
        return [f"function = {f'redecorated(model, {name})' if is_edited else name}"]
    lines = [f"{'patch' if is_edited else 'install'}(model, {modules}, {name})"]
    if (rules := selector.source_rules.get(first.region.name)) and rules.replacement:
        factory = selector.namespace.by_path(rules.replacement)
        replacing = f"replace(model, {modules}, {factory})"
        lines.insert(0, replacing if first.parent else f"model = {factory}(model)")
    return lines + ([f"wrap(model, {modules}, {rewrite.wrapper})"] if rewrite.wrapper else [])


def _on_this_device(variants: Sequence[Variant]) -> list[str]:
    """The lines that set the default device for kept source. Printed code names the device."""
    kept = [each for each in variants if each.rewrite.form is not Form.PRINTED]
    calls = [call for each in kept for call in each.calls if call.region.uses_default_device]
    if calls and calls[0].module is None:
        return ["function = on_this_device(function)"]
    names = names_text(call.region.name for call in calls)
    return [f"wrap(model, {names}, on_this_device)"] if calls else []


def _docstring(selector: Selector) -> str:
    shape = selector.ranks.mesh.shape
    names = str(tuple(shape)).replace("'", '"')
    return _DOCSTRING.format(shape=tuple(shape.values()), names=names)


def _layouts(selector: Selector) -> Iterator[str]:
    ranks = selector.ranks
    given = {name: ranks.sources[value].local for name, value in ranks.program.inputs.items()}
    made = dict(zip(ranks.program.outputs, ranks.outputs, strict=True))
    for kind, locals_ in (("Input", given), ("Output", made)):
        for name, local in locals_.items():
            shape = list(local.value.type.shape)
            yield from comment_lines(f"{kind} {name}: {shape} as {local.layout}")
