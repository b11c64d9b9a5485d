"""Exported files of small models on four gloo ranks, against the unsharded model."""

import copy
import functools
import itertools
import math
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hp_explore as hp
from tests.support import forwards
from tests.support.exported import Export, close, code_of, cut, device_mesh, inferred, load, refused
from tests.support.forwards import BATCH, CASES, MEGATRON, MESH, case, tokens
from tests.support.gloo import on_workers, succeeded
from tests.support.small_models import Stack

JOBS = {}
RESIZABLE = ("row sum", "shared gather", "fused heads", "divides by the batch", "result by key")


def job(make):
    """`make` runs here, and gives the function that each rank runs."""
    JOBS[make.__name__] = make
    return make


def megatron(model, **pins):
    return inferred(model, (tokens(),), MESH, **BATCH | {"params": MEGATRON} | pins)


def calls(*sizes):
    return [((tokens(*size),), {}) for size in sizes]


for _name in CASES:
    JOBS[_name] = lambda name=_name: Export(case(name)).check
for _name in RESIZABLE:
    JOBS[f"{_name}, at other sizes"] = lambda name=_name: functools.partial(
        lambda rank, export, given: export.check(rank, *given),
        export=Export(case(name), other_sizes=True),
        given=calls((2, 10), (10, 4)),
    )


@job
def calls_that_the_code_is_not_right_for_are_refused():
    plain = Export(megatron(forwards.Mlp()), other_sizes=True)
    fixed = Export(megatron(forwards.FixedBatch()), other_sizes=True)
    branching = Export(megatron(forwards.BranchesOnLength()), other_sizes=True)
    reading, dropping = Export(case("reads a value")), forwards.Drops().eval()
    dropping = Export(megatron(dropping, outputs=None), other_sizes=True)
    frozen = forwards.Mlp().requires_grad_(False)
    frozen = Export(inferred(frozen, (torch.randn(4, 6, 8),), MESH, **BATCH))
    shortest = calls((4, 16))

    def run(rank):
        def refuses(export, x, message, change=lambda model: model):
            with refused(message):
                change(export.parallelized()[1])(x)

        refuses(fixed, tokens(4), r"x is a tensor of shape \[4, 6, 8\].*made for .*\[2, ")
        refuses(branching, tokens(2, 17), "sequence size is 17 .* only from 2 to 16")
        refuses(plain, tokens(2).double(), "float64")
        refuses(reading, tokens(2) * 1e4, "Python read True here")
        refuses(dropping, tokens(2), r"in eval\(\) mode", nn.Module.train)
        refuses(frozen, tokens(2), "x requires a gradient")
        refuses(frozen, tokens(2).detach(), "up.weight was frozen", nn.Module.requires_grad_)
        branching.check(rank, *shortest)
        assert plain.parallelized()[1].eval()(tokens(2)).shape == (2, 6, 8)
        with refused("is for a mesh of"):
            load(plain.text).parallelize(forwards.Mlp(), device_mesh(hp.Mesh(tp=4)))
        narrow = forwards.Mlp()
        narrow.up = nn.Linear(8, 8)
        with refused(r"up\.weight has shape \[8, 8\], but had \[16, 8\]"):
            load(plain.text).parallelize(narrow, device_mesh(MESH))

    return run


@job
def copies_draw_the_same_dropout_and_shards_their_own():
    export = Export(megatron(forwards.Drops(), outputs=None), other_sizes=True)
    assert [str(layout) for layout in export.outputs] == ["[dp, _, tp]", "[dp, _, _]"]

    def run(rank):
        torch.manual_seed(rank)
        model = export.parallelized()[1]
        masks = [None] * 4
        dist.all_gather_object(masks, [(out == 0).tolist() for out in model(tokens(2))])
        split, copied = zip(*masks, strict=True)
        assert all(one != other for one, other in itertools.combinations(split, 2))
        assert copied[0] == copied[1] != copied[2] == copied[3]
        assert (model(tokens(2))[0] == 0).tolist() != split[rank]
        assert not any((out == 0).any() for out in model.eval()(tokens(2)))

    return run


