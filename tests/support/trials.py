"""Running a small program under layouts that put its rule's every claim to the test."""

import itertools

import hp_explore as hp
from hp_explore.inference.solver.strategy import can_be_partial, may_pass, realise
from hp_explore.inference.steps import Compute
from hp_explore.layout import REDUCTIONS
from hp_explore.layout.split import Blocks, blocks_of
from hp_explore.rules import rule_for
from hp_explore.sharded import rank_program_of
from tests.support.random_layouts import random_layout

MESHES = [{"a": 2, "b": 2}, {"a": 3, "b": 2}, {"a": 2, "b": 3}, {"a": 4, "b": 2}]


def faults_of(program, gradients, rng, report):
    """A sentence for each trial that is wrong or crashes. `report` counts what was tried."""
    mesh, faults = hp.Mesh(**rng.choice(MESHES)), []
    for layouts in [*_claimed(program, mesh, rng), _at_random(program, mesh, rng)]:
        where = f"{[v.type.shape for v in program.inputs.values()]} as {layouts} on {mesh}"
        try:
            sharded = hp.infer(program, hp.Plan(mesh, inputs=layouts))
            run = sharded.run(backward=gradients, seed=rng.getrandbits(16))
        except Exception as error:
            faults.append(f"{where} raised {error!r:.300}")
            continue
        if run.outcome == "wrong" or (not run.ok and "NaN or inf" not in run.summary):
            faults.append(f"{where}, {_arguments(program)}: {run.summary}")
        for step in rank_program_of(sharded).steps:
            if isinstance(step, Compute) and (step.split or step.passed):
                report.split[step.recorded_call.op.name] += 1
                report.differentiated[step.recorded_call.op.name] += gradients
    return faults


def _arguments(program):
    op = program.calls[-1].op
    plain = [a for a in (*op.args, *op.kwargs.items()) if "Operand" not in repr(a)]
    return f"{op.operands[0].dtype if op.operands else ''} {plain!s:.150}"


def _at_random(program, mesh, rng):
    layouts = []
    for value in program.inputs.values():
        reductions = [r for r in ("sum", *REDUCTIONS) if can_be_partial(r, value.type.dtype)]
        layouts.append(random_layout(rng, mesh, value.type.shape, reductions))
    return layouts


def _claimed(program, mesh, rng):
    """Each factor that the rule would split, and each reduction that it would let pass."""
    if not program.calls:
        return
    call = program.calls[-1]
    rule = rule_for(call.op)
    factors = [*rule.splittable, *sorted(rule.expansion.factors if rule.expansion else ())]
    factors = [factor for factor in factors if factor in rule.sizes]
    passes = [
        (rng.choice(allowed), group)
        for group in rule.linear_in
        if (allowed := [r for r in sorted(group.reductions) if may_pass(rule, r, group)])
    ]
    whole = [hp.Layout.replicated(mesh, operand.ndim) for operand in call.op.operands]
    one, other = mesh.axis("a"), mesh.axis("b")
    rng.shuffle(factors)
    for factor, passed in itertools.islice(itertools.zip_longest(factors, passes), 6):
        alone = {factor: _split(one, rule.sizes[factor], rng)} if factor else {}
        tries = [(alone, {other: passed})] if passed else []
        if factor and not passed:
            second = rng.choice(factors)
            tries += [(alone | {second: (*alone.get(second, ()), other)}, {})]
        tries += [({factor: (one,)} if factor else {}, {})]
        choices = (realise(rule, mesh, *each, whole) for each in tries)
        if choice := next(filter(None, choices), None):
            needed = dict(zip(map(_source, call.operands), choice.operands, strict=True))
            yield [
                needed.get(value, hp.Layout.replicated(mesh, value.type.ndim))
                for value in program.inputs.values()
            ]


def _source(value):
    """In-place calls are made on a copy of the input."""
    is_copy = value.producer is not None and value.producer.op.name == "clone"
    return value.producer.operands[0] if is_copy else value


def _split(axis, size, rng):
    """Now and then in fused blocks, so that a shard is not one run of elements."""
    if size < 4 or rng.random() < 0.7:
        return (axis,)
    return (Blocks(2) if size % 2 == 0 else blocks_of([1, size - 1]), axis)
