"""The kinds of statement in a random program. Each takes the writer and a tensor's name.

A kind may propose what torch rejects: the writer tries every statement before it keeps it.
"""

import math

KINDS = {}


def kind(weight):
    def add(function):
        KINDS[function] = weight
        return function

    return add


@kind(6)
def unary(w, x):
    return w.choice(
        f"torch.tanh({x})",
        f"F.gelu({x})",
        f"F.relu({x})",
        f"{x}.sin()",
        f"{x}.sigmoid()",
        f"-{x}",
        f"{x} * 0.5",
        f"{x} / 3",
        f"{x} + 1.5",
        f"2 - {x}",
        f"{x}.clone()",
        f"{x}.contiguous()",
        f"{x}.clamp(-0.7, 0.9)",
        f"{x}.square()",
        f"{x}.detach()",
        f"{x}.double().to(DTYPE)",
        f"({x} > 0.123).to(DTYPE)",
        f"Clipped.apply({x})",
    )


@kind(10)
def binary(w, x):
    y = w.broadcastable(x)
    return w.choice(
        f"{x} + {y}",
        f"{x} + {y}",
        f"{y} - {x}",
        f"{x} * {y}",
        f"{x} * {y}",
        f"{x} / ({y}.square() + 1)",
        f"torch.add({x}, {y}, alpha=2)",
        f"torch.addcmul({x}, {y}, {w.broadcastable(x)})",
        f"torch.where({w.broadcastable(x)} > 0.123, {x}, {y})",
        f"{x}.masked_fill({y} > 0.321, {w.choice(0, -1.5)})",
    )


@kind(10)
def product(w, x):
    *_, inner = w.shape(x)
    outer = w.size()
    match w.rng.randrange(6):
        case 0:
            return f"{x} @ {w.tensor((inner, outer))}"
        case 1:
            return f"F.linear({x}, {w.tensor((outer, inner))})"
        case 2:
            return f"F.linear({x}, {w.tensor((outer, inner))}, {w.tensor((outer,))})"
        case 3:
            return f"{x} @ {w.tensor(w.shape(x))}.mT / {inner}"
        case 4:
            return f"torch.einsum('...k,jk->j...', {x}, {w.tensor((outer, inner))})"
    return f"{w.attribute(f'nn.Linear({inner}, {outer}, dtype=DTYPE)')}({x})"


@kind(6)
def reduction(w, x):
    name = w.choice("sum", "sum", "sum", "mean", "mean", "amax", "amin", "logsumexp", "norm", "var")
    if name in ("sum", "mean") and w.rng.random() < 0.2:
        return f"{x}.{name}()"
    correction = ", correction=0" * (name == "var")
    return f"{x}.{name}(dim={w.dim(x)}, keepdim={w.choice(True, False)}{correction})"


@kind(9)
def view(w, x):
    shape, dim = w.shape(x), w.dim(x)
    size = shape[dim]
    start = w.rng.randrange(size)
    factor = w.choice(*(n for n in range(1, size + 1) if size % n == 0))
    before = ":, " * (dim % len(shape))
    return w.choice(
        f"{x}.transpose({dim}, {w.dim(x)})",
        f"{x}.permute({w.rng.sample(range(len(shape)), len(shape))})",
        f"{x}.flatten({dim % len(shape)})",
        f"{x}.flatten(0, 1)",
        f"{x}.unflatten({dim}, ({factor}, -1))",
        f"{x}.reshape({factor}, -1)",
        f"{x}.view(-1, {factor})",
        f"{x}.unsqueeze({dim})",
        f"{x}.expand({w.size()}, {', '.join(map(str, shape))})",
        f"{x}[{before}{start}]",
        f"{x}[{before}{start}:]",
        f"{x}[{before}::2]",
        f"{x}.narrow({dim}, 0, {start + 1})",
        f"{x}.diagonal()",
    )


@kind(3)
def pieces(w, x):
    dim = w.dim(x)
    size, first, second = w.shape(x)[dim], w.fresh(), w.fresh()
    cut = w.rng.randint(1, max(size - 1, 1))
    call = w.choice(f"chunk(2, {dim})", f"split([{cut}, {size - cut}], {dim})") if size > 1 else ""
    return [f"{first}, {second} = {x}.{call}"]


@kind(4)
def rearrangement(w, x):
    dim, y = w.dim(x), w.tensor(w.shape(x))
    return w.choice(
        f"torch.cat([{x}, {y}], {dim})",
        f"torch.cat([{x}, {y}, {x}], {dim})",
        f"torch.stack([{x}, {y}], {dim})",
        f"{x}.flip({dim})",
        f"{x}.roll(1, {dim})",
        f"{x}.tril()",
        f"F.pad({x}, (1, 2))",
        f"{x}.repeat_interleave(2, {dim})",
        f"{x}.repeat({[w.choice(1, 2) for _ in w.shape(x)]})",
    )


@kind(5)
def along(w, x):
    dim, last = w.dim(x), w.shape(x)[-1:]
    match w.rng.randrange(8):
        case 0:
            return f"F.layer_norm({x}, {last}, {w.tensor(last)}, {w.tensor(last)}, eps=0.1)"
        case 1:
            return f"F.rms_norm({x}, {last}, {w.tensor(last)}, eps=0.1)"
        case 2:
            norm = w.attribute(f"nn.BatchNorm1d({w.shape(x)[1]}, eps=0.1, dtype=DTYPE)")
            return f"{norm}({x})"
    return w.choice(
        f"{x}.softmax({dim})",
        f"{x}.log_softmax({dim})",
        f"{x}.cumsum({dim})",
        f"{x}.sort(dim={dim}, stable=True).values",
        f"{x}.max({dim}).values",
        f"{x}.detach().amax({dim}, keepdim=True)",
        f"{x}.detach().cos().prod({dim})",
        f"{x}.gather({dim}, {x}.argmax({dim}, keepdim=True))",
        f"F.normalize({x}, dim={dim}, eps=0.1)",
        f"sum({x}.unbind({dim})[:3])",
    )


