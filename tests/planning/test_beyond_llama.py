"""Presets on attention as it is written now, and on models of more than text."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import hp_explore as hp
from hp_explore.cost.advice.advise import advise
from hp_explore.errors import ReplicationWarning
from hp_explore.sharded import rank_program_of
from tests.support.causal_lms import tiny_causal_lm
from tests.support.multimodal import Adapted, JointBlock, SingleBlock, llava
from tests.support.zoo.vision_language import tiny_vision_language

pytestmark = pytest.mark.filterwarnings("error::hp_explore.errors.ReplicationWarning")


def checked(program, mesh, **roles):
    sharded = hp.infer(program, hp.preset(program, hp.Mesh(**mesh), **roles))
    run = sharded.run(backward=True)
    assert run.ok, run
    return sharded


def kinds(sharded, part=""):
    return [c.kind for c in sharded.collectives if c.phase == "forward" and part in c.module]


def joint():
    return hp.trace(JointBlock(), (torch.randn(2, 16, 32), torch.randn(2, 4, 32)))


def test_text_and_image_projections_are_both_sharded_by_heads():
    sharded = checked(joint(), {"tp": 2}, tensor="tp")
    assert {str(sharded.params[f"qkv.{n}.weight"]) for n in (0, 1)} == {"[3*tp, _]"}
    assert set(kinds(sharded)) == {"all_reduce"}


@pytest.mark.parametrize(("attention", "kind"), [("ulysses", "all_to_all"), ("ring", "permute")])
def test_text_and_image_tokens_both_stay_sharded(attention, kind):
    sharded = checked(joint(), {"cp": 2}, context="cp", attention=attention)
    assert set(map(str, (*sharded.inputs, *sharded.outputs))) == {"[_, cp, _]"}
    assert set(kinds(sharded)) == {kind}


def test_a_prompt_need_not_divide():
    program = hp.trace(JointBlock(), (torch.randn(2, 16, 32), torch.randn(2, 7, 32)))
    assert set(kinds(checked(program, {"cp": 2}, context="cp"))) == {"all_to_all"}


def test_one_projection_of_attention_and_mlp_is_row_parallel_in_two_blocks():
    program = hp.trace(SingleBlock(), (torch.randn(2, 16, 32), torch.randn(2, 32)))
    sharded = checked(program, {"tp": 2}, tensor="tp")
    assert str(sharded.params["out.weight"]) == "[_, (32+64)*tp]"
    assert str(sharded.params["fused.weight"]) == "[(32+32+32+64)*tp, _]"
    assert str(sharded.params["modulation.weight"]) == "[_, tp]"
    assert set(kinds(sharded)) == {"all_reduce"}


def test_an_adapter_with_dropout_follows_its_layer():
    model = nn.Sequential(Adapted(32, 128), nn.GELU(), Adapted(128, 32))
    sharded = checked(hp.trace(model, (torch.randn(4, 32),)), {"tp": 2}, tensor="tp")
    assert str(sharded.params["2.frozen.weight"]) == "[_, tp]"
    assert kinds(sharded) == ["all_reduce"]


def test_mamba_2_is_sharded_by_heads_and_groups():
    sizes = {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 4}
    config = transformers.Mamba2Config(**sizes, num_hidden_layers=1, vocab_size=64, chunk_size=4)
    program = hp.trace(transformers.Mamba2ForCausalLM(config), batch=2, tokens=8)
    sharded = checked(program, {"tp": 2}, tensor="tp")
    weight = sharded.params["backbone.layers.0.mixer.in_proj.weight"]
    assert str(weight) == "[(64+64+8+8+4)*tp, _]"  # z, x, B, C and dt, as in the paper's section 8.
    assert set(kinds(sharded)) == {"all_reduce"}


@pytest.mark.parametrize("role", ["tensor", "context"])
def test_mamba_2_with_one_group_gathers_only_b_and_c(role):
    sizes = {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 4}
    config = transformers.Mamba2Config(**sizes, num_hidden_layers=1, vocab_size=64, chunk_size=4)
    program = hp.trace(transformers.Mamba2ForCausalLM(config), batch=2, tokens=8)
    sent = checked(program, {"x": 2}, **{role: "x"}).collectives
    gathered = [c.bytes for c in sent if c.phase == "forward" and c.kind == "all_gather"]
    assert gathered == [2 * 8 * 4 * 4 // 2] * 2


def test_layers_that_share_keys_are_all_sharded_by_heads():
    sharded = checked(
        hp.trace(tiny_causal_lm("Gemma3nForCausalLM")[0], batch=2, tokens=4), {"tp": 2}, tensor="tp"
    )
    assert {str(at) for name, at in sharded.params.items() if "o_proj" in name} == {"[_, tp]"}


def test_a_norm_inside_a_feed_forward_block_exchanges_only_statistics():
    model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.LayerNorm(128), nn.Linear(128, 32))
    sharded = checked(hp.trace(model, (torch.randn(4, 32),)), {"tp": 2}, tensor="tp")
    assert str(sharded.params["3.weight"]) == "[_, tp]" and set(kinds(sharded)) == {"all_reduce"}


@pytest.mark.parametrize("name", ["Gemma3", "Gemma4"])  # Masks by vmap; a check of the image count.
def test_vision_language_models_keep_their_text_sharded_by_batch(name):
    model, inputs = tiny_vision_language(f"{name}ForConditionalGeneration")
    sharded = checked(hp.trace(model, (), inputs), {"dp": 2}, data="dp")
    assert not kinds(sharded, "language_model") and str(sharded.outputs[0]) == "[dp, _, _]"


def test_a_gated_delta_layer_trades_tokens_for_heads():
    program = hp.trace(tiny_causal_lm("Qwen3NextForCausalLM")[0], batch=2, tokens=8)
    sharded = checked(program, {"cp": 2}, context="cp")
    assert set(kinds(sharded, "layers.0.")) == {"all_to_all"}


def test_each_rank_scatters_its_own_images():
    sharded = checked(hp.trace(*llava([2, 2])), {"dp": 2}, data="dp")
    assert all(str(layout).startswith("[dp") for layout in sharded.inputs)
    assert not kinds(sharded, "vision_tower") + kinds(sharded, "language_model")
    assert kinds(sharded).count("all_gather") == 1  # It returns a list of all images' features.


def test_rows_with_unequal_numbers_of_images_are_sharded_again_after_the_scatter():
    sharded = checked(hp.trace(*llava([1, 3])), {"dp": 2}, data="dp")
    assert all(str(layout).startswith("[dp") for layout in sharded.inputs)
    assert not sharded.plan.implementations and str(sharded.outputs[0]) == "[dp, _, _]"


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_recommenders_tables_are_sharded_by_rows(mode):
    class Recommender(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = nn.ModuleList(nn.EmbeddingBag(n, 8, mode=mode) for n in (301, 200))
            self.top = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))

        def forward(self, rows, ids, offsets):
            return self.top(torch.cat([self.tables[0](rows), self.tables[1](ids, offsets)], 1))

    inputs = torch.randint(301, (3, 5)), torch.randint(200, (9,)), torch.tensor([0, 4, 4])
    sharded = checked(hp.trace(Recommender(), inputs), {"tp": 2}, tensor="tp")
    assert {str(sharded.params[f"tables.{n}.weight"]) for n in (0, 1)} == {"[tp, _]"}
    assert set(kinds(sharded)) == {"all_reduce"}


@pytest.mark.parametrize("attention", ["ulysses", "ring"])
@pytest.mark.parametrize("kept", [slice(None, -1), slice(3, -2)])
def test_a_loss_that_drops_some_logits_never_moves_them(attention, kept):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(500, 16), nn.Linear(16, 500)

        def forward(self, ids):
            x = self.embed(ids).unflatten(-1, (2, 8)).transpose(1, 2)
            x = F.scaled_dot_product_attention(x, x * 2, x * 3, is_causal=True)
            logits = self.head(x.transpose(1, 2).flatten(2))[:, kept]
            return F.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1)[:, kept].flatten())

    program = hp.trace(Model(), (torch.randint(500, (2, 8)),))
    sharded = checked(program, {"cp": 2}, context="cp", attention=attention)
    assert max(c.bytes for c in sharded.collectives if c.phase == "forward") <= 2 * 8 * 16 * 4


class Sorts(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.dim = dim

    def forward(self, x):
        return x.sort(self.dim).values[:, 1:]


def titles(sharded):
    return [each.title for each in advise(rank_program_of(sharded)) if each.kind == "replicated"]


def test_replicated_weights_are_warned_of_with_the_module_and_the_reason():
    blocked = nn.Sequential(nn.Linear(32, 129), Sorts(1), nn.Linear(128, 32))
    model = nn.Sequential(
        blocked, nn.LayerNorm(32), nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)
    )
    program = hp.trace(model, (torch.randn(4, 32),))
    with pytest.warns(
        ReplicationWarning, match=r"weights stay .* 0\.0: sort in .*0\.1 needs"
    ) as seen:
        plan = hp.preset(program, hp.Mesh(tp=2), tensor="tp")
    assert seen[0].filename == __file__
    # 8,481 of the 12,673 parameters: those before the pair, and the pair's last bias.
    assert titles(hp.infer(program, plan)) == ["67% of the weights stay replicated over tp"]


def test_replicated_activations_are_warned_of_with_the_module_and_the_reason():
    class Pairs(nn.Module):
        def forward(self, x):
            return torch.cov(x.T)

    model = nn.Sequential(nn.Linear(8, 32), Pairs(), nn.Linear(32, 64), nn.ReLU())
    program = hp.trace(model, (torch.randn(8, 8),))
    with pytest.warns(ReplicationWarning, match=r"activations .* dp\. .*gathered in .*1\. .*cov"):
        plan = hp.preset(program, hp.Mesh(dp=2), data="dp")
    assert len(titles(hp.infer(program, plan))) == 1


@pytest.mark.parametrize("family", ["Mamba", "Doge", "Jamba", "Dbrx", "DeepseekV3", "Qwen3Next"])
def test_sequence_parallelism_sends_no_more_than_the_all_reduces_did(family):
    model, inputs = tiny_causal_lm(f"{family}ForCausalLM")
    program = hp.trace(model, (), inputs)
    plain = hp.infer(program, hp.preset(program, hp.Mesh(tp=2), tensor="tp"))
    sharded = checked(program, {"tp": 2}, tensor="tp", sequence=True)
    ours, theirs = (
        sum(c.bytes for c in each.collectives if c.phase == "forward") for each in (sharded, plain)
    )
    assert ours <= theirs  # Korthikanti et al. 2022, section 4.2.2.
    assert "all_to_all" not in kinds(sharded)


@pytest.mark.filterwarnings("ignore::hp_explore.errors.ReplicationWarning")
def test_a_ring_leaves_the_rows_of_experts_unpinned():
    model, inputs = tiny_causal_lm("ZayaForCausalLM")
    program = hp.trace(model, (), inputs | {"input_ids": torch.randint(3, 99, (4, 8))})
    checked(program, {"cp": 2, "tp": 2}, context="cp", attention="ring", tensor="tp", sequence=True)
