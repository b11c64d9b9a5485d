"""The docstring of an exported file, and its notes on where it is not quite the plan."""

from collections.abc import Sequence

from torch import nn

from hp_explore.codegen.emit.expressions import comment_lines, literal
from hp_explore.inference.steps import RankProgram

_START = """\
A parallel plan {how}, written by hp_explore. Run it on every rank:

    device_mesh = init_device_mesh(device_type, {shape}, mesh_dim_names={names})
    model = parallelize(model, device_mesh)
"""
_TRAINING = """\
    materialize(model, init=True)  # For a model that was built on meta.
    optimizer = sharded_optimizer(model, torch.optim.AdamW, lr=1e-4)
    for batch in loader:  # The same global batch on every rank, as a dict of arguments.
        loss = train_step(model, shard_inputs(batch))
        clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    dcp.save(state_dict(model, optimizer), checkpoint_id=folder)
"""
_CALLS = """
Called directly, the model takes this rank's shards of the inputs and gives its shards of the
outputs. Gradients are added up over the ranks: divide a rank's part of a loss by the global count.
"""
_PLAIN = """
Shards are plain tensors, which some of torch's calls would misread without an error. In place of
`model.state_dict()`, `clip_grad_norm_`, `GradScaler` and an optimizer's own constructor, call this
file's `state_dict`, `clip_grad_norm_`, `GradScaler` and `sharded_optimizer`.
"""
_DTENSORS = """
Parameters are DTensors. `fully_shard` gathers and reduces a layer at a time, and the plan lists
each parameter.
"""


def header(ranks: RankProgram, is_on_torch: bool, notes: Sequence[str]) -> str:
    how = "on torch's own engine" if is_on_torch else "as plain PyTorch"
    shape = ranks.mesh.shape
    text = _START.format(how=how, shape=tuple(shape.values()), names=literal(tuple(shape)))
    is_module = isinstance(ranks.program.root.callee, nn.Module)
    text += _TRAINING * is_module + _CALLS + (_DTENSORS if is_on_torch else _PLAIN) * is_module
    listed = ["This file differs from the plan and its estimate:", *(f"- {x}" for x in notes)]
    lines = [line for note in listed for line in comment_lines(note)] if notes else []
    return "\n".join([f'"""{text}"""', *lines])
