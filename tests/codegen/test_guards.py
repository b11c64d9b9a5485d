"""An exported file is right, or it raises: under other sizes, Python state, dtypes and weights."""

import argparse
import copy
import functools
import pickle
import random
import re
import types

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import hp_explore as hp
from tests.support.exported import Export, close, code_of, cut, device_mesh, load, refused
from tests.support.gloo import on_workers, succeeded
from tests.support.models import tiny
from tests.support.small_models import Stack
from tests.support.stateful import Settings, net, sequences

MESH = hp.Mesh(a=2)
BY_BATCH, BY_SEQUENCE = "[a, _, _]", "[_, a, _]"
JOBS = {}
# A split cross entropy takes other calls on shards, so a forward with one is printed.
PRINTED = "F.cross_entropy(y.flatten(0, 1), x.flatten(0, 1).argmax(-1))"


def job(make):
    JOBS[make.__name__] = make
    return make


def sharded(model, layout=BY_BATCH, x=None):
    program = hp.trace(model, (sequences() if x is None else x,))
    outputs = [layout if value.type.ndim == 3 else "[]" for value in program.outputs.values()]
    return hp.infer(program, hp.Plan(MESH, inputs=[layout], outputs=outputs))


def export(model, layout=BY_BATCH, x=None):
    return Export(sharded(model, layout, x), other_sizes=True)


def outcome(made, rank, model, whole, x):
    """ "right" or "refused". A wrong result fails."""
    try:
        got = model(cut(x, made.inputs[0], rank))
    except ValueError:
        return "refused"
    close(got, cut(whole(x), made.outputs[0], rank), f"at {list(x.shape)}")
    return "right"


# Each with a layout, sizes that it must take, and sizes at which shards would go another way.
SIZE_READS = {
    "threshold": ("y * 2 if x.shape[1] > 64 else y", BY_SEQUENCE, [(4, 64), (9, 6)], [(4, 100)]),
    "one size": ("y * 2 if x.size(1) == 78 else y", BY_SEQUENCE, [(4, 32)], [(4, 78), (4, 156)]),
    "a window": ("y * 2 if 70 < 0.5 * x.size(1) < 80 else y", BY_SEQUENCE, [(4, 32)], [(4, 150)]),
    "elements": ("y * 2 if x.numel() > 4096 else y", BY_BATCH, [(16, 8)], [(100, 8), (4, 200)]),
    "len": ("y * 2 if len(x) == 10 else y", BY_BATCH, [(8, 8)], [(10, 8), (20, 8)]),
    "remainder": ("y * 2 if x.size(1) % 50 == 30 else y", BY_SEQUENCE, [], [(4, 30), (4, 60)]),
    "look-up": ("y * {46: 2}.get(x.size(1), 1)", BY_SEQUENCE, [(6, 8)], [(4, 46), (4, 92)]),
    "logarithm": ("y * (1 + (5 < math.log(x.size(1)) < 6))", BY_SEQUENCE, [(6, 8)], [(4, 200)]),
    "least": ("y / min(max(x.size(1), 100), 200)", BY_SEQUENCE, [(4, 32)], [(4, 150), (4, 300)]),
    "rounded": ("y / math.ceil(len(x) / 3)", BY_BATCH, [], [(2 * n, 8) for n in range(1, 12)]),
    "rounded alike": ("y / (x.size(1) // 3 + 1)", BY_BATCH, [(4, 7), (6, 33)], []),
    "two sizes": ("y * 2 if x.size(0) == x.size(1) else y", BY_BATCH, [], [(8, 8), (16, 8)]),
    "unchecked branch": ("y - y.mean(0) if x.size(1) == 9 else y", BY_BATCH, [(6, 8)], [(4, 9)]),
    "harmless branch": ("y * 2 if x.size(1) > 64 else y", BY_BATCH, [(4, 64), (2, 300)], []),
    "arithmetic": ("y.view(len(x), -1, 8) * (1.0 / x.size(1))", BY_BATCH, [(10, 33)], []),
}


