"""Expert parallelism: each rank has some of the experts, and tokens travel to them."""

import contextlib
from collections.abc import Iterator

from hp_explore.errors import PlanError
from hp_explore.graph.program import Call, Program, Value
from hp_explore.inference.analysis.program_facts import facts_of
from hp_explore.inference.passes.experts import stack_of
from hp_explore.inference.steps import Compute, steps_of_kind
from hp_explore.layout import Axis
from hp_explore.planning.presets.dataflow import Projection, dataflow_of
from hp_explore.planning.presets.draft import DraftPlan, without_axis
from hp_explore.planning.presets.sizes import divisors, does_not_divide
from hp_explore.rules import rule_for
from hp_explore.rules.binding import Bound

_CHOICES = ("topk", "argmax", "max", "sort", "argsort", "softmax")


def shard_experts(draft: DraftPlan, axis: Axis) -> None:
    stacks: dict[Value | None, Call] = {}
    for routing in dict.fromkeys(draft.facts.routings.values()):
        stacks |= dict.fromkeys(map(stack_of, routing.weights), next(iter(routing.parts)))
    for layer in _stacked_layers(draft):
        stacks |= {stack: each.call for each in layer for stack in _stacks(each)}
    if not any(stacks):
        raise PlanError(
            f"{draft.program.name} has no experts for expert= to shard. They are found where a "
            "weight has a matrix for each choice of a router: in grouped_mm on sorted tokens, bmm "
            "or einsum. Experts in a Python loop, or in separate modules, can be sharded by "
            "tensor= or zero=3."
        )
    for stack, call in stacks.items():
        if stack is not None:
            if (experts := stack.type.shape[0]) % axis.size:
                raise does_not_divide(call, f"{experts} experts", axis, divisors(experts))
            draft.params[stack] = draft.replicated(stack).with_dim(0, (axis,))


def expert_stacks(program: Program) -> set[Value]:
    """Find the parameters that hold a weight for each expert."""
    weights = (each for routing in facts_of(program).routings.values() for each in routing.weights)
    return set(filter(None, map(stack_of, weights)))


@contextlib.contextmanager
def experts_replicated(draft: DraftPlan) -> Iterator[None]:
    """For a while. Sharded experts shard their tokens, and so those of the layers after them."""
    stacks = expert_stacks(draft.program)
    sharded = {stack: draft.params.pop(stack) for stack in [*draft.params] if stack in stacks}
    yield
    draft.params |= sharded


def pin_dispatch(draft: DraftPlan, axis: Axis) -> None:
    """Around stacked products, reshard the rows from tokens to experts, and back (GShard)."""
    if not (layers := _stacked_layers(draft)):
        return
    sharded = dict(draft.params)
    for stack in (stack for layer in layers for each in layer for stack in _stacks(each)):
        draft.params[stack] = without_axis(sharded[stack], axis)
    steps = {step.call: step for step in steps_of_kind(Compute, draft.infer().steps)}
    draft.params = sharded
    for layer in layers:
        for each in layer:
            step, factor = steps[each.call], _expert_factor(each)
            local, dims = (
                step.operands[each.activation],
                rule_for(each.call.op).operands[each.activation],
            )
            if factor in dims and local.value.producer:
                draft.values[local.value] = without_axis(local.layout, axis).with_dim(
                    dims.index(factor), (axis,)
                )
        (result,) = steps[layer[-1].call].results
        has_experts = _expert_factor(layer[-1]) in rule_for(layer[-1].call.op).results[0]
        if has_experts and axis in result.layout.split_axes:
            draft.values[result.value] = result.layout


def _stacked_layers(draft: DraftPlan) -> list[list[Projection]]:
    """For each router, the products after it whose weight has a matrix for each of its choices."""
    flow, layers = dataflow_of(draft.facts), list[list[Projection]]()
    choices: dict[int, list[Projection]] = {}
    for call in draft.facts.calls:
        if (
            call.op.name in _CHOICES
            and Bound(call.op).has("dim")
            and call.operands[0] in flow.activations
        ):
            shape, dim = call.operands[0].type.shape, Bound(call.op).dim
            if shape and dim is not None and call.operands[0].type.dtype.is_floating_point:
                layers.append([])
                choices[shape[dim]] = layers[-1]
        elif (each := flow.projections.get(call)) and _expert_factor(each):
            choices.get(call.operands[each.weight].type.shape[0], []).append(each)
    return list(filter(None, layers))


def _expert_factor(projection: Projection) -> str | None:
    call, rule = projection.call, rule_for(projection.call.op)
    weight, dims = call.operands[projection.weight], rule.operands[projection.weight]
    if weight.type.ndim != 3 or not any(_stacks(projection)) or call.op.name.startswith("conv"):
        return None
    return dims[0] if isinstance(dims[0], str) and dims[0] in rule.splittable else None


def _stacks(projection: Projection) -> list[Value]:
    stack = stack_of(projection.call.operands[projection.weight])
    return [stack] if stack is not None and stack.kind == "param" else []
