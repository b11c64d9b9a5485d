"""An exercise in which a student orders a pipeline's passes on its timeline."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from hp_explore.course.board import Board
from hp_explore.course.questions import Mark, mark_html
from hp_explore.errors import PlanError
from hp_explore.views.html.markup import Child, badge, button, classes, do, note, tag

_LENGTHS = {"F": 1, "B": 2}  # A backward pass has two products for each of the forward pass's.
_NAMES = {"F": "forward", "B": "backward"}
_MOST_STAGES, _MOST_MICROBATCHES = 6, 8


def start_times(orders: Sequence[str]) -> list[list[int]]:
    """When each stage's passes start. A stage's list stops at a pass whose input never comes."""
    starts: list[list[int]] = [[] for _ in orders]
    ends: dict[tuple[str, int, int], int] = {}
    free, before = [0] * len(orders), -1
    while len(ends) > before:
        before = len(ends)
        for stage, passes in enumerate(orders):
            for place in range(len(starts[stage]), len(passes)):
                kind, number = _pass_at(passes, place)
                sender = stage - 1 if kind == "F" else stage + 1
                if 0 <= sender < len(orders) and (kind, number, sender) not in ends:
                    break
                starts[stage].append(max(free[stage], ends.get((kind, number, sender), 0)))
                free[stage] = ends[kind, number, stage] = starts[stage][-1] + _LENGTHS[kind]
    return starts


def _pass_at(passes: str, place: int) -> tuple[str, int]:
    return passes[place], passes.count(passes[place], 0, place + 1)


def _held(passes: str) -> list[int]:
    """After each pass, how many microbatches' activations the stage holds."""
    return list(itertools.accumulate(1 if kind == "F" else -1 for kind in passes))


