"""Precision, the loss, throughput and the estimate's notes."""

import pytest
import torch
import transformers

import hp_explore as hp
from tests.support.ideal import IDEAL, ONLY_FLOPS, chain, cost_of

WEIGHTS = 4 * 1024**2
CONFIG = transformers.LlamaConfig(
    num_hidden_layers=2, hidden_size=512, intermediate_size=1024, num_attention_heads=4,
    vocab_size=65536, dtype="bfloat16", architectures=["LlamaForCausalLM"],
)  # fmt: skip


def bytes_a_parameter(**roles):
    cost = cost_of(chain(4, 1024, 64), hp.Mesh(dp=8), IDEAL, {"data": "dp", **roles})
    return [cost.memory[kind] / WEIGHTS for kind in ("params", "grads", "optimizer")], cost


def test_mixed_precision_takes_18_bytes_as_in_megatron_and_16_under_fsdp():
    assert bytes_a_parameter(precision="bf16")[0] == [2, 4, 12]
    assert bytes_a_parameter(precision="bf16", zero=3)[0] == [4 / 8, 4 / 8, 8 / 8]
    pure = {"compute": "bf16", "stored": "bf16", "reduce": "bf16"}
    assert bytes_a_parameter(precision=pure)[0] == [2, 2, 4]


def test_weights_are_gathered_as_computed_and_gradients_sent_as_reduced():
    sent = bytes_a_parameter(precision="bf16", zero=3)[1].bytes_by("kind")
    assert sent == {"all_gather": 2 * 2 * WEIGHTS * 7 / 8, "reduce_scatter": 4 * WEIGHTS * 7 / 8}


def test_products_run_at_the_data_sheets_rate_for_their_dtype():
    def teraflops(dtype, **roles):
        seconds = cost_of(chain(4, 1024, 1024, dtype), hp.Mesh(dp=1), ONLY_FLOPS, roles).seconds
        return 6 * WEIGHTS * 1024 / seconds / 1e12

    assert teraflops(torch.float32) == pytest.approx(67)
    assert teraflops(torch.bfloat16, precision="fp8") == pytest.approx(1978)
    with pytest.raises(hp.PlanError, match="a100 has no 8-bit products"):
        cost_of(chain(1, 64, 64), hp.Mesh(dp=1), "a100", {"precision": "fp8"})


@pytest.fixture(scope="module")
def without_and_with_labels():
    ids = torch.zeros(4, 1024, dtype=torch.long)
    labelled = hp.trace(CONFIG, (), {"input_ids": ids, "labels": ids, "use_cache": False})
    return hp.trace(CONFIG, batch=4, tokens=1024), labelled


@pytest.mark.parametrize("trainer", ["torch", "megatron"])
@pytest.mark.parametrize("chunks", [1, 8])
def test_a_model_from_its_config_counts_the_loss_as_if_traced(
    without_and_with_labels, trainer, chunks
):
    roles = {"loss_chunks": chunks}
    implied, traced = (
        cost_of(p, hp.Mesh(dp=1), "h100", roles, trainer) for p in without_and_with_labels
    )
    assert implied.total_memory == pytest.approx(traced.total_memory, rel=0.02)
    assert implied.seconds == pytest.approx(traced.seconds, rel=0.1)
    logits = 4 * 1024 * 65536 * 2
    working = traced.memory["activations"] + traced.memory["temporary"]
    assert (working > 1.5 * logits) == (chunks == 1)


def test_a_built_model_without_labels_says_that_it_has_no_loss():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(CONFIG)
    cost = cost_of(hp.trace(model, batch=4, tokens=64), hp.Mesh(dp=1))
    assert any("loss is not counted" in note for note in cost.notes)
    assert any("float32" in note for note in cost.notes)
    assert cost.tokens_per_second == pytest.approx(4 * 64 / cost.seconds)


def test_idle_devices_are_named():
    program = chain(2, 64, 8)
    assert not cost_of(program, hp.Mesh(dp=8), roles={"data": "dp"}).notes
    (note,) = cost_of(program, hp.Mesh(dp=8, tp=2), roles={"data": "dp"}).notes
    assert "2 devices along tp repeat" in note
    (note,) = hp.infer(program, hp.Plan(hp.Mesh(dp=16), ["[dp, _]"])).cost().notes[:1]
    assert "idle 50%" in note


def test_the_estimate_says_when_no_measured_run_is_like_it(without_and_with_labels):
    def cost(hardware, trainer):
        return cost_of(without_and_with_labels[1], hp.Mesh(dp=4), hardware, {"data": "dp"}, trainer)

    assert cost("a100", "fsdp").accuracy.startswith("Calibrated")
    assert "b200 devices" in cost("b200", "fsdp").accuracy
    assert cost("a100", "torchtitan").expected_error > cost("a100", "fsdp").expected_error
    with pytest.raises(hp.PlanError, match="Did you mean 'megatron'"):
        cost("a100", "megatrn")


def test_measured_collectives_are_reproduced_at_their_own_size():
    row = {"kind": "all_gather", "devices": 32, "bytes": 2**28, "bus_bandwidth": 119e9}
    program = hp.trace(torch.Tensor.detach, (torch.empty(2**13, 2**13, device="meta"),))
    sharded = hp.infer(program, hp.Plan(hp.Mesh(dp=32), ["[dp, _]"], ["[_, _]"]))
    seconds = sharded.cost({"like": "h100", "collectives": [row]}).communication
    assert seconds == pytest.approx(2**28 * 31 / 32 / 119e9)
