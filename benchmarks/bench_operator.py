"""New inference of one matmul or add, beside DTensor's sharding propagator.

Both get the same seeded layouts: each mesh axis splits a random dimension of each operand, or
none, so most cases need a redistribution to be chosen. Timed are `hp.infer`, with every reason
read, and DTensor's uncached propagation, which picks placements.
Every timed call of ours has mesh axes of new names, so no cache knows its layouts. It is a click on
a program that was inferred before, except in the row with new shapes, which also derives the rule.
Figures are means, in CPU time.
"""

import gc
import itertools
import random
import re
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from measure import Row, show
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._op_schema import OpSchema
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore

import hp_explore as hp
from hp_explore.inference.steps import Compute, steps_of_kind
from hp_explore.sharded import rank_program_of

OPERATORS = {torch.matmul: torch.ops.aten.mm.default, torch.add: torch.ops.aten.add.Tensor}
Case = tuple[Callable[..., torch.Tensor], list[hp.Layout]]

_CALLS_OF_A_CASE = 3
_new_sizes = itertools.count(1024, 32)


def cases(axes: int, count: int) -> list[Case]:
    rng, mesh = random.Random(axes), hp.Mesh(**dict.fromkeys("abcde"[:axes], 2))

    def layout() -> hp.Layout:
        places = {name: rng.choice([0, 1, None]) for name in mesh.shape}
        dims = ["*".join(name for name, at in places.items() if at == dim) for dim in (0, 1)]
        return mesh.layout([dim or None for dim in dims])

    return [(fn, [layout(), layout()]) for _ in range(count // 2) for fn in OPERATORS]


def new_operand() -> torch.Tensor:
    return torch.empty((next(_new_sizes),) * 2, device="meta")


def mean_seconds(prepare: Callable[[Case], Callable[[], object]], todo: list[Case]) -> float:
    """Each case counts with the quickest of its new calls. The first calls only load code."""
    for case in todo[:2]:
        prepare(case)()
    seconds = []
    for case in todo:
        times: list[float] = []
        while len(times) < _CALLS_OF_A_CASE and sum(times) < 0.1:
            work = prepare(case)
            gc.disable()
            start = time.process_time()
            work()
            times.append(time.process_time() - start)
            gc.enable()
        seconds.append(min(times))
    return statistics.mean(seconds)


def renamed(layouts: list[hp.Layout]) -> hp.Plan:
    suffix = str(next(_new_sizes))
    mesh = hp.Mesh(**{name + suffix: size for name, size in layouts[0].mesh.shape.items()})
    texts = [re.sub("[a-e]", rf"\g<0>{suffix}", str(layout)) for layout in layouts]
    return hp.Plan(mesh, inputs=texts)


def new_program(fn: Callable[..., torch.Tensor]) -> hp.Program:
    operand = new_operand()
    return hp.trace(fn, (operand, operand.clone()))


def reasons(sharded: hp.Sharded) -> list[str]:
    calls = steps_of_kind(Compute, rank_program_of(sharded).steps)
    return [each.why for each in [*calls, *sharded.collectives]]


def our_seconds(todo: list[Case], new_shapes: bool = False) -> float:
    """Programs are traced beforehand. With `new_shapes`, each is inferred only once."""
    count = _CALLS_OF_A_CASE * len(todo) if new_shapes else 1
    programs = {fn: [new_program(fn) for _ in range(count)] for fn in OPERATORS}

    def ours(case: Case) -> Callable[[], object]:
        ready, plan = programs[case[0]], renamed(case[1])
        program = ready.pop() if new_shapes else ready[0]
        return lambda: reasons(hp.infer(program, plan))

    return mean_seconds(ours, todo)


def dtensor_seconds(todo: list[Case]) -> float:
    mesh = todo[0][1][0].mesh
    dist.init_process_group("fake", rank=0, world_size=mesh.size, store=FakeStore())
    device_mesh = init_device_mesh("cpu", tuple(mesh.shape.values()))
    propagator = DTensor._op_dispatcher.sharding_propagator

    def theirs(case: Case) -> Callable[[], object]:
        fn, layouts = case
        operand = new_operand()
        meta = TensorMeta(operand.shape, operand.stride(), operand.dtype)
        specs = tuple(DTensorSpec(device_mesh, each.placements, meta) for each in layouts)
        _clear_sharding_prop_cache()
        return lambda: propagator.propagate_op_sharding_non_cached(
            OpSchema(OPERATORS[fn], specs, {})
        )

    try:
        return mean_seconds(theirs, todo)
    finally:
        dist.destroy_process_group()


def rows() -> list[Row]:
    two, four = cases(2, 40), cases(4, 8)
    peer = "DTensor's sharding propagator"
    work = "New inference of matmul or add, with reasons, {} mesh axes"
    # In turns, since a shared machine's speed drifts.
    rounds = [
        (dtensor_seconds(two), our_seconds(two), our_seconds(two, new_shapes=True))
        for _ in range(3)
    ]
    on_two, layouts, shapes = map(statistics.median, zip(*rounds, strict=True))
    on_four = dtensor_seconds(four)
    return [
        Row(work.format(2), peer, layouts, on_two, 1 / 10),
        Row(f"{work.format(2)}, new shapes too", peer, shapes, on_two, 1 / 10),
        Row(work.format(4), peer, our_seconds(four), on_four, 1 / 300),
    ]


if __name__ == "__main__":
    show(rows())