class Ordering(Board):
    """The goal is the least bubble, in no more memory than 1F1B takes."""

    def __init__(self, stages: int, microbatches: int) -> None:
        self._count, self._orders = microbatches, ["FB" * microbatches] * stages
        self._shortest = sum(_LENGTHS.values()) * (microbatches + stages - 1)
        super().__init__()

    @property
    def solved(self) -> bool:
        return not self._hint()

    def answer(self, orders: Sequence[str]) -> Mark:
        """Answer from code, with each stage's passes in order, as in "FFBFBB"."""
        if isinstance(orders, str) or len(orders) != len(self._orders):
            raise PlanError(f"Give a list with an order for each of {len(self._orders)} stages.")
        given = ["".join(str(passes).upper().split()) for passes in orders]
        for passes in given:
            if sorted(passes) != sorted("FB" * self._count) or min(_held(passes)) < 0:
                raise PlanError(
                    f"{passes!r:.60} is no order: it needs {self._count} F and {self._count} B, "
                    "and each B after its F."
                )
        self._orders = given
        self._paint()
        return Mark(self.solved, self._hint())

    def _actions(self) -> Mapping[str, Callable[..., object]]:
        return {"earlier": self._earlier, "fill": self._fill}

    def _fill(self, passes: str) -> None:
        self.answer([passes] * len(self._orders))

    def _earlier(self, stage: int, place: int) -> None:
        self._orders[stage] = self._moved(stage, place) or self._orders[stage]

    def _moved(self, stage: int, place: int) -> str | None:
        """The stage's order with this pass ahead of the last one of the other kind, if it can."""
        passes = self._orders[stage]
        other = passes.rfind("B" if passes[place] == "F" else "F", 0, place)
        moved = passes[:other] + passes[other + 1 : place + 1] + passes[other] + passes[place + 1 :]
        return moved if other >= 0 and min(_held(moved)) >= 0 else None

    def _length(self) -> int | None:
        """How long the step takes; None if it never ends."""
        starts = start_times(self._orders)
        is_complete = all(len(each) == 2 * self._count for each in starts)
        return starts[0][-1] + _LENGTHS["B"] if is_complete else None

    def _hint(self) -> str:
        orders, starts, stages = self._orders, start_times(self._orders), len(self._orders)
        waits = [
            _pass_at(x, len(s)) if x[len(s) :] else None
            for x, s in zip(orders, starts, strict=True)
        ]
        for stage, (own, later) in enumerate(itertools.pairwise(waits)):
            if own and later and (own[0], later[0]) == ("B", "F"):
                return (
                    f"Deadlock. Stage {stage} waits for B{own[1]} from stage {stage + 1}, which "
                    f"first waits for F{later[1]} from stage {stage}."
                )
        for stage, passes in enumerate(orders):
            if (most := max(_held(passes))) > stages:
                return (
                    f"Stage {stage} holds the activations of {most} microbatches at once. A "
                    "backward pass frees one microbatch's, so run one sooner."
                )
        if self._length() == self._shortest:
            return ""
        for stage, (passes, times) in enumerate(zip(orders, starts, strict=True)):
            ahead = passes.index("B")
            if ahead < min(stages - stage, self._count) and times[ahead] > times[ahead - 1] + 1:
                return f"Stage {stage} is idle while it waits for B1. What could it do meanwhile?"
        return "The last stage is idle between its passes. Which stage keeps it waiting?"

    def _draw(self) -> Child:
        task = "Click a pass to move it earlier. Make the bubble as small as it can be."
        fills = {
            "One at a time": "FB" * self._count,
            "GPipe": "F" * self._count + "B" * self._count,
        }
        buttons = [button(name, do("fill", passes=passes)) for name, passes in fills.items()]
        right = "No order of these passes is faster. 1F1B is such an order."
        return (
            tag("p", badge("Order"), task, cls="hpx-task"),
            tag("div", self._badges(), "Start again from", buttons, cls="hpx-row"),
            self._timeline(),
            note(
                "F is a microbatch's forward pass, and B its backward pass, which takes twice as "
                "long. The bar under a stage shows how many microbatches' activations it holds."
            ),
            mark_html(Mark(self.solved, self._hint()), right),
        )

    def _badges(self) -> Iterator[Child]:
        work, length = sum(_LENGTHS.values()) * self._count, self._length()
        bubble = f"{1 - work / length:.0%}" if length else "endless"
        most, limit = max(max(_held(passes)) for passes in self._orders), len(self._orders)
        for text, holds in (
            (
                f"bubble: {bubble}, at best {1 - work / self._shortest:.0%}",
                length == self._shortest,
            ),
            (f"microbatches held: {most} of {limit}", most <= limit),
        ):
            yield badge(f"{'✓' if holds else '✗'} {text}", "good" if holds else "bad")

    def _timeline(self) -> Child:
        starts = start_times(self._orders)
        rows = [self._row(stage, times) for stage, times in enumerate(starts)]
        columns = max(end for _, end in rows)
        return tag(
            "div",
            [(tag("b", f"stage {n}"), tag("div", row)) for n, (row, _) in enumerate(rows)],
            cls="hpx-order",
            style=f"--columns:{columns}",
        )

    def _row(self, stage: int, starts: list[int]) -> tuple[Child, int]:
        """A stage's passes with its memory, and where they end. Those that never run come last."""
        passes, marks, end, limit = self._orders[stage], [], 0, len(self._orders)
        for place, held in enumerate(_held(passes)):
            (kind, number), runs = _pass_at(passes, place), place < len(starts)
            start = starts[place] if runs else end
            end = start + _LENGTHS[kind]
            marks.append(
                button(
                    f"{kind}{number}",
                    self._moved(stage, place) and do("earlier", stage=stage, place=place),
                    cls=classes(_NAMES[kind], stuck=not runs),
                    style=f"grid-column:{start + 1}/{end + 1}",
                    aria_label=f"stage {stage} {_NAMES[kind]} {number}",
                    data_key=f"{kind}{number}",
                )
            )
            until = starts[place + 1] if place + 1 < len(starts) else end
            shown = held + (kind == "B")  # A backward pass frees them as it ends.
            for first, last, count in ((start, end, shown), (end, until, held)) if runs else ():
                style = f"grid-column:{first + 1}/{last + 1};--held:{count}"
                cls = classes("hpx-held", over=count > limit)
                marks += [tag("i", cls=cls, style=style)] * (last > first)
        return marks, end


def order(stages: int = 3, microbatches: int = 5) -> Ordering:
    """An exercise: order a pipeline's passes for the least bubble in the least memory."""
    if stages not in range(2, _MOST_STAGES + 1) or microbatches not in range(
        2, _MOST_MICROBATCHES + 1
    ):
        raise PlanError(
            f"It takes 2 to {_MOST_STAGES} stages and 2 to {_MOST_MICROBATCHES} microbatches."
        )
    return Ordering(int(stages), int(microbatches))
