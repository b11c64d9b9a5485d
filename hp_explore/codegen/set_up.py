"""The text of `parallelize` and `pipeline_stage`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from hp_explore.codegen.arguments import like, pattern, signature_of
from hp_explore.codegen.forms import Forms
from hp_explore.codegen.name_lists import names_text
from hp_explore.codegen.namespace import Borrowed
from hp_explore.codegen.spelling import literal, quoted, wrapped
from hp_explore.codegen.storage import Storage
from hp_explore.graph.program import Value
from hp_explore.graph.torch_private import has_forward_hooks
from hp_explore.inference.steps import Compute, Move, RankProgram, all_steps

_PARALLELIZE = '''\
def parallelize(model, device_mesh, *, constants=None, bucket_bytes=25 * 2**20):
    """Cut `model` down to this rank's shards, in place, and give what to call in its stead.

    `constants` has, by name, whatever the traced code used that cannot be imported or found.
    Gradients are reduced in buckets of about `bucket_bytes`.
    """'''

_PIPELINE_STAGE = '''\
def pipeline_stage(model):
    """This rank's stage of the parallelized model, for a `torch.distributed.pipelining` schedule.

    Give `schedule.step` the model's inputs by keyword, on every stage.
    """
    return torch_stage(model, {axis})'''


@dataclass(frozen=True)
class Leeway:
    """How a call may differ from the traced one. `sizes` are those on a rank."""

    names: Mapping[Value, Mapping[int, str]] = field(default_factory=dict)  # Of inputs' dimensions.
    sizes: Mapping[str, range] = field(default_factory=dict)
    any_mode: bool = False


def is_random(ranks: RankProgram) -> bool:
    return any(isinstance(s, Compute) and s.call.op.random for s in all_steps(ranks.steps))


def pipeline_stage_text(ranks: RankProgram) -> str:
    return _PIPELINE_STAGE.format(axis=quoted(str(ranks.pipeline)))


def parallelize_text(
    forms: Forms, installing: Sequence[str], borrowed: Mapping[str, Borrowed], leeway: Leeway
) -> str:
    """`installing` are the lines that give modules their forwards, or a function its own."""
    storage, root = Storage(forms.outline), forms.outline.root
    shape, groups = literal(dict(forms.ranks.mesh.shape), str), literal(storage.groups(), str)
    lines = [f"global {', '.join(borrowed)}"] if borrowed else []
    for name, (module, path) in borrowed.items():
        owner = f"find(model, {quoted(module)})" if module else "model"
        lines.append(f"{name} = borrowed({owner}, {quoted(path)}, constants)")
    lines += [f"MESH.connect(device_mesh, {shape}, groups={groups})", *storage.cutting()]
    if root.module is not None:
        others = storage.plain_attributes()
        lines.append(f"to_device(model, {names_text(others)})" if others else "to_device(model)")
        lines += ["without_hooks(model)"] if has_forward_hooks(root.module) else []
    lines += installing
    target = "model.forward" if root.module is not None else "model"
    lines += [f"{target} = {text}" for text in _wrappers(forms, storage, target, leeway)]
    reductions = f"[{', '.join(storage.reductions())}]"
    lines += [f"reduce_gradients(model, {reductions}, bucket_bytes)", "return model"]
    return "\n".join([_PARALLELIZE, *(x for line in lines for x in wrapped(f"    {line}"))])


def _wrappers(forms: Forms, storage: Storage, target: str, leeway: Leeway) -> Iterator[str]:
    ranks, root, refer = forms.ranks, forms.outline.root, forms.namespace.refer
    if any(isinstance(step, Move) and step.regather for step in all_steps(ranks.steps)):
        yield f"regathering({target})"
    if is_random(ranks):
        stage = f", MESH.here[{quoted(str(ranks.pipeline))}]" if ranks.pipeline else ""
        yield f"in_step({target}, device_mesh{stage})"

    def tensor(value: Value) -> str:
        return like(root.arguments[value], refer, leeway.names.get(value))

    given = signature_of(root).given
    traced = [f"{quoted(name)}: {pattern(each, tensor, refer)}" for name, each in given.items()]
    arguments = [target, "{" + ", ".join(traced) + "}"]
    if leeway.sizes:
        arguments.append(f"sizes={literal(dict(leeway.sizes), refer)}")
    if frozen := storage.frozen():
        arguments.append(f"frozen=by_name(model, {names_text(frozen)})")
    if root.module is not None and not leeway.any_mode:
        training = bool(root.region.training)
        modes = {name: module.training for name, module in root.module.named_modules()}
        if root.module.training != training:  # Switched since it was traced.
            modes = {}
        modes |= {region.name: bool(region.training) for region in forms.outline.frames}
        unlike = [name for name, mode in modes.items() if mode != training]
        but = f", unlike={names_text(unlike)}" if unlike else ""
        arguments.append(f"modes=modes_of(model, training={training}{but})")
    yield f"guarded({', '.join(arguments)})"
