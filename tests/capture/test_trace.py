"""What a trace keeps, and that replaying it gives what the function gives."""

import dataclasses
import functools
import linecache

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import hp_explore as hp
from hp_explore.graph import interpret
from hp_explore.graph.walk import regions_in
from tests.support.fake_cuda import FakeCuda
from tests.support.models import FAMILIES, tiny, tiny_program

LAYER = nn.Linear(6, 6)


def source_of(span):
    line = linecache.getline(span.file, span.line).encode()
    return line[span.column : span.end_column].decode()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
        self.head.weight = self.table.weight
        self.unused = nn.Parameter(torch.ones(1))
        self.register_buffer("scale", torch.full((4,), 2.0))
        self.shift = torch.ones(4)

    def forward(self, ids):
        größe = self.table(ids) * self.scale + self.shift
        return {"logits": self.head(größe), "parts": [größe.tanh()]}


def test_names_of_modules_weights_buffers_and_closed_over_tensors_are_kept():
    program = hp.trace(Tied(), torch.tensor([1, 2]))
    assert [region.name for region in regions_in(program.root)] == ["", "table", "head"]
    assert list(program.params) == ["unused", "table.weight"]
    assert program.params["table.weight"].other_names == ("head.weight",)
    assert (list(program.buffers), list(program.constants)) == (["scale"], ["shift"])
    assert (list(program.inputs), list(program.outputs)) == (["ids"], ["logits", "parts.0"])


def test_each_call_has_its_exact_source_span():
    calls = hp.trace(Tied(), torch.tensor([1, 2])).calls
    assert [source_of(call.spans[0]) for call in calls if not call.region.name] == [
        "self.table(ids) * self.scale",
        "self.table(ids) * self.scale + self.shift",
        "größe.tanh()",
    ]
    assert source_of(calls[0].region.spans[0]) == "self.table(ids)"


def test_a_function_names_what_it_closes_over():
    mask = torch.ones(6)
    program = hp.trace(lambda x: LAYER(x) * mask, torch.ones(6))
    assert list(program.params) == ["LAYER.weight", "LAYER.bias"]
    assert program.constants["mask"].data is mask


@pytest.mark.parametrize("family", FAMILIES)
def test_a_replay_on_other_inputs_gives_the_models_output(family):
    program, (model, inputs) = tiny_program(family), tiny(family)
    inputs |= {name: inputs[name].flip(-1) for name in program.inputs}
    known = interpret(program, {value: inputs[name] for name, value in program.inputs.items()})
    name, output = next(iter(program.outputs.items()))
    torch.testing.assert_close(known[output], model(**inputs)[name])


def write_through_views(x):
    y = x * 1
    row, flipped = y[1], y.t()
    flipped[2:4].mul_(3)
    y.view(-1)[::5] = 7
    y.diagonal().add_(row[:4].clone())
    y.narrow(1, 0, 3).add_(y[:, 3:])
    return y + row


def write_without_gradient(x):
    y = x * 2
    with torch.no_grad():
        y[0] += 1
    return y * 3


def reshape_in_place(x):
    y = x.clone()
    y.unsqueeze_(0).transpose_(1, 2)
    return y * 2


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        return x * factor

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 5, None


def doubled(x):
    return x * 2


def packed(x, gru=nn.GRU(3, 2)):  # noqa: B008
    sequences = nn.utils.rnn.pack_padded_sequence(x.view(4, 2, 3), [4, 2])
    return nn.utils.rnn.pad_packed_sequence(gru(sequences)[0])[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "make",
    [
        lambda: write_through_views,
        lambda: write_without_gradient,
        lambda: reshape_in_place,
        lambda: packed,
        lambda: lambda x: Scale.apply(x, 2.0),
        lambda: lambda x, script=torch.jit.script(doubled): script(x + 1),  # noqa: B008
        lambda: lambda x: checkpoint(LAYER, x, use_reentrant=False),
        lambda: lambda x: x * torch.autograd.Variable(x.detach() + 1),
        lambda: lambda x: sum(row * n for n, row in enumerate(x)),
        lambda: lambda x: x.to(x.device).type(torch.DoubleTensor) + torch.ones(6, device=x.device),
        lambda: lambda x: torch.func.functional_call(LAYER, {"weight": LAYER.weight * 2}, (x,)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)),
        lambda: lambda x, lstm=nn.LSTM(6, 3): lstm(x)[0],  # noqa: B008
        lambda: nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0),
        lambda: nn.BatchNorm1d(6),
    ],
)
def test_a_replay_on_other_inputs_gives_the_result_and_the_gradient(make):
    fn, x = make(), torch.randn(4, 6, requires_grad=True)
    program = hp.trace(fn, torch.randn(4, 6, requires_grad=True))
    (given,), (output,) = program.inputs.values(), program.outputs.values()
    got, want = interpret(program, {given: x})[output], fn(x)
    torch.testing.assert_close(got, want)
    seed = torch.randn_like(want)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, seed) for y in (got, want)))


