"""Past cycles with their steps, and the list of marked lines that shows those, readiness and health."""

from collections.abc import Sequence
from typing import NamedTuple

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Check, Cycle, CycleStep
from greenroom.core.schema.automation import STEPS

from ....context import Context
from ....theme import GAP, PAD
from ....widgets.basics import Button, Glyph, Label
from ....widgets.layout import clear, column, grid, row
from ....widgets.table import Column, RecordTable
from ....wording import DASH, moment

# Status -> its word, icon and tone.
LOOKS = {
    "running": ("Running", "play-circle", "accent"),
    "paused": ("Paused", "pause-circle", "warning"),
    "deployed": ("Deployed", "check-circle", "accent"),
    "held": ("Held", "hand", "warning"),
    "refused": ("Refused", "prohibit", "warning"),
    "not_ready": ("Not ready", "minus-circle", "muted"),
    "failed": ("Failed", "warning-circle", "danger"),
    "cancelled": ("Cancelled", "x-circle", "muted"),
}
CYCLES_SHOWN = 50
_TITLES = {step: step.capitalize() for step in STEPS} | {"backfill": "Back-fill"}
_COLUMNS: list[Column[Cycle]] = [
    Column("Cycle", lambda one: str(one.cycle), figure=lambda one: one.cycle),
    Column("Began", lambda one: moment(one.started_at), tip=lambda one: f"Trigger: {one.trigger}"),
    Column("Version", lambda one: one.version or DASH),
    Column("Result", lambda one: LOOKS[one.status][0], icon=lambda one: LOOKS[one.status][1:], wide=True),
]


class Mark(NamedTuple):
    icon: str
    tone: str
    title: str
    text: str
    remarks: str = ""


def check_marks(checks: Sequence[Check], tone: str) -> list[Mark]:
    """Convert checks to marks, using `tone` for those that fail."""
    looks = {True: ("check-circle", "accent"), False: ("warning-circle", tone)}
    return [Mark(*looks[check.ok], check.name, check.detail) for check in checks]


class Marks(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._shown: Sequence[Mark] = []
        self._grid = grid(GAP)
        self._grid.setColumnStretch(2, 1)
        self.setLayout(self._grid)

    def set(self, marks: Sequence[Mark]) -> None:
        if marks == self._shown:
            return
        self._shown, line = marks, 0
        clear(self._grid)
        for mark in marks:
            self._grid.addWidget(Glyph(mark.icon, mark.tone), line, 0, Qt.AlignmentFlag.AlignTop)
            self._grid.addWidget(Label(mark.title, "strong"), line, 1, Qt.AlignmentFlag.AlignTop)
            self._grid.addWidget(Label(mark.text, tone="muted", wrap=True), line, 2)
            if mark.remarks:
                self._grid.addWidget(Label(mark.remarks, "small", "warning", wrap=True), line + 1, 2)
            line += 1 + bool(mark.remarks)


def _step_mark(step: CycleStep, cycle: Cycle) -> Mark:
    looks = {"done": ("check-circle", "accent"), "skipped": ("minus-circle", "faint")}
    icon, tone = looks.get(step.outcome, LOOKS[cycle.status][1:])
    return Mark(icon, tone, _TITLES[step.name], step.reason, "\n".join(step.warnings))


class Cycles(QWidget):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self.table = RecordTable("Cycles", _COLUMNS, lambda one: one.cycle, "No cycle yet.")
        self.table.setMinimumHeight(110)
        self.table.setFixedWidth(400)
        self.table.picked.connect(self._show)
        self._steps, self._newest = Marks(), 0
        self._run = Button("Show the run", self._show_run, icon="graduation-cap")
        self._scores = Button("Show the benchmark", self._show_scores, icon="target")
        self._about = Label("Each cycle keeps its steps here, with what came of them and why.", tone="muted", wrap=True)
        detail = column(self._about, self._steps, row(self._run, self._scores, None), None)
        self._cut = Label(kind="small")
        self.setLayout(row(column(self.table, self._cut), (detail, 1), gap=PAD))

    def draw(self, cycles: Sequence[Cycle]) -> None:
        self.table.set_rows(cycles[:CYCLES_SHOWN])
        self._cut.say(f"The newest {CYCLES_SHOWN}." if len(cycles) > CYCLES_SHOWN else None)
        # An older cycle that the user has opened stays open.
        if cycles and (self.table.selected is None or self.table.selected.cycle == self._newest):
            self.table.select(cycles[0].cycle)
        self._newest = cycles[0].cycle if cycles else 0
        self._show()

    def _show(self) -> None:
        cycle = self.table.selected
        marks = [_step_mark(step, cycle) for step in cycle.steps] if cycle else []
        if cycle and cycle.next_step:
            marks.append(Mark(*LOOKS[cycle.status][1:], _TITLES[cycle.next_step], cycle.reason or "Under way."))
        self._steps.set(marks)
        self._about.setVisible(cycle is None)
        self._run.setVisible(bool(cycle and cycle.run))
        self._scores.setVisible(bool(cycle and cycle.verdict and cycle.verdict.has_suite))

    def _show_run(self) -> None:
        if cycle := self.table.selected:
            self._context.go("Training", cycle.run)

    def _show_scores(self) -> None:
        if cycle := self.table.selected:
            self._context.go("Releases", (cycle.archetype, "Benchmarks", cycle.version))
