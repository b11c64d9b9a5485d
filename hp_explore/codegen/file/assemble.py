"""Assembles the exported file: a header, the forwards, `parallelize`, and the runtime."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hp_explore.codegen.emit.expressions import comment_lines, is_name, snake_case, unused, wrapped
from hp_explore.codegen.emit.imports import import_block
from hp_explore.codegen.emit.link_runtime import global_names, needed
from hp_explore.codegen.emit.listing import Form
from hp_explore.codegen.emit.name_lists import names_summary, names_text
from hp_explore.codegen.emit.namespace import Borrowed, Namespace
from hp_explore.codegen.file.contents import Contents, ExportedCall, Variant
from hp_explore.codegen.file.header import header
from hp_explore.codegen.file.parallelize import parallelize_text, pipeline_stage_text
from hp_explore.codegen.file.training import common_sizes, settings_text
from hp_explore.codegen.select import Selector

_AUTOCAST_NOTE = "# The casts of torch.autocast are written out, so a call needs no autocast block."
_RUNTIME_NOTE = "# What follows is the runtime. It is the same for every plan that needs it."


def file_text(contents: Contents) -> str:
    selector, step = contents.calls[0].selector, contents.step
    namespace, ranks = selector.namespace, selector.ranks
    functions, lines = _forwards(contents.calls)
    lines = lines or ["function = model"] * (selector.calls.root.module is None)
    variants = [variant for call in contents.calls for variant in call.variants]
    lines += _on_this_device(variants)
    parts = [*functions, *(step.functions(namespace) if step else ())]
    used = sorted(global_names("\n".join(parts)) & namespace.bindings.keys())
    bindings = {name: namespace.bindings[name] for name in used}
    borrowed = {name: x.origin for name, x in bindings.items() if isinstance(x.origin, Borrowed)}
    parts.insert(len(functions), parallelize_text(contents, lines, borrowed))
    offered = ["MESH", "CONSTANTS", "issue", "engine_of", *(step.offered() if step else ())]
    if selector.calls.root.module is not None and not contents.on_torch:
        offered += ["accumulating", "sharded_optimizer"]
        is_single = ranks.pipeline and ranks.last_stages[0] < ranks.pipeline.size
        parts += [pipeline_stage_text(ranks)] if is_single else []
    head = [header(ranks, bool(contents.on_torch), contents.notes), "\n".join(_layouts(selector))]
    if ranks.program.root.has_autocast:
        head.append(_AUTOCAST_NOTE)
    if any(variant.rewrite.form is Form.EDITED for variant in variants):
        head.append("from __future__ import annotations")  # As its source's own file may have.
    constants = [f"{name} = {x.value}" for name, x in bindings.items() if not x.origin]
    if borrowed:
        constants += ["# These cannot be imported, so parallelize finds them."]
        constants += [f"{name} = None" for name in borrowed]
    sizes = common_sizes([each.accepted.sizes for each in contents.calls])
    settings = step.settings(sizes) if step else {"MASTER_DTYPE": None}
    return linked(head, constants, parts, settings, offered, namespace)


def linked(
    head: Sequence[str],
    constants: Sequence[str],
    parts: Sequence[str],
    settings: Mapping[str, Any],
    offered: Sequence[str],
    namespace: Namespace,
) -> str:
    """A file with the imports, settings and runtime that its own parts and `offered` need."""
    runtime, names = needed([*global_names("\n".join([*constants, *parts])), *offered])
    start = [*head, *import_block(namespace.imports(names)), "\n".join(constants)]
    start.append(settings_text(settings, names))
    return "\n\n\n".join(["\n\n".join(filter(None, start)), *parts, _RUNTIME_NOTE, *runtime]) + "\n"


def forwards_text(call: ExportedCall, reasons: Sequence[str]) -> str:
    """The forwards alone, to be read, for a plan that no file can run."""
    notes = ["These forwards are only to be read. The Python file cannot run this plan:"]
    notes += [f"- {reason}" for reason in reasons]
    head = [line for note in notes for line in comment_lines(note)]
    return (
        "\n\n\n".join(["\n".join([*head, *_layouts(call.selector)]), *_forwards([call])[0]]) + "\n"
    )


def _forwards(calls: Sequence[ExportedCall]) -> tuple[list[str], list[str]]:
    """The distinct functions of all the calls, and the lines that install them."""
    selector, named = calls[0].selector, dict[str, Variant]()
    names: dict[object, str] = {}
    texts: dict[str, str] = {}
    users: dict[tuple[str, str], list[int]] = defaultdict(list)  # By function and module.
    for number, call in enumerate(calls):
        for variant in (x for x in call.variants if x.rewrite.form is not Form.UNTOUCHED):
            text, region = variant.rewrite.text, variant.calls[0].region
            text = call.accepted.for_any_size(text)
            key = type(region.callee), text, selector.source_rules.get(region.name)
            if key not in names:
                names[key] = name = _name(variant, selector, named)
                named[name], texts[name] = variant, text
            for module in variant.modules:
                users[names[key], module].append(number)
    modules = defaultdict(list)
    for (name, module), numbers in users.items():
        modules[name, tuple(numbers) if len(numbers) < len(calls) else ()].append(module)
    installing = [
        (-max(module.count(".") + bool(module) for module in each), line)
        for (name, numbers), each in modules.items()
        for line in _installing(named[name], name, each, numbers, selector)
    ]
    # Inner modules come first, so that a factory is given ones that have their forwards.
    lines = [line for _, line in sorted(installing, key=lambda entry: entry[0])]
    return [_function(named[name], name, text) for name, text in texts.items()], lines


def _name(variant: Variant, selector: Selector, taken: dict[str, Variant]) -> str:
    first = variant.calls[0]
    if first.parent is None:
        return unused("forward", taken)
    name = f"{snake_case(type(first.module).__name__)}_forward"
    own = first.region.name.split(".")[-1]
    if name in taken and is_name(own):
        name = f"{snake_case(own)}_forward"
    return unused(name, taken, selector.namespace)


def _function(variant: Variant, name: str, text: str) -> str:
    callee = variant.calls[0].region.callee
    title = getattr(callee, "__name__", type(callee).__name__)
    where = "" if variant.modules == [""] else f" at {names_summary(variant.modules)}"

    def renamed(line: re.Match[str]) -> str:
        text = f"def {name}{line[1]}"
        return "\n".join(wrapped(text)) if text.endswith(":") and "#" not in text else text

    text = re.sub(r"^def forward(.*)", renamed, text, count=1, flags=re.MULTILINE)
    if variant.calls[0].parent is None and variant.calls[0].ranks.pipeline:
        suffix = name.removeprefix("forward")
        text = re.sub(r"(?<![.\"])\bstage_\d+\b(?!\")", lambda found: found[0] + suffix, text)
    return "\n".join([*comment_lines(f"{title}{where}. {variant.rewrite.why}"), text])


def _installing(
    variant: Variant, name: str, names: list[str], numbers: tuple[int, ...], selector: Selector
) -> list[str]:
    first, rewrite, modules = variant.calls[0], variant.rewrite, names_text(names)
    is_edited = rewrite.form is Form.EDITED
    if first.module is None:
        return [f"function = {f'redecorated(model, {name})' if is_edited else name}"]
    calls = f", calls={numbers}" if numbers else ""
    lines = [f"{'patch' if is_edited else 'install'}(model, {modules}, {name}{calls})"]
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


def _layouts(selector: Selector) -> Iterator[str]:
    ranks = selector.ranks
    given = {name: ranks.sources[value].local for name, value in ranks.program.inputs.items()}
    made = dict(zip(ranks.program.outputs, ranks.outputs, strict=True))
    for kind, locals_ in (("Input", given), ("Output", made)):
        for name, local in locals_.items():
            shape = list(local.value.type.shape)
            yield from comment_lines(f"{kind} {name}: {shape} as {local.layout}")
