"""Every rule against PyTorch's own samples (OpInfo), in every spelling, gradients included.

The tests run a seeded slice. For more: `python -m tests.support.audit --samples 20 --seed 1`.
"""

import argparse
import collections
import functools
import itertools
import random
import sys
import warnings
from typing import Any, NamedTuple

import torch

import hp_explore as hp
from hp_explore.graph import op_name
from hp_explore.graph.torch_private import DispatchMode, tree_leaves, tree_map_only
from hp_explore.rules.registry import built_in, built_in_rule
from tests.support.trials import faults_of

DTYPES = (torch.float64, torch.int64, torch.bool, torch.complex128)
# Uninitialised memory and raw storage have no value that shards could match.
UNSTABLE = ("empty", "as_strided", "resize", "jiterator")


class Case(NamedTuple):
    fn: Any
    args: tuple
    kwargs: dict
    spelling: str


class Report(NamedTuple):
    faults: list
    split: collections.Counter  # Operator -> runs in which its own rule divided the work.
    differentiated: collections.Counter  # The same, of the runs that compared gradients.


@functools.cache
def op_infos():
    from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if not any(word in info.name for word in UNSTABLE)]


def audit(infos, *, seed=0, samples=1, spellings=1, dtypes=DTYPES):
    """`samples` calls of each operator, each in its plain and in `spellings` other forms."""
    report = Report([], collections.Counter(), collections.Counter())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for info in infos:
            rng = random.Random(f"{seed} {info.full_name}")
            torch.default_generator.manual_seed(rng.getrandbits(32))
            for case in _cases(info, rng, samples, spellings, dtypes):
                found = audit_case(case, rng, report)
                report.faults.extend(f"{info.full_name} ({case.spelling}) {f}" for f in found)
    return report


def audit_case(case, rng, report):
    try:
        program = hp.trace(case.fn, case.args, case.kwargs)
    except hp.TraceError:
        return []
    for call in program.calls:
        built_in_rule(call.op)  # Inference would hide an exception, and gather.
    return faults_of(program, _has_gradients(case), rng, report)


def _cases(info, rng, samples, spellings, dtypes):
    supported = [dtype for dtype in dtypes if dtype in info.supported_dtypes("cpu")]
    if not supported:
        return
    first, *others = supported
    # Gradients stop maxima and products from staying pending, so try with and without.
    kinds = [(first, first.is_floating_point and info.supports_autograd)]
    kinds += [(rng.choice(others or [first]) if rng.random() < 0.5 else first, False)]
    for dtype, gradients in kinds:
        found = itertools.islice(info.sample_inputs_func(info, "cpu", dtype, gradients), 80)
        plain = [Case(_unwrapped(info), (s.input, *s.args), s.kwargs, "function") for s in found]
        rng.shuffle(plain)
        for case in itertools.islice(filter(_is_usable, plain), samples):
            yield case
            others = list(_spellings(info, case)) if spellings else []
            yield from filter(_is_usable, rng.sample(others, min(spellings, len(others))))


def _unwrapped(info):
    """OpInfo reseeds around random operators, which would give every shard the same stream."""
    if "wrapper_set_seed" not in getattr(getattr(info.op, "__code__", None), "co_names", ()):
        return info.op
    return functools.reduce(
        lambda owner, name: getattr(owner, name, None), info.name.split("."), torch
    )


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _call(case):
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (case.args, case.kwargs))
    return case.fn(*args, **kwargs)


def _is_usable(case):
    """Whether it is dense, has something to split, and torch accepts it."""
    given = _tensors((case.args, case.kwargs))
    if not any(t.numel() > 1 for t in given) or any(t.layout != torch.strided for t in given):
        return False
    try:
        return all(t.layout == torch.strided for t in _tensors(_call(case)))
    except Exception:
        return False


def _has_gradients(case):
    """Whether torch can differentiate it, with weights that respect no symmetry of the result."""
    leaves = [t for t in _tensors((case.args, case.kwargs)) if t.requires_grad]
    results = [t for t in _tensors(_call(case)) if t.requires_grad]
    try:
        torch.autograd.grad(
            results, leaves, [torch.randn_like(t) for t in results], allow_unused=True
        )
    except (RuntimeError, ValueError):
        return False
    return True


def _spellings(info, case):
    first = case.args[0]
    if isinstance(first, torch.Tensor):
        for spelling, fn in [("method", info.method_variant), ("operator", info.operator_variant)]:
            if fn is not None and case.fn is info.op:
                yield case._replace(fn=fn, spelling=spelling)
        if info.inplace_variant is not None and case.fn is info.op:
            yield case._replace(fn=_on_a_copy(info.inplace_variant), spelling="in place")
    if info.supports_out and not any(t.requires_grad for t in _tensors((case.args, case.kwargs))):
        out = tree_map_only(torch.Tensor, torch.zeros_like, _call(case))
        out = tuple(out) if isinstance(out, tuple) else out
        yield case._replace(kwargs={**case.kwargs, "out": out}, spelling="out=")
    args, kwargs = tree_map_only(torch.Tensor, lambda t: t.detach().clone(), case[1:3])
    with _Kernels() as seen:
        case.fn(*args, **kwargs)
    yield from seen.cases.values()


def _on_a_copy(in_place):
    def written(tensor, *args, **kwargs):
        return in_place(tensor.clone(), *args, **kwargs)

    return written


class _Kernels(DispatchMode):
    """The first call of each aten operator that has a rule, as a case of its own."""

    def __init__(self):
        super().__init__()
        self.cases = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = op_name(func), kwargs or {}
        if name in built_in() and not any(word in name for word in UNSTABLE):
            copies = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
            if all(t.isfinite().all() for t in _tensors(copies)):  # Not fresh, unset memory.
                self.cases.setdefault(func, Case(func, *copies, str(func)))
        return func(*args, **kwargs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--spellings", type=int, default=2)
    parser.add_argument("--only", default="", help="operators whose name contains one of these")
    options = vars(parser.parse_args())
    words = options.pop("only").split(",")
    runs = faults = 0
    for info in op_infos():
        if any(word in info.full_name for word in words):
            report = audit([info], **options)
            runs, faults = runs + report.split.total(), faults + len(report.faults)
            for fault in report.faults[:2]:
                print(fault, flush=True)
    print(f"{runs:,} calls divided by their rule, {faults} faults")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
