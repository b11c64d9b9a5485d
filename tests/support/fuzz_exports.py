"""Random layers as exported files on gloo, at other sizes and with their attributes changed.

Each call must equal unsharded torch, with its gradients, or raise `ValueError`. The traced call
must not raise. `python -m tests.support.fuzz_exports 0 3000` runs those seeds.
"""

import collections
import copy
import functools
import random
import sys
import warnings

import torch

import hp_explore as hp
from tests.support.exported import Export, close, cut
from tests.support.fuzz import build
from tests.support.gloo import Failure, on_workers
from tests.support.random_layers import ATTRIBUTES, WIDTH, random_layers

MESH = hp.Mesh(a=2, b=2)
_INPUTS = ("[a, _, _]", "[a, _, _]", "[_, a, _]", "[a, b, _]", "[a*b, _, _]", "[_, _, _]")
_MEGATRON = {"*up.weight": "[b, _]", "*up.bias": "[b]", "*down.weight": "[_, b]"}
_SEEDS_AT_ONCE = 100


def random_job(seed):
    """What each rank runs, or the reason why there is nothing to run; and the case as text."""
    rng = random.Random(seed)
    source, layout = random_layers(rng), rng.choice(_INPUTS)
    params = _MEGATRON if rng.random() < 0.5 else {}
    program = hp.trace(*build(source))
    (output,) = program.outputs.values()
    outputs = [layout if output.type.ndim == 3 else f"[{', '.join('_' * output.type.ndim)}]"]
    plan = hp.Plan(MESH, inputs=[layout], outputs=outputs, params=params)
    text = f"{source}\n# {layout} {params}"
    try:
        export = Export(hp.infer(program, plan), other_sizes=True)
    except hp.PlanError:
        return "not exported", text
    sizes = [(4 * rng.choice((1, 2, 3, 5, 10)), 2 * rng.randint(1, 60)) for _ in range(6)]
    changes = [
        (rng.randrange(4), name, rng.choice(ATTRIBUTES[name]))
        for name in rng.choices(list(ATTRIBUTES), k=3)
    ]
    export.model = None  # Workers build it from its source, so that its globals are as in a script.
    return functools.partial(_run, export, source, sizes, changes), text


def _run(export, source, sizes, changes, rank):
    export.model, (traced,) = build(source)
    whole, (_, model) = copy.deepcopy(export.model), export.parallelized()

    def ending(x, must_run=False):
        whole.zero_grad(), model.zero_grad()
        try:
            got = model(cut(x, export.inputs[0], rank))
        except ValueError:
            if must_run:
                raise
            return "refused"
        want = whole(x)
        close(got, cut(want, export.outputs[0], rank), f"the output at {list(x.shape)}")
        got.sin().sum().backward(), want.sin().sum().backward()
        export.check_gradients(rank, model, whole)
        return "right"

    endings = [f"{ending(traced, must_run=True)} at the traced size"]
    for size in sizes:
        endings.append(f"{ending(torch.randn(*size, WIDTH).double())} at another size")
    for index, name, value in changes:
        layers = [each.layers[index % len(whole.layers)] for each in (whole, model)]
        before = getattr(layers[0], name)
        if before != value:
            [setattr(layer, name, value) for layer in layers]
            endings.append(f"{ending(traced)} with another attribute")
            [setattr(layer, name, before) for layer in layers]
    return endings


def endings_of(seeds):
    """How the calls ended, counted; and each failure with its case."""
    made = {seed: random_job(seed) for seed in seeds}
    counts = collections.Counter(job for job, _ in made.values() if isinstance(job, str))
    jobs = {seed: job for seed, (job, _) in made.items() if callable(job)}
    failures = []
    for seed, results in on_workers(MESH.size, jobs).items():
        if failure := next((each for each in results if isinstance(each, Failure)), None):
            failures.append(f"=== seed {seed}\n{made[seed][1]}\n{failure}")
        else:
            counts.update(results[0])
    return counts, failures


def main(first, last):
    warnings.simplefilter("ignore")
    seeds, total = range(int(first), int(last)), collections.Counter(WRONG=0)
    for start in range(0, len(seeds), _SEEDS_AT_ONCE):
        counts, failures = endings_of(part := seeds[start : start + _SEEDS_AT_ONCE])
        total.update(counts, WRONG=len(failures))
        print(*failures, f"Up to seed {part[-1]}: {dict(total)}", sep="\n", flush=True)
    return bool(total["WRONG"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