def reads_a_size(expression, layout, taken, others):
    made = export(net(expression)(), layout)

    def run(rank):
        model = made.parallelized()[1]
        for size in [(4, 8), *taken]:
            assert outcome(made, rank, model, made.model, sequences(*size)) == "right", size
        for size in others:
            outcome(made, rank, model, made.model, sequences(*size))

    return run


for _name, _case in SIZE_READS.items():
    JOBS[f"size: {_name}"] = functools.partial(reads_a_size, *_case)


class Deep(nn.Module):
    """Eight layers that do the same at the traced size. `late` is what differs at others."""

    def __init__(self, late):
        super().__init__()
        layer = net("y.cumsum(1) if x.size(1) > self.limit and self.mixes else y")
        self.layers = nn.ModuleList(layer(limit=64, mixes=False) for _ in range(8))
        self.layers[6].mixes = late != "nothing"
        self.layers[6].limit = 32 if late == "limit" else 64
        self.doubles = late == "the loop"
        self.layers[6].mixes &= not self.doubles

    def forward(self, x):
        for number, layer in enumerate(self.layers):
            x = layer(x * 2 if self.doubles and number == 6 and x.size(1) > 64 else x)
        return x


def a_late_layer_differs(late):
    made = export(Deep(late), BY_SEQUENCE)

    def run(rank):
        model = made.parallelized()[1]
        assert outcome(made, rank, model, made.model, sequences(6, 16)) == "right"
        found = [outcome(made, rank, model, made.model, sequences(4, n)) for n in (40, 100, 200)]
        assert ("refused" in found) == (late != "nothing")

    return run


for _late in ("nothing", "flag", "limit", "the loop"):
    JOBS[f"a late layer: {_late}"] = functools.partial(a_late_layer_differs, _late)


def changed(path, value):
    def change(model):
        scope = {"model": model, "GLOBALS": type(model).forward.__globals__}
        exec(f"{path} = {value!r}", scope)

    return change


# The forward, its attributes, a change, and whether the file must go on working after it.
STATE = {
    "number": (["y / self.t"], {"t": 1.0}, changed("model.t", 0.1), True),
    "printed number": (["y = y / self.t", PRINTED], {"t": 1.0}, changed("model.t", 0.1), False),
    "flag": (["y - y.mean(0) if self.on else y"], {"on": False}, changed("model.on", True), False),
    "threshold": (["y.cumsum(0) if self.t > 1 else y"], {"t": 1.0}, changed("model.t", 2.0), False),
    "now None": (["y if self.w is None else -y"], {"w": 4}, changed("model.w", None), False),
    "list now None": (["y if self.w is None else -y"], {"w": []}, changed("model.w", None), False),
    "type": (["-y if isinstance(self.w, int) else y"], {"w": 4}, changed("model.w", 0.5), False),
    "dimension": (["y.softmax(self.dim)"], {"dim": 2}, changed("model.dim", 0), False),
    "unset": (["y.flip(getattr(self, 'dim', 1))"], {}, changed("model.dim", 0), False),
    "dropout from 0": (["F.dropout(y, self.p)"], {"p": 0.0}, changed("model.p", 0.5), False),
    "config": (
        ["y = y * self.c.gain", PRINTED],
        {"c": Settings()},
        changed("model.c.gain", 3),
        False,
    ),
    "unread in a config": (
        ["y = y * self.c.gain", PRINTED],
        {"c": Settings()},
        changed("model.c.output_folder", "there"),
        True,
    ),
    "namespace": (
        ["y = y * self.c.gain", PRINTED],
        {"c": types.SimpleNamespace(gain=2.0)},
        changed("model.c.gain", 3.0),
        False,
    ),
    "arguments": (
        ["y = y * self.c.gain", PRINTED],
        {"c": argparse.Namespace(gain=2.0)},
        changed("model.c.gain", 3.0),
        False,
    ),
    "dict": (["y = y * self.c['g']", PRINTED], {"c": {"g": 2}}, changed("model.c['g']", 3), False),
    "unread in a dict": (["y * self.c['g']"], {"c": {"g": 2}}, changed("model.c['e']", 3), True),
    "list": (["y = y * self.c[1]", PRINTED], {"c": [1, 2]}, changed("model.c[1]", 3), False),
    "global": (["y = y * GAIN", PRINTED], {}, changed("GLOBALS['GAIN']", 3.0), False),
    "counter": (["self.calls += 1", "y"], {"calls": 0}, changed("model.calls", 7), True),
    "printed counter": (["self.n += 1", PRINTED], {"n": 0}, changed("model.n", 7), True),
    "warm-up": (["self.n += 1", "y * (self.n / 10)"], {"n": 0}, changed("model.n", 7), True),
    "log": (["self.log.append(1)", "y"], {"log": []}, changed("model.log", [0]), True),
    "cache": (
        ["if self.ramp is None:", "    self.ramp = torch.arange(8.0)", "y * self.ramp"],
        {"ramp": None},
        lambda model: None,
        True,
    ),
}


