"""The table of the current archetype's runs: their names, the settings that differ, and their scores."""

from functools import partial

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Recipe, Run, differences

from ...context import Context
from ...observe import Observable, watch
from ...theme import MARGIN
from ...widgets.archetype_choice import CurrentArchetype
from ...widgets.basics import Label, Line
from ...widgets.layout import card, clear, column, row
from ...widgets.table import Column, RecordTable
from ...wording import DASH, shortened
from .comparison import written

_CHOSEN_BY_THE_RUN = {
    "eval_steps",
    "sample_steps",
    "early_stopping_patience",
    "validation_split",
    "optim",
    "truncation",
}
"""Keys that follow from the others, unless a name says that they were tried."""


def _setting(values: dict[int, object], run: Run) -> str:
    return shortened(written(values.get(run.run)), 28)


def _figure(values: dict[int, object], run: Run) -> float | None:
    return value if isinstance(value := values.get(run.run), int | float) else None


class RunTable(QWidget):
    opened = Signal(int)

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._store, self._chosen = context.store, Observable()
        self._keys: list[str] | None = None
        self._values: dict[str, dict[int, object]] = {}
        self.who, self._holder = CurrentArchetype(context.store), column()
        self.who.setMinimumWidth(200)
        self.who.currentIndexChanged.connect(self._chosen.changed)
        self.table: RecordTable[Run] | None = None
        hint = Line("Click a heading to sort. Double-click a run to open it.", "small")
        self.setLayout(
            column(
                row(Label("All runs", "title"), None, self.who),
                (card((self._holder, 1), hint), 1),
                gap=12,
                margin=MARGIN,
            )
        )
        watch(self, self._draw, context.store.runs, pause_ms=200, rest=50, at_once=[self._chosen])

    def _draw(self) -> None:
        own = self._store.archetype(self.who.value)
        # Runs outlive their archetype, whose name another may have by now.
        runs = [
            run
            for run in self._store.runs.value
            if own and run.archetype == own.name and run.created_at >= own.created_at
        ]
        # A queued run's automatic keys are not chosen yet.
        begun, names = [run for run in runs if run.step or run.sweep], " ".join(run.name for run in runs)
        found = differences([run for run in runs if run.step]) | differences([run for run in runs if not run.step])
        keys = [key for key in found if key in (*Recipe.model_fields, "base", "quantization", "data")]
        keys = [key for key in keys if key not in _CHOSEN_BY_THE_RUN or key in names]
        for key in keys:
            self._values.setdefault(key, {}).update({run.run: _value(run, key) for run in begun or runs})
        if self.table is None or keys != self._keys:
            self._keys = keys
            self.table = RecordTable(
                "All runs", self._columns(keys), lambda run: run.run, "It has not been trained yet."
            )
            self.table.activated.connect(self._open)
            clear(self._holder)
            self._holder.addWidget(self.table)
        self.table.set_rows(runs)

    def _columns(self, keys: list[str]) -> list[Column[Run]]:
        settings = []
        for key in keys:
            values = self._values[key]
            is_number = all(isinstance(value, int | float | None) for value in values.values())
            settings.append(Column(key, partial(_setting, values), partial(_figure, values) if is_number else None))
        return [
            Column("Run", lambda run: str(run.run), figure=lambda run: run.run),
            Column("Name", lambda run: shortened(run.name, 30), tip=lambda run: run.title),
            Column("Score", lambda run: run.shown(run.score) or DASH, figure=lambda run: run.score),
            Column("Steps", lambda run: f"{run.step:,}", figure=lambda run: run.step),
            Column("Result", lambda run: run.version or run.state),
            *settings,
        ]

    def _open(self) -> None:
        if self.table and (run := self.table.selected):
            self.opened.emit(run.run)


def _value(run: Run, key: str) -> object:
    return run.dataset_name if key == "data" else getattr(run.recipe if key in Recipe.model_fields else run, key)
