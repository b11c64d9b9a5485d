"""Values and modules in words, for messages. A value's own name is the key that plans use."""

import re

from hp_explore.graph.program import Value

# As `Value` describes it. After a slash comes what inference made from that value.
_RESULT = re.compile(r"([^:]*):(?:implicit_)?(.*?)(?:#(\d+))?(?:\.(\d+))?")


def module_words(name: str) -> str:
    """`layers.0.mlp` as it is, but `module 0` for `0`, and `the model` for the root."""
    return f"module {name}" if name[:1].isdigit() else name or "the model"


def value_words(value: Value) -> str:
    """`the result of the 2nd linear in layers.0.mlp` for `layers.0.mlp:linear#1`.

    An input, parameter or buffer keeps its name, and a module's only output is called that.
    """
    name, derived, _ = value.name.partition("/")
    match = _RESULT.fullmatch(name)
    if not match or value.kind not in ("result", "carried"):
        return value.name
    module, op, earlier, index = match.groups()
    place = f" in {module_words(module)}" if module else ""
    if value.kind == "carried":
        return f"an argument of a branch or loop{place}"
    if module and value.producer and [*value.producer.region.outputs.values()] == [value]:
        return f"the output of {module_words(module)}"
    what = "an intermediate result" if derived else f"result {index}" if index else "the result"
    call = f"the {_ordinal(int(earlier) + 1)} {op}" if earlier else op
    return f"{what} of {call}{place}"


def sentence(text: str) -> str:
    """Gives `text` a capital if it begins with these words. A user's own name keeps its case."""
    is_ours = re.match(r"the |an (argument|intermediate) |(module|result) \d", text)
    return text[0].upper() + text[1:] if is_ours else text


def _ordinal(number: int) -> str:
    last = 0 if 11 <= number % 100 <= 13 else number % 10
    return f"{number}{ {1: 'st', 2: 'nd', 3: 'rd'}.get(last, 'th') }"