def reads_state(body, attributes, change, keeps_working):
    made = export(net(*body, GAIN=2.0)(**attributes))

    def run(rank):
        whole, model = copy.deepcopy(made.model), made.parallelized()[1]
        for _ in range(2):
            assert outcome(made, rank, model, whole, sequences()) == "right"
        change(whole), change(model)
        ended = outcome(made, rank, model, whole, sequences())
        assert ended == ("right" if keeps_working else "refused")

    return run


for _name, _case in STATE.items():
    JOBS[f"state: {_name}"] = functools.partial(reads_state, *_case)


@job
def layers_that_make_the_same_calls_for_different_reasons_get_their_own_code():
    by_window, by_dim = net("y / (self.window or x.shape[1])"), net("y / x.shape[self.dim]")
    by_function = net("y / self.count(x)")
    counts = [lambda x, dim=dim: x.shape[dim] for dim in (2, 1, 2)]
    models = [
        nn.Sequential(*(by_window(window=window) for window in (8, None, 8))),
        nn.Sequential(*(by_dim(dim=dim) for dim in (1, 2, 1))),
        nn.Sequential(*(by_function(count=count) for count in counts)),
    ]
    exports = [Export(sharded(model, BY_SEQUENCE)) for model in models]
    return lambda rank: [each.check(rank) for each in exports]


@job
def uneven_batches_are_refused_only_where_they_would_be_wrong():
    mean, plain = export(net("y.square().mean()")()), export(net("y")())
    scaled = export(net("y / x.shape[0]")())
    x = sequences(5)

    def run(rank):
        for made in (mean, scaled):
            with refused("batch size is 1 on one rank and 4 on another"):
                made.parallelized()[1](x.split(4)[rank])
        whole, model = copy.deepcopy(plain.model), plain.parallelized()[1]
        whole(x).sum().backward()
        model(x.split(4)[rank]).sum().backward()
        plain.check_gradients(rank, model, whole)

    return run


def float32(*body):
    return export(net(*body)().float(), x=sequences().float())


@job
def a_cast_is_kept_and_a_dtype_that_was_read_is_guarded():
    cast = float32("y = y.float()", "y.square().mean()")
    read = float32("y = y.clamp(max=torch.finfo(y.dtype).eps)", "y.square().mean()")
    branch = float32("y - y.mean(0) if y.dtype == torch.bfloat16 else y")
    x = sequences().float()

    def run(rank):
        with torch.autocast("cpu", torch.bfloat16):
            got, want = cast.parallelized()[1](x.chunk(2)[rank]), cast.model(x)
            assert got.dtype == torch.float32
            close(got, want, "the loss")
            for made in (read, branch):
                with refused("With torch.bfloat16, Net makes other calls"):
                    made.parallelized()[1](x.chunk(2)[rank])

    return run


@job
def a_branch_on_the_grad_mode_is_guarded():
    made = export(net("y if torch.is_grad_enabled() else y.cumsum(0)")())

    def run(rank):
        with torch.no_grad(), refused("With no_grad"):
            made.parallelized()[1](sequences(2))

    return run


def stack(**roles):
    program = hp.trace(Stack(), (torch.randn(4, 6, 8),))
    return Export(hp.infer(program, hp.preset(program, MESH, **roles)))


def has_right_gradients(made, rank, model):
    whole = copy.deepcopy(made.model)
    whole(*made.example[0]).square().sum().backward()
    model(*made.shards(rank)[0]).square().sum().backward()
    assert all(param.grad is not None for param in model.parameters())
    made.check_gradients(rank, model, whole)


