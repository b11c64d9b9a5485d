"""Exercises in which a student predicts a layout or the collectives, and then sees them run."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from markupsafe import Markup

from hp_explore.codegen import generate
from hp_explore.course.board import Board
from hp_explore.course.hints import collectives_hint, layout_hint
from hp_explore.errors import ExploreError, LayoutError, PlanError, suggest
from hp_explore.layout import Layout
from hp_explore.sharded import Sharded, rank_program_of
from hp_explore.targets import Run
from hp_explore.views.html.markup import Child, badge, button, do, field, note, tag
from hp_explore.views.html.svg import fitted
from hp_explore.views.html.words import type_text
from hp_explore.views.layout.mesh import mesh_svg
from hp_explore.views.layout.shards import values_html
from hp_explore.views.layout.tensor_map import tensor_map_svg
from hp_explore.views.player.from_collective import collective_player
from hp_explore.views.program.cards import card_html, equation_html
from hp_explore.views.program.code import code_html
from hp_explore.views.program.collective import WHAT_IT_DOES
from hp_explore.views.program.index import ProgramIndex
from hp_explore.views.program.steps import lines_html, lines_of
from hp_explore.views.program.tensors import tensors_around
from hp_explore.views.program.verdict import verdict_html
from hp_explore.widgets.panes.pickers import axis_buttons
from hp_explore.widgets.plan_edits import toggled

_KINDS = tuple(WHAT_IT_DOES)
_MOST_ELEMENTS_SHOWN = 1024


class Mark(NamedTuple):
    right: bool
    hint: str


def mark_html(mark: Mark, when_right: str) -> Child:
    tone, word = ("good", "✓ Right.") if mark.right else ("warn", "Not yet.")
    text = mark.hint or when_right
    return tag("p", tag("b", word), " ", text, cls=f"hpx-mark {tone}", role="status")


class _Unread(NamedTuple):
    """Typed text that is no layout. It counts as the answer until another is given."""

    text: str
    reason: str


class Prediction(Board):
    """An exercise that checks each answer against inference, so no answer key is stored."""

    def __init__(self, sharded: Sharded, question: str, phase: str) -> None:
        self._sharded, self._index = sharded, ProgramIndex(rank_program_of(sharded))
        self._question, self._phase = question, phase
        self._given, self._results = tensors_around(self._index, self._index.program.root)
        self._collectives = [each for each in sharded.collectives if each.phase == phase]
        self._mark: Mark | None = None
        self._run: Run | ExploreError | None = None
        super().__init__()

    @property
    def solved(self) -> bool:
        return self._mark is not None and self._mark.right

    def answer(self, answer: Any) -> Mark:
        """Answer from code: a layout, or a list of the kinds of collective."""
        self._mark = None  # An answer that cannot be read raises, and is not the last right one.
        try:
            self._take(answer)
            self._check()
        finally:
            self._paint()
        assert self._mark is not None
        return self._mark

    def _take(self, answer: Any) -> None:
        raise NotImplementedError

    def _hint(self) -> str:
        raise NotImplementedError

    def _form(self) -> tuple[list[Markup], Child]:
        """The cards of the results that are given away, and the controls for the answer."""
        raise NotImplementedError

    def _check(self) -> None:
        hint = self._hint()
        self._mark = Mark(not hint, hint)
        if not hint and self._run is None:
            try:
                self._run = self._sharded.run(backward=self._phase == "backward", device="cpu")
            except ExploreError as error:
                self._run = error

    def _draw(self) -> Child:
        index = self._index
        task = tag("p", badge("Predict"), self._question, cls="hpx-task")
        source = generate(index.rank_program).preview().original_text
        setting = tag("div", fitted(mesh_svg(index.mesh)), code_html(source), cls="hpx-beside")
        results, controls = self._form()
        check = button("Check", do("check"), cls="primary")
        return (
            task,
            tag("div", setting, self._equation(*results), cls="hpx-given"),
            tag("div", controls, check, self._mark_html(), cls="hpx-answer"),
            self.solved and tag("div", self._proof(), cls="hpx-proof"),
        )

    def _mark_html(self) -> Child:
        return self._mark and mark_html(self._mark, "Here it runs.")

    def _still(self) -> Child:
        index = self._index
        lines = lines_html(index, lines_of(index, index.program.root, self._phase))
        answer = tag("summary", "Answer"), self._equation(*map(card_html, self._results)), lines
        return self._draw(), tag("details", answer)

    def _proof(self) -> Iterator[Child]:
        index, run, result = self._index, self._run, self._results[0]
        yield lines_html(index, lines_of(index, index.program.root, self._phase))
        if not isinstance(run, Run):
            yield note(str(run))
            return
        if self._collectives:
            yield collective_player(self._collectives[0], index.mesh, run)
        elif result.value.type.numel <= _MOST_ELEMENTS_SHOWN and not run.is_twin:
            yield note("The result of the forward pass, on each rank:")
            yield values_html(result.layout, result.shape, run.fetch(0))
        yield verdict_html(run)

    def _equation(self, *results: Any) -> Child:
        cards = [card_html(tensor) for tensor in self._given]
        return equation_html(self._index.program.root, cards, results)


class LayoutPrediction(Prediction):
    def __init__(self, sharded: Sharded, question: str) -> None:
        self._guess = Layout.replicated(sharded.plan.mesh, sharded.outputs[0].ndim)
        self._unread: _Unread | None = None
        super().__init__(sharded, question or "Which layout does the result have?", "forward")

    def _actions(self) -> Mapping[str, Callable[..., object]]:
        return {"pick": self._pick, "type": self._type, "check": self._check}

    def _take(self, answer: Any) -> None:
        layout = self._guess.mesh.layout(answer)
        layout.check(self._results[0].shape)
        self._guess, self._mark, self._unread = layout, None, None

    def _type(self, value: str) -> None:
        try:
            self._take(value)
        except LayoutError as error:
            self._unread = _Unread(value, str(error))
            self._check()

    def _pick(self, dim: int | None, axis: str | None) -> None:
        self._take(toggled(self._guess, axis, dim))

    def _hint(self) -> str:
        if self._unread:
            return self._unread.reason
        return layout_hint(self._guess, self._results[0], self._given, self._collectives)

    def _form(self) -> tuple[list[Markup], Child]:
        result, guess = self._results[0], self._guess
        kind = tag("span", type_text(result.value.type.dtype, result.shape), cls="hpx-type")
        text, invalid = (self._unread.text, "true") if self._unread else (guess, None)
        typed = field(
            text, do("type"), "Your layout", cls="hpx-layout pinned", aria_invalid=invalid
        )
        picks = axis_buttons(
            guess,
            list(guess.mesh.shape),
            "result",
            lambda dim, axis: do("pick", dim=dim, axis=axis),
        )
        card = tag(
            "section",
            tag("header", tag("b", "your answer"), kind),
            tag("div", tag("div", typed, cls="hpx-typed"), picks, cls="hpx-controls"),
            fitted(tensor_map_svg(guess, result.shape)),
            cls="hpx-card hpx-guess",
        )
        return [], card


class CollectivePrediction(Prediction):
    def __init__(self, sharded: Sharded, question: str, phase: str) -> None:
        self._chosen: list[str] = []
        question = question or f"Which collectives does the {phase} pass need? Choose all."
        super().__init__(sharded, question, phase)

    def _actions(self) -> Mapping[str, Callable[..., object]]:
        return {"pick": self._pick, "check": self._check}

    def _take(self, answer: Any) -> None:
        given = [answer] if isinstance(answer, str) else answer or []
        kinds = [str(kind).replace("-", "_") for kind in given if kind != "none"]
        for kind in kinds:
            if kind not in _KINDS:
                raise LayoutError(
                    f"The collectives are {', '.join(_KINDS)}.{suggest(kind, _KINDS)}"
                )
        self._chosen, self._mark = kinds, None

    def _pick(self, kind: str | None) -> None:
        self._take([each for each in _KINDS if kind and (each in self._chosen) != (each == kind)])

    def _hint(self) -> str:
        return collectives_hint(self._chosen, self._collectives)

    def _form(self) -> tuple[list[Markup], Child]:
        offered = _KINDS if self._index.plan.pipeline else _KINDS[:-1]
        picks = [button("none", do("pick", kind=None), on=not self._chosen)] + [
            button(kind.replace("_", "-"), do("pick", kind=kind), on=kind in self._chosen)
            for kind in offered
        ]
        answers = tag("div", picks, cls="hpx-answers", role="group", aria_label="Your answer")
        return [*map(card_html, self._results)], (note("Choose all that apply."), answers)


def predict(sharded: Sharded, what: str = "layout", *, question: str = "") -> Prediction:
    """An exercise: the first result's "layout", or the "forward" or "backward" collectives."""
    if not isinstance(sharded, Sharded):
        raise TypeError("predict takes what hp.infer gives.")
    if what not in (asked := ("layout", "forward", "backward")):
        raise PlanError(f"One can predict {', '.join(asked)}; not {what!r:.60}.")
    if not sharded.outputs:
        raise PlanError(f"{sharded.program.name} gives no tensor, so there is nothing to predict.")
    if what == "layout":
        return LayoutPrediction(sharded, question)
    return CollectivePrediction(sharded, question, what)
