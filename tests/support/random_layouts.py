"""Random meshes, and random layouts that use the whole notation."""

import math

from hp_explore import Mesh
from hp_explore.layout import REDUCTIONS
from hp_explore.layout.split import is_even


def random_mesh(rng, most_devices=24):
    while True:
        sizes = [rng.choice([1, 2, 2, 2, 3, 4, 4, 6]) for _ in range(rng.randint(1, 3))]
        if (devices := math.prod(sizes)) <= most_devices:
            ranks = rng.sample(range(2 * devices), devices) if rng.random() < 0.2 else None
            return Mesh(ranks=ranks, **dict(zip("abc", sizes, strict=False)))


def random_layout(rng, mesh, shape, reductions=("sum", "sum", *REDUCTIONS), without=None):
    axes = []
    for name, size in mesh.shape.items():
        if name == without:
            continue
        inner = rng.choice([n for n in range(2, size) if size % n == 0] or [0])
        axes += [f"{name}/{inner}", f"{name}%{inner}"] if inner and rng.random() < 0.4 else [name]
    dims, pending = [[] for _ in shape], []
    for axis in rng.sample(axes, len(axes)):
        if (draw := rng.random()) < 0.6 and dims:
            rng.choice(dims).append(axis)
        elif draw > 0.8 and reductions:
            pending.append(f"{rng.choice(reductions)}({axis})")
    for size, terms in zip(shape, dims, strict=True):
        if terms and size > 1 and rng.random() < 0.25:
            first = rng.randint(1, size - 1)
            equal = rng.choice([n for n in range(2, size + 1) if size % n == 0])
            terms.insert(0, rng.choice([str(equal), f"({first}+{size - first})"]))
    text = "[" + ", ".join("*".join(terms) or "_" for terms in dims) + "] " + " ".join(pending)
    layout = mesh.layout(text)
    for dim, split in enumerate(layout.dims):  # Blocks may also stand between two axes.
        if len(split) > 1 and rng.random() < 0.2:
            terms = [str(term) for term in split]
            inner = mesh.layout([[*terms[:-1], "2", terms[-1]]]).dims[0]
            if is_even(shape[dim], inner):
                layout = layout.with_dim(dim, inner)
    return layout