def weights_arrive_later(zero):
    made = stack(data="a", zero=zero)

    def run(rank):
        shards = {n: cut(x, made.params[n], rank) for n, x in made.model.state_dict().items()}
        for how in ("to_empty", "assign", "swap", "unfreeze"):
            file, model = load(made.text), copy.deepcopy(made.model)
            model = model.requires_grad_(False) if how == "unfreeze" else model.to("meta")
            model = file.parallelize(model, device_mesh(MESH))
            torch.__future__.set_swap_module_params_on_conversion(how == "swap")
            if how in ("to_empty", "swap"):
                model.to_empty(device="cpu")
            model.load_state_dict(copy.deepcopy(shards), assign=how == "assign")
            torch.__future__.set_swap_module_params_on_conversion(False)
            has_right_gradients(made, rank, model.requires_grad_(True))

    return run


for _zero in (0, 3):
    JOBS[f"weights arrive later, ZeRO {_zero}"] = functools.partial(weights_arrive_later, _zero)


@job
def a_deep_copy_has_weights_and_gradients_of_its_own():
    made = stack(data="a", zero=3)

    def run(rank):
        model = made.parallelized()[1]
        other = copy.deepcopy(model)
        with torch.no_grad():
            for param in model.parameters():
                param.mul_(2)
        has_right_gradients(made, rank, other)
        assert all(param.grad is None for param in model.parameters())
        with refused("Save its state_dict", TypeError):
            pickle.dumps(model.parallel_plan)

    return run


@job
def a_model_that_is_not_the_traced_one_is_refused():
    made, tensor = stack(data="a"), stack(tensor="a")

    def run(rank):
        (x,), _ = made.shards(rank)

        def refuses(message, change, made=made):
            with refused(message):
                model = made.parallelized()[1]
                change(model)
                model(*made.shards(rank)[0])

        with refused("layers is <ModuleList of 3>, but was <ModuleList of 2>"):
            load(made.text).parallelize(Stack(depth=3), device_mesh(MESH))
        with refused("parallelized already"):
            load(made.text).parallelize(made.parallelized()[1], device_mesh(MESH))
        refuses("extra.weight is no parameter", lambda m: m.add_module("extra", nn.Linear(2, 2)))
        refuses("up was replaced", lambda m: m.set_submodule("layers.0.up", nn.Linear(8, 32)))
        refuses("is tied to", lambda m: setattr(m.layers[0].up, "weight", m.layers[1].up.weight))
        whole = nn.Parameter(torch.zeros(32, 8))
        refuses("this rank's shard", lambda m: setattr(m.layers[0].up, "weight", whole), tensor)
        model = made.parallelized()[1]
        model.layers[0] = checkpoint_wrapper(model.layers[0])
        close(model(x), cut(made.model(*made.example[0]), made.outputs[0], rank), "wrapped")

    return run


@job
def a_trace_under_autocast_computes_as_torch_does_or_raises():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.low, self.exact = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            x = self.low(x)
            with torch.autocast("cpu", enabled=False):
                return self.exact(x.float())

    with torch.autocast("cpu", torch.bfloat16):
        program = hp.trace(Mixed(), (torch.randn(4, 8),))
        made = Export(hp.infer(program, hp.Plan(MESH, ["[a, _]"])), other_sizes=True)

    def run(rank):
        model, own = made.parallelized()[1], made.shards(rank)[0]
        with torch.autocast("cpu", torch.bfloat16):
            want = made.model(*own)
            close(model(*own), want, "inside the block")
        close(model(*own), want, "outside the block")
        with torch.autocast("cpu", torch.float16), refused("Autocast is torch.float16"):
            model(*own)
        with refused("With torch.float64"):
            model.double()(*own)

    return run


