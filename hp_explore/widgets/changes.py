"""What the last edit has added to a pane's list, so that the pane can scroll to it."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from hp_explore.widgets.session import Session

T = TypeVar("T")


@dataclass
class _Listed:
    subject: Hashable
    edits: int
    now: Counter[Hashable]
    before: Counter[Hashable] | None


@dataclass
class _LastListed:
    by_pane: dict[str, _Listed] = field(default_factory=dict)


def added(
    session: Session, pane: str, subject: Hashable, items: Sequence[T], key: Callable[[T], Hashable]
) -> list[T]:
    """The items that `pane` did not list for the same `subject` under the plan before."""
    lists, now = session.state(_LastListed).by_pane, Counter(map(key, items))
    last, before = lists.get(pane), None
    if last and last.subject == subject:
        before = last.before if last.edits == session.edits else last.now
    lists[pane] = _Listed(subject, session.edits, now, before)
    return [] if before is None else [item for item in items if now[key(item)] > before[key(item)]]
