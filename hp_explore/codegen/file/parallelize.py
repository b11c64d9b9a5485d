"""The text of `parallelize` and `pipeline_stage`."""

from collections.abc import Iterator, Mapping, Sequence

from hp_explore.codegen.emit.expressions import literal, quoted, wrapped
from hp_explore.codegen.emit.name_lists import names_text
from hp_explore.codegen.emit.namespace import Borrowed
from hp_explore.codegen.file.storage import StorageLines
from hp_explore.codegen.file.traced_record import AcceptedCalls, traced_text
from hp_explore.codegen.select import Selector
from hp_explore.graph.torch_private import has_forward_hooks
from hp_explore.inference.steps import Compute, RankProgram, Reshard, steps_of_kind

_PARALLELIZE = '''\
def parallelize(model, device_mesh, *, constants=None, bucket_bytes=25 * 2**20):
    """Shards `model` in place for this rank, and returns the module or function to call.

    `constants` gives, by name, whatever the traced code used that cannot be imported or found.
    Gradients are reduced in buckets of about `bucket_bytes`.
    """'''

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
    selector: Selector,
    installing: Sequence[str],
    borrowed: Mapping[str, Borrowed],
    accepted: AcceptedCalls,
) -> str:
    """The source of `parallelize`. `installing` are the lines that install the forwards."""
    storage, root = StorageLines(selector.calls), selector.calls.root
    shape, groups = literal(dict(selector.ranks.mesh.shape)), literal(storage.groups())
    lines = [f"global {', '.join(borrowed)}"] if borrowed else []
    lines += [f"MESH.connect(device_mesh, {shape}, groups={groups})"]
    lines += [
        f"traced = {traced_text(selector, storage, accepted)}",
        "require_model(model, traced)",
    ]
    for name, (module, path) in borrowed.items():
        owner = f"find(model, {quoted(module)})" if module else "model"
        lines.append(f"{name} = borrowed({owner}, {quoted(path)}, constants)")
    lines += [*storage.stage_groups(), *storage.sharding()]
    if root.module is not None:
        others = storage.plain_attributes()
        lines.append(f"to_device(model, {names_text(others)})" if others else "to_device(model)")
        lines += ["without_hooks(model)"] if has_forward_hooks(root.module) else []
        lines += [f"unset(model, {names_text(accepted.unset)})"] if accepted.unset else []
    lines += installing
    for wrapper in _wrappers(selector.ranks):
        lines.append(
            f"function = {wrapper.format('function')}"
            if root.module is None
            else f'wrap(model, [""], lambda forward: {wrapper.format("forward")})'
        )
    lines.append(f"reductions = [{', '.join(storage.reductions())}]")
    forward = "function" if root.module is None else "model.forward"
    lines.append(f"return guarded(model, {forward}, traced, reductions, bucket_bytes)")
    return "\n".join([_PARALLELIZE, *(x for line in lines for x in wrapped(f"    {line}"))])


def _wrappers(ranks: RankProgram) -> Iterator[str]:
    if any(step.regather for step in steps_of_kind(Reshard, ranks.steps)):
        yield "regathering({})"
    if is_random(ranks):
        stage = f", MESH.here[{quoted(str(ranks.pipeline))}]" if ranks.pipeline else ""
        yield f"with_common_stream({{}}, device_mesh{stage})"
