"""One mixture of experts, in each of the ways in which people write it."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, EXPERTS, CHOICES = 16, 4, 2


def _by_scatter(ids):
    return ids.new_zeros(EXPERTS).scatter_add_(0, ids, torch.ones_like(ids))


# From the choices as they are made, (tokens, CHOICES), and from the sorted ones.
COUNTS = {
    "histc": lambda picks, _: torch.histc(picks.float(), EXPERTS, 0, EXPERTS),
    "bincount": lambda picks, _: torch.bincount(picks.view(-1), minlength=EXPERTS),
    "sorted bincount": lambda _, keys: keys.bincount(minlength=EXPERTS),
    "scatter_add": lambda picks, _: _by_scatter(picks.flatten()),
    "sorted scatter_add": lambda _, keys: _by_scatter(keys),
    "one_hot": lambda picks, _: F.one_hot(picks, EXPERTS).sum((0, 1)),
    "comparison": lambda picks, _: (picks.view(-1, 1) == torch.arange(EXPERTS)).sum(0),
    "comparison by rows": lambda picks, _: (torch.arange(EXPERTS)[:, None] == picks.view(-1)).sum(
        1
    ),
    "scatter": lambda picks, _: torch.zeros(len(picks), EXPERTS).scatter(1, picks, 1).sum(0),
    "searchsorted": None,
}


class Mixture(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.router = form, nn.Linear(WIDTH, EXPERTS, bias=False)

    def forward(self, x):
        tokens = x.flatten(0, 1)
        shares, picks = self.router(tokens).softmax(-1).topk(CHOICES)
        return x + self.mix(tokens, shares, picks).view_as(x)


class Stacked(Mixture):
    def __init__(self, form):
        super().__init__(form)
        self.expert_in = nn.Parameter(torch.randn(EXPERTS, WIDTH, 2 * WIDTH) / 4)
        self.expert_out = nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH, WIDTH) / 4)

    def mix(self, tokens, shares, picks):
        gates = shares.new_zeros(len(tokens), EXPERTS).scatter(1, picks, shares)
        if self.form == "bmm":
            rows = F.silu(torch.bmm(tokens.expand(EXPERTS, -1, -1), self.expert_in))
            return (torch.bmm(rows, self.expert_out) * gates.T[..., None]).sum(0)
        # GShard: each group of tokens has a slot for each of them in every expert.
        groups, gates = tokens.view(4, -1, WIDTH), gates.view(4, -1, EXPERTS)
        chosen = (gates > 0).long()
        slots = F.one_hot((chosen.cumsum(1) - 1).clamp(min=0), groups.size(1)) * chosen[..., None]
        rows = torch.einsum("gsec,gsm->egcm", slots.float(), groups)
        rows = F.silu(torch.einsum("egcm,emh->egch", rows, self.expert_in))
        rows = torch.einsum("egch,ehm->egcm", rows, self.expert_out)
        return torch.einsum("gsec,egcm->gsm", slots * gates[..., None], rows)


class Sorted(Stacked):
    def __init__(self, form, balanced=False):
        super().__init__(form)
        self.balanced = balanced

    def mix(self, tokens, shares, picks):
        counts = COUNTS[self.form](picks, None) if self.balanced else None
        keys, order = picks.view(-1).sort(stable=True)
        if self.form == "searchsorted":
            ends = torch.searchsorted(keys, torch.arange(EXPERTS), right=True, out_int32=True)
        else:
            counts = counts if self.balanced else COUNTS[self.form](picks, keys)
            ends = counts.cumsum(0, dtype=torch.int32)
        places = (order // CHOICES).reshape(-1, 1).expand(-1, WIDTH)
        rows = F.silu(torch._grouped_mm(tokens.gather(0, places), self.expert_in, offs=ends))
        rows = torch._grouped_mm(rows, self.expert_out, offs=ends) * shares.view(-1)[order, None]
        mixed = torch.zeros_like(tokens).scatter_add(0, places, rows)
        return mixed * counts.float().std() if self.balanced else mixed


def _over_those_hit(experts, tokens, shares, picks, out):
    """As transformers' eager mixtures."""
    mask = F.one_hot(picks, EXPERTS).permute(2, 1, 0)
    for number in torch.greater(mask.sum(dim=(-1, -2)), 0).nonzero():
        slots, rows = torch.where(mask[number].squeeze(0))
        mixed = experts[number](tokens[None, rows].reshape(-1, WIDTH))
        out.index_add_(0, rows, mixed * shares[rows, slots, None])
    return out


def _by_counts(experts, tokens, shares, picks, out):
    """As DeepSeek-V3's reference code."""
    counts = torch.bincount(picks.flatten(), minlength=EXPERTS).tolist()
    for number, expert in enumerate(experts):
        if counts[number] == 0:
            continue
        rows, slots = torch.where(picks == number)
        out[rows] += expert(tokens[rows]) * shares[rows, slots, None]
    return out


def _by_unique(experts, tokens, shares, picks, out):
    for number in (best := picks[:, 0]).unique():
        rows = (best == number).nonzero().squeeze(-1)
        out = out.index_add(0, rows, experts[number](tokens.index_select(0, rows)))
    return out * shares[:, :1]


def _by_pairs(experts, tokens, shares, picks, out):
    pairs, ids = tokens.repeat_interleave(CHOICES, dim=0), picks.view(-1)
    mixed = torch.zeros_like(pairs)
    for number, expert in enumerate(experts):
        mixed[ids == number] = expert(pairs[ids == number])
    return (mixed.view(-1, CHOICES, WIDTH) * shares[..., None]).sum(1)


def _by_split(experts, tokens, shares, picks, out):
    order = picks.flatten().argsort(stable=True)
    counts = torch.bincount(picks.flatten(), minlength=EXPERTS).tolist()
    pieces = zip(experts, tokens[order // CHOICES].split(counts), strict=True)
    rows = torch.cat([expert(piece) for expert, piece in pieces if piece.numel()])
    return out.index_add(0, order // CHOICES, rows * shares.flatten()[order, None])


_WHOLE_LOOPS = {
    "hit": _over_those_hit,
    "counts": _by_counts,
    "unique": _by_unique,
    "pairs": _by_pairs,
    "split": _by_split,
}


class Loop(Mixture):
    def __init__(self, form):
        super().__init__(form)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
            for _ in range(EXPERTS)
        )

    def mix(self, tokens, shares, picks):
        out = torch.zeros_like(tokens)
        if self.form in _WHOLE_LOOPS:
            return _WHOLE_LOOPS[self.form](self.experts, tokens, shares, picks, out)
        for number, expert in enumerate(self.experts):
            if self.form == "where":
                rows, slots = torch.where(picks == number)
                if rows.numel() == 0:
                    continue
                out[rows] += expert(tokens[rows]) * shares[rows, slots, None]
            elif self.form == "one_hot":
                slots, rows = torch.where(F.one_hot(picks, EXPERTS).permute(2, 1, 0)[number])
                mixed = expert(tokens[rows]) * shares[rows, slots, None]
                out.index_add_(0, rows, mixed.to(out.dtype))
            elif (mask := picks[:, 0] == number).any():
                out[mask] = expert(tokens[mask]) * shares[mask, :1]
        return out
