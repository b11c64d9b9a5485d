"""Presets on mixtures of experts, however they are written."""

import pytest
import torch
import transformers

import hp_explore as hp
from hp_explore.errors import PlanError, TraceError
from hp_explore.graph.replay import interpret
from tests.support.mixtures import COUNTS, WIDTH, Loop, Mixture, Sorted, Stacked
from tests.support.models import tiny_program

HIDDEN_BYTES = 4 * 8 * WIDTH * 4


def traced(kind, *args):
    torch.manual_seed(0)
    return hp.trace(kind(*args), (torch.randn(4, 8, WIDTH, requires_grad=True),))


def checked(program, mesh, **roles):
    sharded = hp.infer(program, hp.preset(program, hp.Mesh(**mesh), **roles))
    run = sharded.run(backward=True)
    assert run.ok, run
    return sharded


def sent(sharded, phase="forward"):
    return [(c.kind, c.bytes) for c in sharded.collectives if c.phase == phase]


@pytest.mark.parametrize("form", COUNTS)
def test_tokens_go_to_their_experts_however_they_are_counted(form):
    sharded = checked(traced(Sorted, form), {"ep": 2}, expert="ep")
    assert str(sharded.params["expert_in"]) == "[ep, _, _]"
    assert [kind for kind, size in sent(sharded) if size > 200] == ["all_to_all"] * 2


def test_a_balance_term_gets_the_counts_of_all_ranks():
    sharded = checked(traced(Sorted, "bincount", True), {"dp": 2}, data="dp")
    assert max(size for _, size in sent(sharded)) < 100


# In the first, every expert multiplies every token.
@pytest.mark.parametrize(("form", "dispatch"), [("bmm", "all_gather"), ("einsum", "all_to_all")])
def test_stacked_experts_are_sharded_and_their_rows_travel(form, dispatch):
    sharded = checked(traced(Stacked, form), {"ep": 2, "tp": 2}, expert="ep", tensor="tp")
    assert str(sharded.params["expert_in"]) == "[ep, _, tp]"
    assert str(sharded.params["expert_out"]) == "[ep, tp, _]"
    assert [kind for kind, _ in sent(sharded)] == [dispatch, "all_to_all", "all_reduce"]


@pytest.mark.parametrize("form", ["where", "one_hot", "mask", "hit", "counts", "unique", "pairs"])
def test_a_loop_over_experts_reduces_once_and_gathers_no_tokens(form):
    sharded = checked(traced(Loop, form), {"dp": 2, "tp": 2}, data="dp", tensor="tp")
    assert str(sharded.params["experts.3.2.weight"]) == "[_, tp]"
    assert sent(sharded) == [("all_reduce", HIDDEN_BYTES // 2)]


@pytest.mark.parametrize("form", ["where", "one_hot", "mask", "counts"])
@pytest.mark.parametrize("tokens", ["cp", "zigzag(cp)"])
def test_a_loop_takes_tokens_in_blocks_that_an_experts_mean_load_does_not_divide(form, tokens):
    program = hp.trace(Loop(form), (torch.randn(3, 4, WIDTH, requires_grad=True),))
    sharded = hp.infer(program, hp.Plan(hp.Mesh(cp=2), [f"[_, {tokens}, _]"]))
    assert sharded.run(backward=True).ok


def test_rows_that_are_split_by_their_counts_are_reduced_once():
    sharded = checked(traced(Loop, "split"), {"tp": 2}, tensor="tp")
    assert str(sharded.params["experts.3.2.weight"]) == "[_, tp]"
    assert sent(sharded) == [("all_reduce", HIDDEN_BYTES)]


@pytest.mark.parametrize("form", ["hit", "counts", "unique", "split"])
def test_one_trace_holds_when_experts_get_no_rows(form):
    program = traced(Loop, form)
    model, (value,) = program.root.callee, program.inputs.values()
    x = torch.randn(WIDTH).expand(4, 8, WIDTH).contiguous()  # All tokens choose the same two.
    torch.testing.assert_close(interpret(program, {value: x})[program.outputs["0"]], model(x))


@pytest.mark.parametrize(
    "share",
    [
        lambda hit, picks, number: 1 / len(hit),
        lambda hit, picks, number: hit.tolist().index(number),
        lambda hit, picks, number: bool((picks == (number + 1) % 4).any()),
    ],
)
def test_a_loop_that_uses_which_experts_have_rows_is_refused(share):
    class Uses(Mixture):
        def mix(self, tokens, shares, picks):
            for number in (hit := picks.unique()).tolist():
                rows, _ = torch.where(picks == number)
                tokens = tokens.index_add(0, rows, tokens[rows] * share(hit, picks, number))
            return tokens

    with pytest.raises(TraceError, match="does something else"):
        traced(Uses, "")


def test_skipping_an_expert_for_its_first_choices_alone_is_refused():
    class Skips(Mixture):
        def mix(self, tokens, shares, picks):
            for number in picks[:, 0].unique().tolist():
                rows, _ = torch.where(picks == number)
                tokens = tokens.index_add(0, rows, tokens[rows])
            return tokens

    with pytest.raises(TraceError, match="does something else"):
        traced(Skips, "")


def test_weights_that_each_token_picks_are_sharded_by_features():
    class Picks(Stacked):
        def mix(self, tokens, shares, picks):
            rows = torch.einsum("td,tkdh->tkh", tokens, self.expert_in[picks]).relu()
            rows = torch.einsum("tkh,tkhd->tkd", rows, self.expert_out[picks])
            return (rows * shares[..., None]).sum(1)

    sharded = checked(traced(Picks, ""), {"tp": 2}, tensor="tp")
    assert str(sharded.params["expert_out"]) == "[_, tp, _]"
    assert sent(sharded) == [("all_reduce", HIDDEN_BYTES)]


def test_separate_modules_cannot_be_dealt_out():
    with pytest.raises(PlanError, match="separate modules, can be sharded by tensor="):
        hp.preset(traced(Loop, "where"), hp.Mesh(ep=2), expert="ep")


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda out, x: out + len(x), "Python may ask only whether there are any"),
        (lambda out, x: out / x.shape[0], "Python may ask only|unsupported operand"),
        (lambda out, x: out * (x.shape[0] > 3), "Python may ask only"),
        (lambda out, x: out + 1 if x.numel() == 0 else out, "does something else"),
        (lambda out, x: out + (x @ x.T).sum(), "any number of rows"),
        (lambda out, x: x, "shape .*is invalid|any number of rows"),
    ],
)
def test_code_that_depends_on_an_experts_load_is_refused(use, message):
    class Reads(Mixture):
        def mix(self, tokens, shares, picks):
            return use(tokens, tokens[torch.where(picks == 0)[0]])

    with pytest.raises(TraceError, match=message):
        traced(Reads, "")


