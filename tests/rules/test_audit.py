"""Every rule against unsharded torch, and proof that this would notice a wrong one."""

import collections
import dataclasses
import random

import pytest
import torch

import hp_explore as hp
from hp_explore.graph.torch_private import tree_map_only
from hp_explore.rules import kernels, rule_for
from hp_explore.rules.examples import example_of, operators
from hp_explore.rules.families import elementwise, products
from hp_explore.rules.registry import FAMILY_TITLES, set_rule
from tests.support.audit import Case, Report, audit, audit_case, op_infos

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SLICES = 4


@pytest.mark.parametrize("part", range(SLICES))
def test_pytorchs_own_samples_are_right_under_the_rules(part):
    report = audit(op_infos()[part::SLICES])
    assert report.faults == []
    assert sum(count > 0 for count in report.differentiated.values()) > 80


def differentiable(example):
    """In float64, with a gradient for as many leading tensors as torch allows one."""
    fn, args, kwargs = example
    for most in (None, 1, 0):
        places = iter(range(100))

        def prepared(tensor, most=most, places=places):
            if not (tensor.is_floating_point() or tensor.is_complex()):
                return tensor
            wide = torch.promote_types(tensor.dtype, torch.float64)
            needs_float32 = "grouped_mm" in fn.__name__
            tensor = tensor.clone() if needs_float32 else tensor.to(wide, copy=True)
            return tensor.requires_grad_(most is None or next(places) < most)

        case = Case(fn, *tree_map_only(torch.Tensor, prepared, (args, kwargs)), "example")
        try:
            return case, hp.trace(*case[:3])
        except hp.TraceError:
            continue
    raise AssertionError(f"torch rejects the example of {fn}")


@pytest.mark.parametrize("family", FAMILY_TITLES.values())
def test_every_rule_is_right_on_its_example_and_really_splits_it(family):
    report, unsplit = Report([], collections.Counter(), collections.Counter()), []
    for name in (each.name for each in operators() if each.family == family):
        case, program = differentiable(example_of(name))
        (call,) = program.calls
        rule = rule_for(call.op)
        assert rule.known and call.op.name.lstrip("_") == name.lstrip("_")
        if "empty" not in name:  # Unset memory has no value to compare.
            torch.default_generator.manual_seed(0)
            report.faults.extend(
                f"{name} {f}" for f in audit_case(case, random.Random(name), report)
            )
            if set(rule.splittable) - rule.generated and not report.split[call.op.name]:
                unsplit.append(name)
    assert (report.faults, unsplit) == ([], [])


def bias_on_every_rank(call):
    return dataclasses.replace(products.linear(call), addends=frozenset())


BROKEN = {
    "a sorted dimension is split": ("sort", "sort", elementwise.elementwise),
    "a sum passes through relu": ("nn.functional.relu", "relu", elementwise.linear_map),
    "a bias is added on every rank": ("nn.functional.linear", "linear", bias_on_every_rank),
    "a maximum passes through negation": ("neg", "neg", elementwise.increasing),
    "the gradient of an operand is lost": (
        "mul",
        "mul",
        lambda call: elementwise.elementwise(call).reading_only_shape_of(*call.op.operands),
    ),
}


def faults_in(name):
    return audit([info for info in op_infos() if info.full_name == name], samples=6).faults


@pytest.mark.parametrize("mistake", BROKEN)
def test_the_audit_fails_when_a_rule_is_broken(mistake):
    sampled, name, broken = BROKEN[mistake]
    assert faults_in(sampled) == []
    set_rule(name, broken)
    assert any("unsharded value" in fault for fault in faults_in(sampled))


def test_the_audit_fails_when_only_a_gradient_is_wrong(monkeypatch):
    def with_twice_the_gradient(part):
        def kernel(mean, *args, **kwargs):
            own = part(mean, *args, **kwargs)
            return 2 * own - own.detach()

        return kernel

    for name in ("mean_part", "uneven_mean_part"):
        monkeypatch.setattr(kernels, name, with_twice_the_gradient(getattr(kernels, name)))
    faults = faults_in("mean")
    assert faults and all("gradient of" in fault for fault in faults)