def counted(file):
    """The kinds of the collectives that the file issues from now on."""
    kinds, issue = [], file.issue
    file.issue = lambda kind, *args, **how: (kinds.append(kind), issue(kind, *args, **how))
    return kinds


@job
def gradients_are_reduced_in_buckets_and_once_while_accumulating():
    export = Export(megatron(Stack(), params={}))
    count = len(export.params)

    def run(rank):
        (x,), _ = export.shards(rank)
        for bucket_bytes, reductions in ((1 << 20, 1), (0, count)):
            file, model = export.parallelized(bucket_bytes=bucket_bytes)
            kinds = counted(file)
            model(x).sum().backward()
            assert kinds == ["all_reduce"] * reductions
            with file.accumulating(model):
                for _ in range(3):
                    model(x).sum().backward()
            assert len(kinds) == 2 * reductions
            whole = copy.deepcopy(export.model)
            (4 * whole(*export.example[0]).sum()).backward()
            export.check_gradients(rank, model, whole)

    return run


def trains_like_one_process(zero):
    program = hp.trace(Stack(), (torch.randn(4, 6, 8),))
    export = Export(hp.infer(program, hp.preset(program, MESH, data="dp", tensor="tp", zero=zero)))

    def run(rank):
        whole, (file, model) = copy.deepcopy(export.model), export.parallelized(bucket_bytes=512)
        own = file.sharded_optimizer(model, torch.optim.SGD, lr=0.01, momentum=0.9)
        plain = torch.optim.SGD(whole.parameters(), lr=0.01, momentum=0.9)
        for _ in range(3):
            for each, optimizer, (x,) in (
                (whole, plain, export.example[0]),
                (model, own, export.shards(rank)[0]),
            ):
                optimizer.zero_grad()
                for scale in (1, -0.5):
                    each(scale * x).sin().sum().backward()
                optimizer.step()
        for name, param in whole.named_parameters():
            close(model.get_parameter(name), cut(param, export.params[name], rank), name)
        up = model.layers[0].up.weight
        kept = max(state["momentum_buffer"].numel() for state in own.state.values())
        assert (up.numel(), kept) == (
            32 * 8 // (4 if zero == 3 else 2),
            32 * 8 // (4 if zero else 2),
        )
        if zero:
            export.check(rank)  # Without the optimizer, each `.grad` is as the parameter is stored.

    return run


for _zero in range(4):
    JOBS[f"ZeRO {_zero} trains like one process"] = functools.partial(
        trains_like_one_process, _zero
    )


@job
def zero_3_keeps_no_gathered_weight_for_the_backward_pass():
    program = hp.trace(forwards.Mlp(), (tokens(),))
    export = Export(hp.infer(program, hp.preset(program, MESH, data="dp", zero=3)))

    def run(rank):
        file, model = export.parallelized()
        out, kinds = model(tokens(2)), counted(file)
        # Gloo's thread may hold a finished gather's buffer for a moment; autograd would keep it.
        deadline = time.monotonic() + 10
        while (kept := len(file.GATHERED)) and time.monotonic() < deadline:
            time.sleep(0.01)
        out.sum().backward()
        assert (kept, kinds.count("all_gather")) == (0, 2)

    return run


@job
def pending_maxima_and_minima_keep_a_nan():
    def export(reduction, result):
        pins = {"inputs": [f"[_] {reduction}(tp)"], "outputs": [result]}
        return Export(inferred(torch.clone, (torch.zeros(4),), MESH, **pins))

    exports = {(op, at): export(op, at) for op in ("max", "min") for at in ("[_]", "[tp]")}
    held = torch.tensor([[math.nan, 1, -2, -math.inf], [0, math.nan, -3, 5]])

    def run(rank):
        for (op, _), each in exports.items():
            want = cut(getattr(held, f"a{op}")(0), each.outputs[0], rank)
            got = each.parallelized()[1](held[rank % 2])
            torch.testing.assert_close(got, want, equal_nan=True)

    return run


