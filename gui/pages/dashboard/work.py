"""The strip at the top of the Dashboard: the run under way, and the latest scores."""

from functools import partial

from PySide6.QtWidgets import QWidget

from ...context import Context
from ...observe import watch
from ...theme import PAD
from ...widgets.basics import Button, Glyph, Label, Line
from ...widgets.layout import clear, column, frame, row
from ...widgets.notices import Bar
from ...wording import joined, run_progress, shortened

SCORES_SHOWN = 3


class WorkStrip(QWidget):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context, store = context, context.store
        self._dot, self.progress, self._bar = Glyph(), Line(), Bar("Progress of the run")
        show = Button("Open the run", self._open_run, kind="quiet")
        self._run, self._buttons = frame(row(self._dot, (self.progress, 3), (self._bar, 1), show)), row()
        self._scores = frame(row(Label("Latest scores", tone="muted"), self._buttons, None))
        self._listed: list[tuple[str, str]] = []
        self._card = frame(column(self._run, self._scores, gap=0, margin=(PAD, 4, PAD, 4)), "card")
        self.setLayout(column(self._card))
        watch(self, self._draw, store.runs, store.archetypes, pause_ms=200)

    def _draw(self) -> None:
        store = self._context.store
        self._run.setVisible(bool(active := store.active_runs()))
        if active:
            run, queued = active[-1], len(active) - 1
            scored = run.shown(run.score)
            self._dot.set("dot", store.color(run.archetype))
            parts = (
                run.title,
                run.archetype,
                run_progress(run),
                scored and f"held out {scored}",
                queued and f"{queued} queued",
            )
            self.progress.setText(joined(*(part or None for part in parts)))
            self._bar.set(run.step, run.total_steps or None)
        scores = [one.benchmark for archetype in store.archetypes.value for one in archetype.versions if one.benchmark]
        newest = sorted(scores, key=lambda one: -one.time)[:SCORES_SHOWN]
        listed = [(f"{one.archetype}@{one.version}", "loss " * one.lower_is_better + one.shown) for one in newest]
        if listed != self._listed:
            self._listed = listed
            clear(self._buttons)
            for target, shown in listed:
                look = partial(self._context.go, "Evaluation", target)
                self._buttons.addWidget(
                    Button(f"{shortened(target, 24)}  {shown}", look, kind="quiet", tip="See its errors")
                )
        self._scores.setVisible(bool(listed))
        self._card.setVisible(bool(active or listed))

    def _open_run(self) -> None:
        if active := self._context.store.active_runs():
            self._context.go("Training", active[-1].run)
