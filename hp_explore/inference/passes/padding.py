"""The part of `propagate` for a `pad` before a convolution: each shard is padded with its halo.

Such shards overlap, so they are no shards of the padded tensor. They make a value of their own,
named `.../halo`, and the convolution's result is a true shard again.
"""

import dataclasses
import functools

from hp_explore.graph.program import Call, Value
from hp_explore.inference.analysis.pins import ResolvedPins
from hp_explore.inference.analysis.program_facts import ProgramFacts
from hp_explore.inference.passes.state import ShardedCall
from hp_explore.inference.passes.value_layouts import ValueLayouts
from hp_explore.inference.solver.reasons import operand_cause
from hp_explore.inference.solver.strategy import Strategy, factor_splits, realise
from hp_explore.layout.split import ways
from hp_explore.rules import rule_for
from hp_explore.rules.windows import halo_as_padding, on_halos


class PaddedWindows:
    def __init__(self, facts: ProgramFacts, pins: ResolvedPins, held: ValueLayouts) -> None:
        self.facts, self.pins, self.held = facts, pins, held
        self.waiting: dict[Call, tuple[Value, Strategy]] = {}

    def add(self, call: Call) -> bool:
        """Appends the step of such a `pad` or its reader; False for any other call."""
        held = self.held
        if call in self.waiting:
            padded, strategy = self.waiting.pop(call)
            operands = tuple(
                held.obtain(
                    padded if index == 0 else value,
                    strategy.operands[index],
                    call.region,
                    functools.partial(operand_cause, call, strategy, index),
                )
                for index, value in enumerate(call.operands)
            )
            results = tuple(map(held.add, call.results, strategy.results))
            held.steps.append(ShardedCall(call, strategy, operands, results, held.stage, None))
            return True
        reader = self.facts.padded.get(call)
        return reader is not None and self._pad(call, reader)

    def _pad(self, call: Call, reader: Call) -> bool:
        held, pins, (value,), (result,) = self.held, self.pins, call.operands, call.results
        source, window = held.current[value], rule_for(reader.op)
        pinned = [pins.values, *pins.entering.values(), *pins.leaving.values()]
        found = halo_as_padding(rule_for(call.op), window)
        if not found or source.layout.partials or any(result in each for each in pinned):
            return False
        (offer, windows), layout = found, source.layout
        split = [each for dim, each in windows.items() if ways(layout.dims[dim]) > 1]
        if len(split) != 1 or pins.stage_starts:
            return False
        (dim, before, after, _), rule = split[0], on_halos(window, split[0].dim)
        splits = factor_splits(offer.rule.operands[0], value.type, layout)
        if not splits.keys() <= set(offer.rule.splittable):
            return False
        pad = realise(offer.rule, layout.mesh, splits, {}, [layout])
        like = [held.current[each].layout for each in reader.operands[1:] if each in held.current]
        if pad is None or pad.operands[0] != layout or len(like) + 1 < len(reader.operands):
            return False
        wanted = factor_splits(rule.operands[0], result.type, pad.results[0])
        for dims, each, at in zip(rule.operands[1:], reader.operands[1:], like, strict=True):
            for name, own in factor_splits(dims, each.type, at).items():
                if not any(term in other for term in own for other in wanted.values()):
                    wanted.setdefault(name, own)
        wanted = {name: each for name, each in wanted.items() if name in rule.splittable}
        if (then := realise(rule, layout.mesh, wanted, {}, [pad.results[0], *like])) is None:
            return False
        shape = list(result.type.shape)
        shape[dim] = value.type.shape[dim] + ways(layout.dims[dim]) * (before + after)
        kind = dataclasses.replace(result.type, shape=tuple(shape))
        padded = Value(f"{result.name}/halo", "result", kind, call)
        held.current[result] = local = held.add(padded, pad.results[0])
        held.steps.append(ShardedCall(call, pad, (source,), (local,), held.stage, None, offer))
        self.waiting[reader] = padded, then
        return True