@job
def llama_keeps_working_as_people_train_it():
    model, inputs = tiny("llama")
    inputs |= {"labels": inputs["input_ids"]}
    program = hp.trace(model.train(), (), inputs)
    made = Export(hp.infer(program, hp.preset(program, MESH, data="a")), other_sizes=True)

    def run(rank):
        model, own = made.parallelized()[1], made.shards(rank)[1]
        model.gradient_checkpointing_enable()
        model.config.name_or_path = "elsewhere"
        with torch.autocast("cpu", torch.bfloat16):
            close(model(**own).loss, made.model(**inputs).loss, "the loss under autocast")
        with torch.no_grad():
            close(model.eval()(**own).loss, made.model(**inputs).loss, "the loss in eval()")
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
        with refused("were one tensor when traced"):
            model(**own)

    return run


@pytest.fixture(scope="module")
def results():
    return on_workers(2, {name: make() for name, make in JOBS.items()})


@pytest.mark.parametrize("name", JOBS)
def test_on_two_ranks(results, name):
    succeeded(results[name])


@pytest.mark.parametrize(
    ("body", "attributes", "reason"),
    [
        (["y if random.random() < 2 else -y"], {}, "random numbers from Python or numpy"),
        (["y * np.random.rand()"], {}, "random numbers from Python or numpy"),
        (["y * self.rng.random()"], {"rng": random.Random(0)}, "random numbers"),
        (["y * np.random.default_rng().random()"], {}, "other calls each time"),
        (["self.n += 1", "y * min(1, self.n / 10)"], {"n": 0}, "changes n and depends on it"),
        (["self.log.append(1)", "y * len(self.log)"], {"log": []}, "changes log and depends"),
        (["y = y + (self.last is None)", "self.last = x", "y"], {"last": None}, "changes last"),
    ],
)
def test_a_forward_that_does_something_else_next_time_is_not_exported(body, attributes, reason):
    with pytest.raises(hp.PlanError, match=reason):
        sharded(net(*body)(**attributes)).code  # noqa: B018


@pytest.mark.parametrize("is_filled", [True, False])
def test_a_decode_step_is_not_exported(is_filled):
    model, inputs = tiny("llama")
    cache = transformers.DynamicCache(config=model.config)
    inputs |= {"past_key_values": cache, "use_cache": True}
    with torch.no_grad():
        model(**inputs) if is_filled else None
    program = hp.trace(model, (), inputs | {"input_ids": inputs["input_ids"][:, :1]})
    with pytest.raises(hp.PlanError, match="takes a DynamicCache"):
        hp.infer(program, hp.preset(program, MESH, tensor="a")).code  # noqa: B018


def test_a_fixed_size_names_the_line_that_fixes_it():
    code = sharded(net("y * int(x.size(1) / 4)")()).code
    assert re.search(r"sequence size is fixed because of <net \d+>:9, which turns it into", code)
    assert 'sizes={"batch": range(1, 258)}' in code


def test_squeeze_rules_out_a_batch_of_one():
    model = net("y + y.mean(1).squeeze().softmax(-1).reshape(-1, 1, 8)")()
    assert "sizes=" in sharded(model, BY_SEQUENCE).code


def test_a_printed_forward_leaves_no_stale_attribute():
    assert 'unset(model, ["aux"])' in sharded(net("self.aux = y.sum()", PRINTED)(aux=0)).code


@pytest.mark.parametrize(
    ("written", "generated"),
    [
        ('y + torch.ones(8, device="cpu")', "y + torch.ones(8, device=MESH.device)"),
        ('y.to("cuda:0") * x.cuda()', "y.to(MESH.device) * x.to(MESH.device)"),
        ("y + torch.ones(8, device=x.device)", "y + torch.ones(8, device=x.device)"),
    ],
)
def test_a_device_that_the_source_names_becomes_the_ranks_own(written, generated):
    assert generated in code_of(sharded(net(written)())).preview().generated_text


def test_tensors_made_without_a_device_go_to_the_ranks_own():
    code = sharded(net("y + torch.arange(8)")()).code
    assert 'wrap(model, [""], on_this_device)' in code
    file = load(code)
    file.MESH.device = torch.device("meta")
    assert file.on_this_device(lambda: torch.arange(8))().is_meta


def test_a_branch_on_the_device_is_guarded():
    assert 'unchecked={"cuda": "Net"}' in sharded(net("y.relu() if x.is_cuda else y")()).code