@job
def a_pending_sum_can_be_scattered_further_than_its_axis():
    layouts = ["[tp*dp, _]", "[dp*tp, _]", "[dp, tp]", "[_, 3*tp]", "[tp, dp]", "[_, (1+5)*dp*tp]"]
    x = torch.randn(5, 6)
    exports = [
        Export(inferred(torch.clone, (x,), MESH, inputs=["[_, _] sum(tp)"], outputs=[layout]))
        for layout in layouts
    ]

    def run(rank):
        for each in exports:
            got = each.parallelized()[1](x * (3, -2)[rank % 2])
            close(got, cut(x, each.outputs[0], rank), str(each.outputs[0]))

    return run


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(8, 8), Stack(), nn.Linear(8, 8)
        self.last.weight = self.first.weight

    def forward(self, x):
        hidden = self.middle(self.first(x))
        return self.last(hidden) * x


@job
def stages_sum_the_gradients_of_what_they_share():
    pipeline = {"axis": "pp", "starts": ["middle", "middle.layers.1", "last"]}
    export = Export(inferred(Tied(), (tokens(),), hp.Mesh(pp=4), pipeline=pipeline))

    def run(rank):
        whole, model = copy.deepcopy(export.model), export.parallelized()[1]
        (x,), (own,) = export.example[0], export.shards(rank)[0]
        want, got = whole(x), model(own)
        want.sum().backward()
        got.sum().backward()
        export.check_gradients(rank, model, whole)
        assert (model.first.weight.numel() > 0) == (rank in (0, 3))
        if rank == 3:
            close(got, want, "the output")
        if rank in (0, 3):
            close(own.grad, x.grad, "the input's gradient")

    return run


@job
def different_pairs_of_stages_share_weights_and_send_through_the_host():
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.ReLU()) for _ in "abcd")
    )
    for stage in (1, 2):
        model[stage][0].weight = model[stage - 1][1].weight
    pipeline = {"axis": "pp", "starts": ["1", "2", "3"]}
    export = Export(inferred(model, (tokens(),), hp.Mesh(pp=4), pipeline=pipeline))
    # As where ranks share a GPU: gloo gets a copy of each tensor.
    for old, new in (
        ('tensors[0].device.type == "cpu" or ', ""),
        ("tensor.cpu()", "tensor.clone()"),
    ):
        assert old in export.text
        export.text = export.text.replace(old, new)

    def run(rank):
        whole, model = copy.deepcopy(export.model), export.parallelized()[1]
        whole(*export.example[0]).sum().backward()
        model(*export.shards(rank)[0]).sum().backward()
        export.check_gradients(rank, model, whole)

    return run


@job
def what_a_stage_receives_does_not_hide_an_input_of_the_same_name():
    model, pipeline = forwards.PassesUnderItsInputsName(), {"axis": "dp", "starts": ["last"]}
    export = Export(inferred(model, (tokens(),), MESH, pipeline=pipeline))

    def run(rank):
        (x,), _ = export.shards(rank)
        got = export.parallelized()[1](x)
        if rank >= 2:
            close(got, export.model(x), "the output")

    return run


@pytest.fixture(scope="module")
def results():
    return on_workers(4, {name: make() for name, make in JOBS.items()})


@pytest.mark.parametrize("name", JOBS)
def test_on_four_ranks(results, name):
    succeeded(results[name])


def test_the_previewed_text_runs_on_two_processes():
    a, b = torch.randn(4, 6), torch.randn(6, 5)
    mesh = hp.Mesh(tp=2)
    sharded = inferred(
        torch.matmul, (a, b), mesh, inputs=["[_, tp]", "[tp, _]"], outputs=["[_, _]"]
    )
    text, shown = sharded.code, code_of(sharded).preview().generated_text
    assert shown in text

    def run(rank):
        file = load(text)
        file.parallelize(torch.matmul, device_mesh(mesh))
        exec(shown, scope := {"torch": torch, "all_reduce": file.all_reduce})
        return scope["forward"](a.chunk(2, 1)[rank], b.chunk(2)[rank]).tolist()

    for got in succeeded(on_workers(2, {"preview": run})["preview"]):
        torch.testing.assert_close(torch.tensor(got), a @ b)
