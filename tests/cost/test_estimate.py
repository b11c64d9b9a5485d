"""Memory, bytes and time against figures worked out by hand or published."""

import dataclasses
import itertools

import pytest
import torch
import transformers
from torch import nn

import hp_explore as hp
from hp_explore.cost import HARDWARE, crosses_nodes, hardware_for
from hp_explore.cost.kernels import ATTENTION_BACKWARD
from tests.support.ideal import IDEAL, NO_HOST, ONLY_FLOPS, chain, cost_of
from tests.support.models import llama3_program, tiny_program


@pytest.mark.parametrize(
    ("stage", "bytes_a_parameter"), [(0, 16), (1, 4 + 12 / 64), (2, 2 + 14 / 64), (3, 16 / 64)]
)
def test_zero_stages_hold_what_rajbhandari_et_al_give(stage, bytes_a_parameter):
    memory = cost_of(chain(4, 1024, 64), hp.Mesh(dp=64), roles={"data": "dp", "zero": stage}).memory
    held = memory["params"] + memory["grads"] + memory["optimizer"]
    assert held == bytes_a_parameter * 4 * 1024**2


def test_a_gathered_weight_is_temporary_and_not_an_activation():
    program, mesh = chain(4, 1024, 64), hp.Mesh(dp=64)
    whole, split = (cost_of(program, mesh, roles={"data": "dp", "zero": z}).memory for z in (0, 3))
    assert split["activations"] == whole["activations"] == 4 * 1024 * 2
    assert (
        split["temporary"] - whole["temporary"] == 3 * 1024**2 * 2
    )  # With its gradient, and the next.


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "momentum", "sgd"])
def test_optimizer_state_is_what_torch_allocates(optimizer):
    model, x = nn.Linear(16, 8), torch.randn(4, 16)
    program = hp.trace(model, (x,))
    real = {
        "adam": torch.optim.Adam(model.parameters()),
        "adamw": torch.optim.AdamW(model.parameters()),
        "momentum": torch.optim.SGD(model.parameters(), momentum=0.9),
        "sgd": torch.optim.SGD(model.parameters()),
    }[optimizer]
    model(x).sum().backward()
    real.step()
    want = sum(t.nbytes for state in real.state.values() for t in state.values() if t.ndim)
    assert cost_of(program, hp.Mesh(dp=1), optimizer=optimizer).memory["optimizer"] == want


def test_tied_weights_count_once_and_frozen_ones_have_no_state():
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3)))
    model[1].weight = model[0].weight
    model[2].weight.requires_grad_(False)
    memory = cost_of(hp.trace(model, (torch.randn(2, 8),)), hp.Mesh(dp=1)).memory
    assert (memory["params"], memory["grads"], memory["optimizer"]) == (512, 256, 512)


def test_uneven_shards_are_counted_on_the_fullest_device():
    program = hp.trace(nn.Linear(4, 10, bias=False), (torch.randn(2, 4),))
    plan = hp.Plan(hp.Mesh(tp=4), params={"weight": "[tp, _]"})
    assert hp.infer(program, plan).cost().memory["params"] == 3 * 4 * 4


def test_inference_has_no_gradients_and_no_backward_bytes():
    roles = {"data": "dp", "tensor": "tp"}
    cost = cost_of(tiny_program("llama"), hp.Mesh(dp=2, tp=2), roles=roles, training=False)
    assert cost.memory["grads"] == cost.memory["optimizer"] == 0
    assert list(cost.bytes_by("phase")) == ["forward"]


def test_a_program_without_gradients_is_estimated_as_inference():
    program = hp.trace(torch.argsort, (torch.randn(8, 4),))
    cost = hp.infer(program, hp.Plan(hp.Mesh(dp=2), inputs=["[dp, _]"])).cost()
    assert not cost.training
    assert cost.memory["activations"] == 4 * 4 * (4 + 8)