@kind(4)
def lookup(w, x):
    shape, dim = w.shape(x), w.dim(x)
    match w.rng.randrange(6):
        case 0:
            return f"F.embedding({w.indices(shape[0], (w.size(), w.size()))}, {x})"
        case 1:
            return f"{x}.index_select({dim}, {w.indices(shape[dim], (w.size(),))})"
        case 2:
            return f"{x}.gather({dim}, {w.indices(shape[dim], shape)})"
        case 3:
            return f"{x}.scatter_add({dim}, {w.indices(shape[dim], shape)}, {w.tensor(shape)})"
        case 4:
            return f"{x}[{w.indices(shape[0], (w.size(),))}]"
    labels = w.indices(shape[1], (shape[0], *shape[2:]))
    return f"F.cross_entropy({x}, {labels}, reduction={w.choice('mean', 'sum', 'none')!r})"


@kind(2)
def layer(w, x):
    shape = w.shape(x)
    match w.rng.randrange(5):
        case 2:
            return f"F.avg_pool1d({x}, 2)"
        case 3:
            return f"F.group_norm({x}, 2, {w.tensor(shape[1:2])}, eps=0.1)"
        case 0:
            keys, values, causal = w.tensor(shape), w.tensor(shape), w.choice(True, False)
            return f"F.scaled_dot_product_attention({x}, {keys}, {values}, is_causal={causal})"
        case 1:
            return f"F.conv1d({x}, {w.tensor((w.size(), shape[-2], 3))}, padding=1)"
    return f"F.mse_loss({x}, {w.tensor(shape)})"


@kind(3)
def made_from_sizes(w, x):
    shape = w.shape(x)
    counted = f"torch.arange({math.prod(shape)}, dtype=DTYPE).view({shape}).cos()"
    return w.choice(
        f"{x} + torch.arange({shape[-1]})",
        f"{x} * {counted}",
        f"{x} * torch.ones({shape}, dtype=DTYPE).tril()",
        f"torch.full_like({x}, 0.25)",
        f"{x}.new_ones({shape})",
        counted,
    )


@kind(1)
def noise(w, x):
    return w.choice(f"F.dropout({x}, 0.3)", f"{x} + torch.randn_like({x})")


@kind(9)
def write_in_place(w, x):
    """To the tensor or to a copy, and directly or through a chain of views."""
    lines = [f"{x} * 1.25"] if w.rng.random() < 0.7 else []
    x = base = w.add(lines.pop()) if lines else x
    for _ in range(w.choice(0, 1, 1, 2)):
        x = w.add(view(w, x))
    w.prefer(base)
    y = w.broadcastable(x, apart_from=x)
    return [
        w.choice(
            f"{x}.add_({y})",
            f"{x} += {y}",
            f"{x}.mul_({y})",
            f"{x}.copy_({y})",
            f"{x}[...] = {y}",
            f"{x}[0] = 0.5",
            f"{x}.mul_(0.5)",
            f"{x}.zero_()",
            f"{x}.tanh_()",
            f"{x}.masked_fill_({y} > 0.321, 0)",
        )
    ]


@kind(1)
def running_total(w, x):
    total = w.attribute(f"nn.Buffer(torch.ones({w.shape(x)[1:]}, dtype=DTYPE))")
    w.held.append(total)
    return [
        w.choice(
            f"{total}.add_({x}.detach().sum(0))",
            f"{total} = {total} * 0.5 + {x}.detach().mean(0)",
            f"with torch.no_grad(): {total}.copy_({x}[0])",
        )
    ]


@kind(1)
def without_gradients(w, x):
    return [f"with torch.no_grad(): {w.fresh()} = {x} * {w.broadcastable(x)}"]


@kind(2)
def branch(w, x):
    y, outer, last = w.tensor(w.shape(x)), w.broadcastable(x), w.shape(x)[-1]
    bodies = ["a * b", "a + b", "a.sin()", "b * 2", "a.softmax(-1) * b", "a * b.sum()"]
    bodies += [f"a * {outer}", f"b + {outer}"]
    if w.rng.random() < 0.3:
        bodies = [f"{w.attribute(f'nn.Linear({last}, {last}, dtype=DTYPE)')}(a)", w.choice(*bodies)]
    first, second = w.rng.sample(bodies, 2)
    test = f"{w.any()}.sum() > 0.123"
    return f"torch.cond({test}, lambda a, b: {first}, lambda a, b: {second}, ({x}, {y}))"


@kind(1)
def loop(w, x):
    y = w.broadcastable(x)
    body = w.choice(f"a * 0.5 + {y}", f"(a * {y}).tanh()", f"a.softmax(-1) + {y}", "a - a.mean()")
    start = f"(torch.tensor(0), {x})"
    return f"torch.while_loop(lambda i, a: i < 2, lambda i, a: (i + 1, {body}), {start})[1]"


@kind(7)
def submodule(w, x):
    return w.call_module(x)
