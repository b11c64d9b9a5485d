"""What a model's loss is a mean over, which decides how its microbatches are weighed."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from hp_explore.codegen.emit.expressions import call_text, literal, quoted, wrapped
from hp_explore.codegen.emit.namespace import Namespace
from hp_explore.graph.analysis_cache import cached_analysis
from hp_explore.graph.op_names import CASTS
from hp_explore.graph.program import Call, Operand, Program, Value
from hp_explore.graph.walk import ancestors

_OF_LABELS = ("cross_entropy", "nll_loss", "linear_cross_entropy")
_KEEP_ELEMENTS = (*CASTS, "view", "reshape", "flatten", "contiguous", "squeeze", "clone")
_LINEAR = (*_KEEP_ELEMENTS, "add", "sub", "neg")


class Term(NamedTuple):
    """One term of a loss. `kind` is "labels", "count", "rows", "sum" or "unknown"."""

    kind: str
    call: Call
    counted: Value | None = None  # The labels, or the sum that it is divided by.


class Loss(NamedTuple):
    terms: list[Term]  # None for a model that returns no loss.

    @property
    def is_of_causal_lm(self) -> bool:
        """Whether it is transformers' next-token loss and nothing else."""
        spans = [span for term in self.terms for span in term.call.spans]
        return len(self.terms) == 1 and any(x.function == "ForCausalLMLoss" for x in spans)


@cached_analysis
def loss_of(program: Program) -> Loss:
    """The terms of the first scalar output, which is taken for the loss."""
    first = next((value for value in program.outputs.values() if not value.type.ndim), None)
    return Loss(list(_terms(first)) if first else [])


def _terms(value: Value) -> Iterator[Term]:
    if not (call := value.producer) or not value.type.requires_grad:
        return
    name, operands = call.op.name, call.operands
    reduction = call.op.kwargs.get("reduction", "mean")
    is_scaled = name in ("mul", "div", "true_divide") and len(operands) == 1
    if (name in _LINEAR or is_scaled) and all(x.type.numel == 1 for x in operands):
        for operand in operands:
            yield from _terms(operand)
    elif name in ("div", "true_divide") and len(operands) == 2:
        divisor = _before(operands[1], (*_KEEP_ELEMENTS, "clamp", "clamp_min", "add"))
        inner = list(_terms(operands[0]))
        is_sum = [term.kind for term in inner] == ["sum"]
        if divisor.kind == "input" and not divisor.type.ndim:
            yield from inner
        elif is_sum and divisor.producer and divisor.producer.op.name == "sum":
            yield Term("count" if _is_of_inputs(divisor) else "unknown", call, divisor)
        else:
            yield Term("unknown", call)
    elif name == "sum" or reduction == "sum":
        yield Term("sum", call)
    elif name in _OF_LABELS and not (labels := operands[-1]).type.dtype.is_floating_point:
        labels = _before(labels, _KEEP_ELEMENTS)
        yield Term("labels" if _is_of_inputs(labels) else "unknown", call, labels)
    elif name in _OF_LABELS and isinstance(call.op.kwargs.get("weight"), Operand):
        yield Term("unknown", call)
    else:
        is_mean = name == "mean" or name.endswith(("_loss", "entropy", "entropy_with_logits"))
        is_regular = not any(each.op.shapes_depend_on_data for each in ancestors([value]))
        yield Term("rows" if is_mean and is_regular else "unknown", call)


def _before(value: Value, names: tuple[str, ...]) -> Value:
    while (call := value.producer) and call.op.name in names and len(call.operands) == 1:
        value = call.operands[0]
    return value


def _is_of_inputs(value: Value) -> bool:
    calls = ancestors([value])
    sources = [x for x in (value, *(x for call in calls for x in call.operands)) if not x.producer]
    is_plain = all(len(x.results) == 1 and not (x.op.random or x.op.mutates) for x in calls)
    return is_plain and all(x.kind == "input" and x.name.isidentifier() for x in sources)


def counts_text(loss: Loss, namespace: Namespace) -> str:
    """The source of the file's `loss_counts`."""
    if not loss.terms:
        return "loss_counts = None  # The model returned no loss."
    names: dict[Value, str] = {}

    def name(value: Value) -> str:
        return names.get(value) or f"batch[{quoted(value.name)}]"

    lines = []
    known = [term for term in loss.terms if term.kind != "unknown"]
    for call in ancestors(term.counted for term in known if term.counted):

        def to_text(item: Any, operands: tuple[Value, ...] = call.operands) -> str:
            def leaf(each: Any) -> str | None:
                return name(operands[each.index]) if isinstance(each, Operand) else None

            return literal(item, namespace.refer, leaf)

        text = call_text(call.op.fn, call.op.args, call.op.kwargs, to_text, namespace.refer)
        names[call.results[0]] = f"step_{len(names) + 1}"
        lines.append(f"{names[call.results[0]]} = {text}")

    def count(term: Term) -> str:
        if term.counted is None:
            return "None" if term.kind == "sum" else "rows_of(batch)"
        ignored = term.call.op.kwargs.get("ignore_index")
        labelled = f"({name(term.counted)} != {-100 if ignored is None else ignored}).sum()"
        return labelled if term.kind == "labels" else name(term.counted)

    lines.append(f"return [{', '.join(dict.fromkeys(map(count, known))) or 'rows_of(batch)'}]")
    start = '''\
def loss_counts(batch):
    """For each term of the loss, what it is a mean over in these rows. None is for a sum."""'''
    return "\n".join([start, *(x for line in lines for x in wrapped(f"    {line}"))])