@pytest.mark.parametrize(
    ("options", "flops"), [({}, 6), ({"recompute": True}, 8), ({"training": False}, 2)]
)
def test_arithmetic_is_six_flops_a_parameter_and_token(options, flops):
    megatron = dataclasses.replace(NO_HOST, stops_recomputing_early=False)
    program, roles = chain(4, 1024, 8192), {"data": "dp"}
    cost = cost_of(program, hp.Mesh(dp=8), ONLY_FLOPS, roles, megatron, **options)
    assert cost.mfu == pytest.approx(min(1, 6 / flops))
    assert cost.seconds == pytest.approx(flops * 4 * 1024**2 * 8192 / (8 * 989e12))


def test_one_token_takes_as_long_as_reading_the_weights():
    only_memory = dataclasses.replace(IDEAL, flops=1e30)
    cost = cost_of(chain(4, 8192, 1), hp.Mesh(dp=1), only_memory, training=False)
    assert cost.seconds == pytest.approx(4 * 8192**2 * 2 / 3.35e12, rel=1e-3)


def test_llama_needs_the_flops_that_kaplan_et_al_count():
    batch, tokens, layers, width = 2, 8192, 2, 4096
    program = llama3_program("8b", layers=layers, batch=batch, tokens=tokens)
    weights = sum(v.type.numel for name, v in program.params.items() if "embed" not in name)
    # Their count, but that fused attention makes its scores again in the backward pass.
    a_token = 3 * 2 * weights + (1 + ATTENTION_BACKWARD) * 2 * layers * tokens * width
    seconds = cost_of(program, hp.Mesh(dp=1), ONLY_FLOPS).seconds
    assert seconds == pytest.approx(a_token * batch * tokens / 989e12, rel=1e-3)


def gathering(mesh, source, target, hardware=IDEAL):
    """Seconds to move a tensor of 2**30 bytes."""
    program = hp.trace(torch.clone, (torch.empty(16384, 16384, device="meta"),))
    return (
        hp.infer(program, hp.Plan(mesh, [source], [target]))
        .cost(hardware, trainer=NO_HOST)
        .communication
    )


def test_a_ring_inside_a_node_runs_at_the_link_bandwidth():
    assert gathering(hp.Mesh(dp=4, tp=8), "[tp, _]", "[_, _]") == pytest.approx(
        2**30 * 7 / 8 / 450e9
    )


def test_devices_in_different_nodes_use_the_network():
    assert gathering(hp.Mesh(dp=4, tp=8), "[dp, _]", "[_, _]") == pytest.approx(
        2**30 * 3 / 4 / 50e9
    )


def test_whole_nodes_gather_through_all_their_ports():
    """'How to Scale Your Model', the GPU chapter: bytes over the node's 400 GB/s."""
    seconds = gathering(hp.Mesh(dp=1024), "[dp, _]", "[_, _]")
    assert seconds == pytest.approx(2**30 / 400e9, rel=0.01)


def test_an_all_to_all_across_nodes_sends_most_over_the_network():
    seconds = gathering(hp.Mesh(ep=32), "[ep, _]", "[_, ep]")
    assert seconds == pytest.approx(2**30 / 32 * 24 / 32 / 50e9)


