"""A `local` run beside a plain loop over the same shards: GPT-2's MLP on dp=2, tp=4."""

import torch
import torch.nn.functional as F
from measure import Row, best_of, in_turns, show
from torch import nn

import hp_explore as hp

TOKENS, WIDTH, DP, TP = 1024, 768, 2, 4
GOAL = 1.3


def shard(model: nn.Sequential, x: torch.Tensor) -> list[list[list[torch.Tensor]]]:
    up, _, down = model
    weights = list(
        zip(up.weight.chunk(TP), up.bias.chunk(TP), down.weight.chunk(TP, 1), strict=True)
    )
    weights = [[part.detach().clone() for part in parts] for parts in weights]
    return [[[rows, *parts] for parts in weights] for rows in x.detach().chunk(DP)]


def loop(shards: list[list[list[torch.Tensor]]], bias: torch.Tensor) -> list[torch.Tensor]:
    return [
        sum(F.linear(F.gelu(F.linear(x, up, up_bias)), down) for x, up, up_bias, down in group)
        + bias
        for group in shards
    ]


def loop_and_check(model: nn.Sequential, x: torch.Tensor, backward: bool) -> None:
    """What a run does, by hand: shard, loop, and compare with the unsharded call."""
    shards, parameters = shard(model, x), list(model.parameters())
    weights = [part.requires_grad_(backward) for _, *parts in shards[0] for part in parts]
    with torch.set_grad_enabled(backward):
        got, want = torch.cat(loop(shards, model[2].bias)), model(x)
    pairs = [(got, want)]
    if backward:
        seed = torch.randn_like(want)
        *ours, bias = torch.autograd.grad(got, [*weights, model[2].bias], seed)
        joined = [torch.cat(ours[index::3], dim) for index, dim in enumerate((0, 0, 1))]
        pairs += zip([*joined, bias], torch.autograd.grad(want, parameters, seed), strict=True)
    assert all(torch.allclose(one, other, atol=1e-3) for one, other in pairs)


def rows() -> list[Row]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
    x = torch.randn(TOKENS, WIDTH)
    params = {"0.weight": "[tp, _]", "0.bias": "[tp]", "2.weight": "[_, tp]"}
    plan = hp.Plan(hp.Mesh(dp=DP, tp=TP), ["[dp, _]"], ["[dp, _]"], params)
    sharded = hp.infer(hp.trace(model, (x,)), plan)
    assert sharded.run(backward=True, device="cpu").ok
    shards, bias = shard(model, x), model[2].bias.detach()
    rounds = [
        (sharded.run(device="cpu").seconds, best_of(lambda: loop(shards, bias), 1))
        for _ in range(5)
    ]
    ours, peer = map(min, zip(*rounds, strict=True))
    beside = "a plain loop over the same shards"
    found = [Row("A `local` run, the ranks' pass alone", beside, ours, peer, GOAL)]
    for backward, what in ((False, "with its comparison"), (True, "with backward too")):
        ours, peer = in_turns(
            lambda backward=backward: sharded.run(backward=backward, device="cpu"),
            lambda backward=backward: loop_and_check(model, x, backward),
        )
        found.append(
            Row(f"A whole `local` run, {what}", "that loop and `allclose`", ours, peer, GOAL)
        )
    return found


if __name__ == "__main__":
    show(rows())