def test_experts_and_context_share_an_axis():
    program = hp.trace(tiny_program("mixtral").root.callee, batch=2, tokens=8)
    sharded = checked(program, {"ep": 2}, expert="ep", context="ep", attention="ring")
    assert str(sharded.params["model.layers.0.mlp.experts.down_proj"]) == "[ep, _, _]"


def deepseek():
    return transformers.DeepseekV3Config(
        num_hidden_layers=1,
        first_k_dense_replace=0,
        dtype="bfloat16",
        architectures=["DeepseekV3ForCausalLM"],
    )


@pytest.mark.parametrize("sequence", [False, True])
def test_tensor_parallel_experts_reduce_once_after_the_weighted_sum(sequence):
    program = hp.trace(config := deepseek(), batch=2, tokens=16)
    sharded = hp.infer(program, hp.preset(program, hp.Mesh(tp=2), tensor="tp", sequence=sequence))
    in_mlp = [c.bytes for c in sharded.collectives if c.phase == "forward" and ".mlp" in c.module]
    hidden = 2 * 16 * config.hidden_size * 2
    assert in_mlp == ([hidden // 2] * 2 if sequence else [hidden])


def test_terms_that_were_made_in_float32_are_added_before_they_are_rounded():
    program = hp.trace(
        lambda x, w: (x @ w).bfloat16().relu(), (torch.randn(4, 8), torch.randn(8, 4))
    )
    sharded = hp.infer(program, hp.Plan(hp.Mesh(tp=2), inputs=["[_, tp]", "[tp, _]"]))
    assert sent(sharded) == [("reduce_scatter", 4 * 4 * 4 // 2)]  # Half of them, in float32.


def test_a_loop_over_chunks_is_traced_in_as_many_calls_at_any_size():
    def chunked(x):
        return torch.cat([piece.tanh() * 2 for piece in x.split(4)])

    calls = []
    program = hp.trace(chunked, (torch.empty(1 << 20, 8, device="meta"),), progress=calls.append)
    assert [call.op.name for call in program.calls if call.op.name != "split"] == ["tanh", "mul"]
    assert max(calls, default=0) < 100


@pytest.mark.parametrize(
    "chunked",
    [
        lambda x: torch.cat(pieces := [piece * 2 for piece in x.split(2)]) / len(pieces),
        lambda x: torch.cat([piece.softmax(0) for piece in x.split(2)]),
        lambda x: torch.cat([piece * n for n, piece in enumerate(x.split(2))]),
        lambda x: torch.cat([piece.view(2, 3) for piece in x.split(2)]),
    ],
)
def test_chunks_that_matter_are_all_traced(chunked):
    program = hp.trace(chunked, (torch.randn(80, 3),))
    assert hp.infer(program, hp.Plan(hp.Mesh(dp=2))).run().ok


@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize("family", ["GptOssConfig", "MixtralConfig", "DeepseekV3Config"])
def test_after_experts_on_the_tensor_axis_no_weight_is_gathered(family, sequence):
    """At a real size, where a gather of weights sends less than one of tokens."""
    config = getattr(transformers, family)(num_hidden_layers=2, first_k_dense_replace=0)
    program = hp.trace(config, batch=64, tokens=4096)
    plan = hp.preset(program, hp.Mesh(tp=8), tensor="tp", expert="tp", sequence=sequence)
    assert not [
        x
        for x in hp.infer(program, plan).collectives
        if x.phase == "forward" and ".weight" in x.why
    ]


@pytest.mark.parametrize("attention", ["ulysses", "all_gather"])
def test_experts_on_the_tensor_axis_beside_context_parallelism(attention):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "vocab_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_local_experts": 4}
    config = transformers.GptOssConfig(num_hidden_layers=2, **sizes, **heads)
    roles = {"context": "cp", "tensor": "tp", "expert": "tp", "attention": attention}
    sharded = checked(
        hp.trace(config, batch=2, tokens=8), {"cp": 2, "tp": 2}, sequence=True, **roles
    )
    first, second = (
        [each.kind for each in sharded.collectives if f"{n}.self_attn" in each.module] for n in "01"
    )
    assert first == second