@pytest.mark.parametrize("node_size", [1, 4, 6, 8, 72])
@pytest.mark.parametrize(
    "mesh",
    [
        hp.Mesh(a=4, b=8),
        hp.Mesh(a=4, b=6),
        hp.Mesh(a=2, b=3),
        hp.Mesh(a=5, b=4, c=2),
        hp.Mesh(a=40, b=5),
        hp.Mesh(a=2, b=8, ranks=[*range(0, 16, 2), *range(1, 16, 2)]),
    ],
    ids=str,
)
def test_crossing_nodes_agrees_with_listing_every_group(mesh, node_size):
    hardware = dataclasses.replace(IDEAL, node_size=node_size)
    for count in (1, 2):
        for names in itertools.combinations(mesh.shape, count):
            groups = (mesh.group(rank, list(map(mesh.axis, names))) for rank in mesh.ranks)
            want = any(len({rank // node_size for rank in group}) > 1 for group in groups)
            assert crosses_nodes(mesh, names, hardware) == want


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("family", "roles"),
    [
        ("llama", {"data": "a", "tensor": "b", "zero": 3}),
        ("gpt2", {"pipeline": "a", "tensor": "b"}),
        ("mixtral", {"data": "a", "expert": "b"}),
    ],
)
def test_the_parts_add_up_to_the_totals(family, roles, recompute):
    cost = cost_of(tiny_program(family), hp.Mesh(a=2, b=2), roles=roles, recompute=recompute)
    for kind, size in cost.memory.items():
        parts = [module[kind] for module in cost.memory_by_module().values()]
        assert sum(parts) == pytest.approx(size, abs=len(parts))
    events = cost.timeline()
    stages = [[e for e in events if e.stage == stage] for stage in {e.stage for e in events}]
    computing = [sum(e.seconds for e in own if e.kind == "compute") for own in stages]
    assert pytest.approx(cost.compute) in computing
    assert max(event.start + event.seconds for event in events) == pytest.approx(cost.seconds)
    assert sum(event.seconds for event in events if event.collective) >= cost.communication
    peak = max(size for stage in cost.memory_over_time() for _, size in stage)
    assert peak == pytest.approx(cost.total_memory, abs=len(cost.memory))
    assert sum(sent.bytes for sent in cost.sent) == sum(cost.bytes_by("module").values())


def test_bytes_are_those_of_the_listed_collectives():
    program = tiny_program("llama")
    sharded = hp.infer(program, hp.preset(program, hp.Mesh(dp=2, tp=2), data="dp", tensor="tp"))
    on_tp = [each for each in sharded.collectives if each.axes == ("tp",)]
    cost, module = sharded.cost(), "model.layers.0.mlp.down_proj"
    assert cost.bytes_by("axis")["tp"] == sum(each.bytes for each in on_tp)
    assert cost.bytes_by("module", "axis")[module, "tp"] == 2 * 8 * 32 * 4
    with pytest.raises(hp.PlanError, match="Did you mean 'axis'"):
        cost.bytes_by("axes")


def test_the_text_says_that_it_is_an_estimate_and_whether_it_fits():
    program = chain(1, 1000, 1000)
    text = str(cost_of(program, hp.Mesh(dp=1), {"like": "a100", "memory": 10e6}))
    assert text.startswith("Estimate of a training step on 1 × custom a100")
    assert "22 MB of 10 MB: 12 MB too much" in text


def test_hardware_names_are_read_as_people_type_them():
    assert hardware_for(" H100") is HARDWARE["h100"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hardware": "h1000"}, "Did you mean 'h100'"),
        ({"hardware": None}, "choose from a100"),
        ({"hardware": {"like": "h100", "memroy": 1}}, "Did you mean 'memory'"),
        ({"hardware": {"memory": 40e9}}, "give flops, memory_bandwidth"),
        ({"hardware": {"like": "h100", "flops": 989}}, "as in 989e12"),
        ({"hardware": {"like": "h100", "memory": "80GB/s"}}, "a number of bytes"),
        ({"hardware": {"like": "h100", "link_bandwidth": float("nan")}}, "bytes/s"),
        ({"hardware": {"like": "h100", "node_size": 2.5}}, "a number of devices"),
        ({"optimizer": "Adam"}, "Did you mean 'adam'"),
        ({"recompute": "*.mpl"}, "matches nothing"),
        ({"training": "no"}, "True or False"),
    ],
)
def test_bad_options_name_the_cause(options, message):
    sharded = hp.infer(tiny_program("llama"), hp.Plan(hp.Mesh(dp=1)))
    with pytest.raises(hp.PlanError, match=message):
        sharded.cost(**options)


def test_more_replicas_than_experts_do_not_slow_the_experts_down():
    config = transformers.MixtralConfig(num_hidden_layers=1, dtype="bfloat16")
    program = hp.trace(config, batch=64, tokens=1024)

    def expert_seconds(replicas):
        # A microbatch is one sequence either way.
        plan = hp.preset(program, hp.Mesh(dp=replicas), data="dp", microbatches=64 // replicas)
        events = hp.infer(program, plan).cost().timeline()
        return max(event.seconds for event in events if "grouped_mm" in event.name)

    assert expert_seconds(32) == pytest.approx(expert_seconds(4))
