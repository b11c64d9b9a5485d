"""One model through trace, preset and run: is the plan right, and would an expert accept it?"""

import traceback
from pathlib import Path
from typing import NamedTuple

import torch

import hp_explore as hp
from hp_explore.errors import ExploreError
from hp_explore.graph.program import Region
from hp_explore.graph.repeats import container_of
from hp_explore.inference.analysis.program_facts import facts_of
from tests.support.exported import tensors
from tests.support.shards import assert_holds

VERDICTS = ("works", "refused", "not checked", "wrong", "crashed", "not runnable")
MESH = hp.Mesh(dp=2, tp=2)
LEAST_SHARDED = 0.9


class Verdict(NamedTuple):
    kind: str  # "refused" is with an error of our own.
    detail: str = ""
    sharded: float = 0  # The share of the weights that it reads.
    gathers: int = 0  # Of activations, along the tensor axis.
    batch_gathers: int = 0  # The same, along the data axis.
    sent: float | None = None  # Forward bytes along tp, over those of two all-reduces a layer.

    @property
    def is_efficient(self):
        return self.kind == "works" and self.sharded >= LEAST_SHARDED and not self.gathers

    def __str__(self):
        if self.kind != "works":
            return f"{self.kind}: {self.detail}"
        sent = "no layers" if self.sent is None else f"{self.sent:.2f}× the bytes"
        gathers = f"{self.gathers} gathers over tp, {self.batch_gathers} over dp"
        return f"{self.sharded:.0%} sharded, {sent}, {gathers}"


def verdict_on(build, target="local"):
    """`build` returns the model and its keyword inputs."""
    try:
        model, inputs = build()
        output = tensors(model(**inputs))[0]
        if not output.isfinite().all():
            raise ValueError("the output is not finite")
    except Exception as error:
        return Verdict("not runnable", _described(error))
    try:
        program = hp.trace(model, (), inputs)
        sharded = hp.infer(program, hp.preset(program, MESH, data="dp", tensor="tp"))
        run = sharded.run(target=target, backward=_differentiates(model, output))
        if not run.ok:
            return Verdict(run.outcome, str(run.mismatch or run.summary))
        assert_holds(run.fetch(0), sharded.outputs[0], output.detach())
    except ExploreError as error:
        return Verdict("refused", _described(error))
    except Exception as error:
        is_ours = "hp_explore" in traceback.extract_tb(error.__traceback__)[-1].filename
        is_mismatch = isinstance(error, AssertionError) and not is_ours
        return Verdict("wrong" if is_mismatch else "crashed", _described(error))
    return quality_of(sharded)


def quality_of(sharded):
    program, facts = sharded.program, facts_of(sharded.program)
    sizes = {name: x.type.numel for name, x in program.params.items() if facts.uses.get(x)}
    split = sum(size for name, size in sizes.items() if sharded.params[name].split_axes)
    forward = [each for each in sharded.collectives if each.phase == "forward"]
    gathers = [
        each.axes[0][:2]
        for each in forward
        if each.kind == "all_gather" and _is_activation(each.step.source.value, facts)
    ]
    # Between two ranks, an all-reduce sends as many bytes as the rank's half of the batch has.
    usual = 2 * _layers_bytes(program.root) / MESH.shape["dp"]
    sent = sum(each.bytes for each in forward if each.axes[0].startswith("tp"))
    counts = gathers.count("tp"), gathers.count("dp")
    return Verdict(
        "works", "", split / sum(sizes.values()), *counts, sent / usual if usual else None
    )


def _is_activation(value, facts):
    return value.type.dtype.is_floating_point and value in facts.from_inputs


def _layers_bytes(region):
    """The size of the hidden state that each layer returns, over all layers."""
    return _hidden_bytes(region) or sum(
        _layers_bytes(node) for node in region.nodes if isinstance(node, Region)
    )


def _hidden_bytes(region):
    """A layer is a numbered module with several matrices, and results like its operands."""
    if container_of(region) is None or sum(x.ndim > 1 for x in region.callee.parameters()) < 2:
        return 0
    given = {value.type.shape for value in region.inputs.values()}
    made = [value for value in region.outputs.values() if value.producer is not None]
    kept = [x.type for x in made if x.type.shape in given and x.type.requires_grad]
    return sum(kind.numel * kind.dtype.itemsize for kind in kept[:2])


def _differentiates(model, output):
    """Some models write in place to what their own backward pass needs."""
    try:
        weights = [each for each in model.parameters() if each.requires_grad]
        torch.autograd.grad(output.sum(), weights, allow_unused=True)
    except RuntimeError:
        return False
    return True


def _described(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text:.400} ({Path(frame.filename).name}:{frame.lineno})"
