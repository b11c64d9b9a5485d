"""Where transformers reads a batch's values only to skip a mask that would hide nothing."""

from collections.abc import Sequence
from pathlib import PurePath

from hp_explore.graph.known_values import before_expanding
from hp_explore.graph.program import Call, Span, Value
from hp_explore.graph.walk import ancestors

MASKS = ("attention_mask", "position_ids")  # The arguments that masks are made from.
_SHORTCUTS = (
    "_ignore_causal_mask_sdpa",
    "_ignore_bidirectional_mask_sdpa",
    "find_packed_sequence_indices",
)


def is_mask_shortcut(spans: Sequence[Span]) -> bool:
    """Whether Python reads a value there. If it gets False, what follows is right for any mask."""
    if not spans or spans[-1].function not in _SHORTCUTS:
        return False
    return PurePath(spans[-1].file).parts[-2:] == ("transformers", "masking_utils.py")


def positions_asked_about(answer: Value, spans: Sequence[Span]) -> Value | None:
    """If `answer` says whether each row holds one document: the positions, with no row repeated."""
    if not is_mask_shortcut(spans) or spans[-1].function != _SHORTCUTS[-1]:
        return None
    differences = [call for call in ancestors([answer]) if call.op.name == "diff"]
    return before_expanding(differences[0].operands[0]) if len(differences) == 1 else None


def holds_for_any_values(guard: Call) -> bool:
    return guard.observed is False and is_mask_shortcut(guard.spans)
