"""The text of `parallelize` and `pipeline_stage`."""

from collections.abc import Iterator, Mapping, Sequence

from hp_explore.codegen.emit.expressions import literal, quoted, wrapped
from hp_explore.codegen.emit.name_lists import names_text
from hp_explore.codegen.emit.namespace import Borrowed
from hp_explore.codegen.file.contents import Contents
from hp_explore.codegen.file.storage import StorageLines
from hp_explore.codegen.file.traced_record import traced_text
from hp_explore.graph.torch_private import has_forward_hooks
from hp_explore.inference.steps import Compute, RankProgram, Reshard, steps_of_kind

_DOCSTRING = '''\
    """Shards `model` in place for this rank, and returns the module or function to call.

    `constants` gives, by name, whatever the traced code used that cannot be imported or found.
'''
_FOR_PYTHON = f'''\
def parallelize(model, device_mesh, *, constants=None, bucket_bytes=25 * 2**20):
{_DOCSTRING}    Gradients are reduced in buckets of about `bucket_bytes`.
    """'''
_FOR_TORCH = f'def parallelize(model, device_mesh, *, constants=None):\n{_DOCSTRING}    """'

_PIPELINE_STAGE = '''\
def pipeline_stage(model):
    """This rank's stage of the parallelized model, for a `torch.distributed.pipelining` schedule.

    Give `schedule.step` the model's inputs by keyword, on every stage.
    """
    return torch_stage(model, {axis})'''


def is_random(ranks: RankProgram) -> bool:
    return any(step.call.op.random for step in steps_of_kind(Compute, ranks.steps))


def pipeline_stage_text(ranks: RankProgram) -> str:
    return _PIPELINE_STAGE.format(axis=quoted(str(ranks.pipeline)))


def parallelize_text(
    contents: Contents, installing: Sequence[str], borrowed: Mapping[str, Borrowed]
) -> str:
    """The source of `parallelize`. `installing` are the lines that install the forwards."""
    calls, on_torch, step = contents.calls, contents.on_torch, contents.step
    storages = [StorageLines(each.selector.calls) for each in calls]
    storage, root = storages[0], calls[0].selector.calls.root
    groups = {x for each in storages for x in each.groups()} | set(
        on_torch.groups() if on_torch else ()
    )
    shape = dict(storage.ranks.mesh.shape)
    lines = [f"global {', '.join(borrowed)}"] if borrowed else []
    lines += [
        f"MESH.connect(device_mesh, {literal(shape)}, groups={literal(sorted(groups - {*shape}))})"
    ]
    lines += [f"traced = {traced_text(calls, storage)}", "require_model(model, traced)"]
    for name, (module, path) in borrowed.items():
        owner = f"find(model, {quoted(module)})" if module else "model"
        lines.append(f"{name} = borrowed({owner}, {quoted(path)}, constants)")
    lines += [*storage.stage_groups(), *storage.sharding()]
    if root.module is not None:
        others = storage.plain_attributes()
        lines.append(f"to_device(model, {names_text(others)})" if others else "to_device(model)")
        lines += ["without_hooks(model)"] if has_forward_hooks(root.module) else []
        unset = [name for each in calls for name in each.accepted.unset]
        lines += [f"unset(model, {names_text(unset)})"] if unset else []
    lines += installing
    lines += step.recompute_lines(contents.host) if step else ()
    for wrapper in _wrappers([each.selector.ranks for each in calls]):
        lines.append(
            f"function = {wrapper.format('function')}"
            if root.module is None
            else f'wrap(model, [""], lambda forward: {wrapper.format("forward")})'
        )
    forward = "function" if root.module is None else "model.forward"
    precision = step.precision_lines() if step else []
    if on_torch:
        lines += [f"engine = GeneratedEngine(zero={contents.zero})"]
    else:
        lines.append(f"reductions = [{', '.join(storage.reductions())}]")
        lines.append(f"engine = Gradients(reductions, bucket_bytes, zero={contents.zero})")
    lines.append(f"model = guarded(model, {forward}, traced, engine)")
    if step and step.loss.is_of_causal_lm:
        lines.append('wrap(model, [""], with_num_items)')
    lines += [*on_torch.lines(precision), "engine.finish(model)"] if on_torch else precision
    body = (x for line in [*lines, "return model"] for x in wrapped(f"    {line}"))
    return "\n".join([_FOR_TORCH if on_torch else _FOR_PYTHON, *body])


def _wrappers(calls: Sequence[RankProgram]) -> Iterator[str]:
    if any(step.regather for ranks in calls for step in steps_of_kind(Reshard, ranks.steps)):
        yield "regathering({})"
    if any(map(is_random, calls)):
        axis = calls[0].pipeline
        stage = f", MESH.here[{quoted(str(axis))}]" if axis else ""
        yield f"with_common_stream({{}}, device_mesh{stage})"