def test_weights_under_a_reentrant_checkpoint_are_seen():
    x = torch.ones(6, requires_grad=True)
    (call,) = hp.trace(lambda x: checkpoint(LAYER, x, use_reentrant=True), x).calls
    assert [value.name for value in call.operands] == ["x", "LAYER.weight", "LAYER.bias"]


def test_a_compiled_module_is_traced_as_it_was_written():
    program = hp.trace(torch.compile(nn.Linear(2, 2), backend="eager"), torch.ones(2))
    assert [call.op.name for call in program.calls] == ["linear"]


def test_tensors_in_dataclasses_are_inputs_and_outputs():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        values: torch.Tensor
        scale: float

    program = hp.trace(lambda b: Batch(b.values * b.scale, 1.0), (Batch(torch.ones(4), 3.0),))
    assert (list(program.inputs), list(program.outputs)) == (["b.values"], ["values"])
    run = hp.infer(program, hp.Plan(hp.Mesh(x=2), {"b.values": "[x]"})).run()
    assert run.ok and run.fetch(0)[1].tolist() == [3.0, 3.0]


def test_all_spellings_of_an_operator_have_one_name():
    def fn(x):
        return torch.add(x, 1), x + 1, 1 + x, x.clone().add_(1), torch.ops.aten.add.Tensor(x, x)

    assert {call.op.name for call in hp.trace(fn, torch.ones(2)).calls} == {"add", "clone"}


def test_a_branch_on_an_input_is_recorded_as_a_guard():
    program = hp.trace(lambda x: x * 2 if x.sum() > 0 else -x, torch.ones(2))
    with pytest.raises(hp.TraceError, match=r"test_trace\.py:\d+: Python read True .* give False"):
        interpret(program, {program.inputs["x"]: -torch.ones(2)})


def test_a_mask_too_large_to_keep_is_computed_once_python_asks():
    def fn(x):
        mask = torch.ones(1024, 1024).tril()
        return x * int(mask[:, 0].sum())

    assert hp.trace(fn, torch.ones(2)).calls[-1].op.args[1] == 1024


def test_tensors_of_any_size_cost_nothing_on_meta():
    def attend(q):
        mask = torch.ones(1 << 20, 1 << 20, dtype=torch.bool).tril()
        return F.scaled_dot_product_attention(q, q, q, mask)

    program = hp.trace(attend, torch.empty(8, 64, 1 << 20, 128, device="meta"))
    assert program.outputs["0"].type.shape == (8, 64, 1 << 20, 128)


def test_a_cache_that_fills_while_tracing_holds_real_values_after():
    @functools.cache
    def causal(size):
        return torch.ones(size, size).tril()

    hp.trace(lambda x: x * causal(3) + causal(600).sum(), torch.ones(3, 3))
    for size in (3, 600):
        torch.testing.assert_close(causal(size), torch.ones(size, size).tril())


def test_progress_counts_calls_and_what_it_raises_ends_the_trace():
    class Stop(Exception):
        pass

    def forgiving(x):
        for _ in range(1000):
            try:  # noqa: SIM105
                x = x + 1
            except Exception:
                pass
        return x

    counts = []
    hp.trace(forgiving, torch.ones(1), progress=counts.append)
    assert counts == [200, 400, 600, 800, 1000]

    def stop(count):
        raise Stop(count)

    with pytest.raises(Stop, match="200"):
        hp.trace(forgiving, torch.ones(1), progress=stop)
    assert (torch.ones(1) + 1).item() == 2


def test_tensors_say_that_they_are_where_the_model_is(monkeypatch):
    def asks(x):
        return x.relu() if x.is_cuda and x.device.type == "cuda" else x.tanh()

    x = torch.randn(4)
    assert [call.op.name for call in hp.trace(asks, (x,)).calls] == ["tanh"]
    with FakeCuda(monkeypatch, 1):
        assert [call.op.name for call in hp.trace(asks, (x.to("cuda:0"),)).calls] == ["relu"]


def test_a_cast_that_changes_nothing_is_recorded_without_renaming_other_calls():
    program = hp.trace(lambda x: x.to(torch.float32).to(torch.float64), (torch.randn(4),))
    assert [call.results[0].name for call in program.calls] == [":same_dtype_to", ":to"]
