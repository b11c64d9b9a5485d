"""Which calls a plan's `recompute` runs again in the backward pass, instead of saving tensors."""

from dataclasses import dataclass, field

from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.program import Call, Program, Region
from hp_explore.graph.repeats import container_of
from hp_explore.graph.walk import regions_in
from hp_explore.inference.analysis.program_facts import ProgramFacts, facts_of
from hp_explore.inference.steps import Step
from hp_explore.plan.patterns import resolve
from hp_explore.plan.step import RECOMPUTE_NAMES
from hp_explore.rules import rule_for

Checkpoint = Region | Call  # A recomputed module, or the last call of a recomputed attention core.


@dataclass(frozen=True, eq=False)
class Recomputation:
    modules: dict[Region, Region] = field(default_factory=dict)  # To the outermost one around it.
    cores: dict[Call, Call] = field(default_factory=dict)  # Each call of a core, to its last.
    pointwise: bool = False  # The results of norms and activation functions are not saved.

    def __bool__(self) -> bool:
        return bool(self.modules or self.cores or self.pointwise)

    def checkpoint_of(self, step: Step) -> Checkpoint | None:
        """Find the part that is run again as one, and of which only the inputs are saved."""
        call = step.recorded_call
        return self.modules.get(step.region) or (call and self.cores.get(call))


def recomputation_of(program: Program, recompute: tuple[str, ...]) -> Recomputation:
    return _resolved(facts_of(program), recompute)


@cached_analysis
def _resolved(facts: ProgramFacts, recompute: tuple[str, ...]) -> Recomputation:
    patterns = [each for each in recompute if each not in RECOMPUTE_NAMES]
    names = set(resolve(patterns, facts.modules, "recompute"))
    if "layers" in recompute:
        names |= _layers(facts)
    modules: dict[Region, Region] = {}
    for region in regions_in(facts.program.root) if names else ():
        if region.parent in modules:
            modules[region] = modules[region.parent]
        elif region.name in names:
            modules[region] = region
    ends = facts.calls if "attention" in recompute else ()
    cores = {call: last for last in ends for call in _attention_core(last)}
    return Recomputation(modules, cores, "pointwise" in recompute)


def _layers(facts: ProgramFacts) -> set[str]:
    """Name the numbered modules or, in a model that has none, the model's own children."""
    modules = [calls[0] for calls in facts.modules.values()]
    numbered = {module.name for module in modules if container_of(module) is not None}
    return numbered or {module.name for module in modules if module.parent is facts.program.root}


def _attention_core(last: Call) -> list[Call]:
    """List the calls from QKᵀ through the softmax to `last`, if that is the product with V."""
    if "key" in rule_for(last.op).whole_because:  # A fused kernel.
        return [last]
    if not rule_for(last.op).flops or any(value.is_stored for value in last.operands):
        return []
    calls, value = [last], last.operands[0]
    while (call := value.producer) and call.operands:
        calls.append(call)
        if rule_for(call.op).flops:
            return calls if any("softmax" in each.op.name for each in calls) else []
        value = max(call.operands, key=lambda each: (each.type.requires_grad, each.type.numel))
    return []
