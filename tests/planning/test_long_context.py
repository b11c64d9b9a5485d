"""Ring attention and all-gathered keys, beside unsharded torch and the papers' own counts."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hp_explore as hp
from hp_explore.errors import LayoutError, PlanError
from hp_explore.views.player.from_collective import collective_player
from tests.support.models import llama3_program, tiny
from tests.support.shards import seen_and_listed

RING = {"scaled_dot_product_attention": "ring"}


def forward_kinds(sharded, part=""):
    return [c.kind for c in sharded.collectives if c.phase == "forward" and part in c.module]


def llama(tokens=16, padded=False):
    model, _ = tiny("llama")
    ids = torch.randint(3, 60, (4, tokens), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids, "labels": ids.clone(), "use_cache": False}
    if padded:
        inputs["attention_mask"] = (torch.arange(tokens) < torch.tensor([[5], [tokens]] * 2)).long()
    return hp.trace(model, (), inputs)


def test_a_zigzag_pairs_the_first_piece_with_the_last():
    layout = hp.Mesh(cp=4).layout("[2*zigzag(cp)]")
    assert str(layout) == "[2*zigzag(cp)]"
    held = [list(layout.indices((16,), rank)[0]) for rank in range(4)]
    assert held == [[0, 7, 8, 15], [1, 6, 9, 14], [2, 5, 10, 13], [3, 4, 11, 12]]
    with pytest.raises(LayoutError, match="16 pieces, and a zigzag needs equal ones"):
        layout.check((20,))


@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.chunk(2, 0)[1],
        lambda x: x.flatten(),
        lambda x: x.T.flatten(),
        lambda x: x.view(2, 4, 4),
        lambda x: torch.cat([x, x[:4]]),
        lambda x: x.repeat(2, 1),
        lambda x: x[:-1],
        lambda x: x.tril(),
    ],
)
def test_a_zigzag_is_not_taken_for_two_plain_blocks(move):
    program = hp.trace(move, (torch.randn(8, 4, requires_grad=True),))
    plan = hp.Plan(hp.Mesh(cp=2, tp=2), inputs=["[zigzag(cp), tp]"])
    assert hp.infer(program, plan).run(backward=True).ok


def masks():
    allowed = torch.rand(2, 1, 12, 12, generator=torch.Generator().manual_seed(0)) > 0.5
    allowed[0, :, 3] = False  # A query that sees nothing.
    lowest = torch.zeros(2, 1, 12, 12).masked_fill(~allowed, torch.finfo(torch.float32).min)
    return {
        "none": None,
        "bool": allowed,
        "keys": allowed[:, :, :1],
        "lowest": lowest,
        "learned": torch.randn(4, 12, 12, requires_grad=True),
    }


@pytest.mark.parametrize("split", ["cp", "zigzag(cp)"])
@pytest.mark.parametrize(
    ("mask", "causal", "value_size"),
    [*((name, False, 8) for name in masks()), ("none", True, 8), ("none", True, 6)],
)
def test_ring_attention_equals_attention(split, mask, causal, value_size):
    def attend(q, k, v, mask):
        # torch's fused backward loses the softmax of a row that is all the lowest number.
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return F.scaled_dot_product_attention(
                q, k, v, mask, is_causal=causal, scale=0.3, enable_gqa=True
            )

    shapes = [(2, 4, 12, 8), (2, 2, 12, 8), (2, 2, 12, value_size)]
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    pins = dict.fromkeys("qkv", f"[_, _, {split}, _]")
    program = hp.trace(attend, (*tensors, masks()[mask]))
    sharded = hp.infer(program, hp.Plan(hp.Mesh(cp=3), inputs=pins, implementations=RING))
    assert forward_kinds(sharded) == ["permute"] * 2
    run = sharded.run(backward=True)
    assert run.ok, run
    seen, listed = seen_and_listed(sharded, run)
    assert seen == listed


@pytest.mark.parametrize("attention", ["ring", "all_gather"])
@pytest.mark.parametrize("padded", [False, True])
def test_heads_need_not_divide_and_tensor_parallelism_combines(attention, padded):
    program, mesh = llama(12, padded), hp.Mesh(cp=3, tp=2)
    plan = hp.preset(program, mesh, context="cp", attention=attention, tensor="tp", sequence=True)
    sharded = hp.infer(program, plan)
    assert str(sharded.inputs[0]) == "[_, zigzag(cp)]"
    over_cp = [c for c in sharded.collectives if c.axes == ("cp",) and "layers.0" in c.module]
    kinds = [c.kind for c in over_cp if c.phase == "forward"]
    assert kinds == ["permute" if attention == "ring" else "all_gather"] * 2
    assert sharded.run(backward=True).ok


def test_llama_3_70b_at_128k_tokens_hides_its_ring_behind_attention():
    tokens, mesh = 131072, hp.Mesh(cp=16, tp=8)
    program = llama3_program("70b", layers=2, batch=1, tokens=tokens)
    roles = {"tensor": "tp", "sequence": True, "context": "cp"}
    with pytest.raises(LayoutError, match="attention='ring'"):
        hp.preset(program, mesh, **roles)
    plan = hp.preset(program, mesh, **roles, attention="ring")
    sharded = hp.infer(program, plan)
    ring = [c for c in sharded.collectives if c.kind == "permute" and c.phase == "forward"]
    # Liu et al.: a hop carries one block of keys and values, here of one KV head, in bfloat16.
    assert [c.bytes for c in ring] == [2 * tokens // 16 * 128 * 2] * (2 * 15)
    assert "passes it to the next" in collective_player(ring[0], mesh)
    on_wire = sum(c.bytes for c in sharded.collectives if c.kind == "permute")
    cost = sharded.cost("h100")
    assert math.isclose(sum(s.bytes for s in cost.sent if s.collective.kind == "permute"), on_wire)


def test_a_zigzag_halves_the_busiest_ranks_causal_work():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    q = torch.empty(1, 32, 131072, 128, dtype=torch.bfloat16, device="meta", requires_grad=True)
    program, mesh = hp.trace(attend, (q, q.clone(), q.clone())), hp.Mesh(cp=8)

    def cost(split):
        plan = hp.Plan(mesh, inputs=[f"[_, _, {split}, _]"] * 3, implementations=RING)
        return hp.infer(program, plan).cost("h100")

    balanced, plain = cost("zigzag(cp)"), cost("cp")
    # The last rank computes 7.5 blocks where each has 4; kernels' fixed costs come on top of both.
    assert 1.5 < plain.compute / balanced.compute <= 7.5 / 4
    assert 1 <= balanced.compute / (cost("_").compute / 8) < 1.2
    assert balanced.communication < sum(each.seconds for each in balanced.sent) / 2


def test_what_a_ring_cannot_do_is_refused_with_the_way_out():
    program, mesh = llama(), hp.Mesh(cp=2)
    with pytest.raises(PlanError, match="Did you mean 'ring'"):
        hp.preset(program, mesh, context="cp", attention="rings")
    with pytest.raises(PlanError, match="give context= too"):
        hp.preset(program, mesh, data="cp", attention="ring")
    with pytest.raises(PlanError, match=r"no implementation 'tree'.*it has ring"):
        hp.infer(program, hp.Plan(mesh, implementations={"scaled_dot_product_attention": "tree"}))
    with pytest.raises(LayoutError, match="pad it to 8 tokens"):
        hp.preset(llama(6), mesh, context="cp", attention="ring")
    model, inputs = tiny("llama", attention_dropout=0.1)
    ids = {"input_ids": torch.randint(60, (2, 8))}
    dropping = hp.trace(model.train(), (), inputs | ids)
    with pytest.raises(PlanError, match=r"without dropout.*attention='all_gather'"):
        hp.preset(dropping, mesh, context="cp", attention="ring")
    plan = hp.preset(dropping, mesh, context="cp", attention="all_gather")
    assert hp.infer(dropping, plan).run(backward=True).ok


def test_a_ring_is_saved_with_its_plan(tmp_path):
    plan = hp.preset(llama(), hp.Mesh(cp=2), context="cp", attention="ring")
    plan.save(tmp_path / "plan.yaml")
    assert hp.Plan.load(tmp_path / "plan.yaml") == plan and plan.implementations == RING


def test_a_padding_mask_is_split_with_its_batch():
    program = llama(padded=True)
    sharded = hp.infer(program, hp.preset(program, hp.Mesh(dp=2), data="dp"))
    assert set(map(str, sharded.inputs)) == {"[dp, _]"}
    assert set(forward_kinds(sharded)) == {"all_reduce"}
    assert sharded.run(backward=True).ok
