"""The runs laid over the one that is shown, and the table of how their settings differ."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Run, differences

from ...bridge.store import WindowState
from ...observe import Observable, Value, watch
from ...theme import PAD, TIGHT
from ...widgets.basics import Button, Choice, Glyph, Label
from ...widgets.layout import clear, column, frame, row
from ...widgets.table import Column, RecordTable
from ...wording import DASH, joined, run_methods

MOST_OVERLAID = 5
Setting = tuple[str, list[Any]]


class RunComparison(Observable):
    """The runs being compared. It has the store follow their metrics."""

    def __init__(self, store: WindowState, shown: Value[int | None]) -> None:
        super().__init__()
        self._store, self._shown = store, shown
        self.others: list[int] = []
        shown.changed.connect(lambda: self._overlay([]))

    @property
    def runs(self) -> list[Run]:
        """Return the runs, with the one shown first."""
        return [run for number in (self._shown.value, *self.others) if (run := self._store.run(number))]

    def color(self, place: int) -> str | int:
        """Return a run's colour. Only the first has its archetype's, since most runs share an archetype."""
        runs = self.runs
        own = self._store.color(runs[0].archetype if runs else None)
        return own + place if isinstance(own, int) else place

    def add(self, run: int) -> None:
        self._overlay([*self.others, run])

    def remove(self, run: int) -> None:
        self._overlay([other for other in self.others if other != run])

    def _overlay(self, others: list[int]) -> None:
        self.others = others
        if self._shown.value is not None:
            self._store.follow([self._shown.value, *others])
        self.changed.emit()


class RunChoice(Choice):
    """Adds a run to the comparison."""

    def __init__(self, store: WindowState, comparison: RunComparison) -> None:
        super().__init__("Compare with", width=150)
        self._store, self._comparison = store, comparison
        self.activated.connect(self._add)
        # Each step of a run is a change to the runs.
        watch(self, self._draw, store.runs, rest=100, at_once=[comparison])

    def _draw(self) -> None:
        taken = [run.run for run in self._comparison.runs]
        runs = [run for run in self._store.runs.value if run.step and run.run not in taken]
        titles = [(joined(r.title, r.archetype, run_methods(r), r.dataset_name), r.run) for r in runs]
        self.offer([("Compare with…", None), *titles])
        self.setEnabled(bool(runs) and len(self._comparison.others) < MOST_OVERLAID)

    def _add(self) -> None:
        if (run := self.value) is not None:
            self.choose(None)
            self._comparison.add(run)


class Legend(QWidget):
    """The legend of compared runs, hidden while there is only one."""

    def __init__(self, comparison: RunComparison) -> None:
        super().__init__()
        self._comparison = comparison
        self._keys = row(gap=12)
        self.setLayout(row(self._keys, None))
        self.hide()
        comparison.changed.connect(self._draw)

    def _draw(self) -> None:
        comparison = self._comparison
        clear(self._keys)
        for place, run in enumerate(comparison.runs):
            key = row(Glyph("dot", comparison.color(place)), Label(run.title), gap=TIGHT)
            if place:
                remove = partial(comparison.remove, run.run)
                key.addWidget(Button("", remove, icon="x", kind="quiet", tip=f"Stop comparing with run {run.run}"))
            self._keys.addWidget(frame(key))
        self.setVisible(bool(comparison.others))


def written(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    if isinstance(value, str):
        return " ".join(value.split())
    if value in (None, [], {}):
        return DASH
    if isinstance(value, dict):
        return ", ".join(f"{key}={written(item)}" for key, item in value.items())
    if isinstance(value, list):
        return (" → " if isinstance(value[0], dict) else ", ").join(map(written, value))
    return str(value)


def _cell(place: int, setting: Setting) -> str:
    return written(setting[1][place])


class Differences(QWidget):
    def __init__(self, store: WindowState, comparison: RunComparison) -> None:
        super().__init__()
        self._comparison = comparison
        self._numbers: Sequence[int] = ()
        self.table: RecordTable[Setting] | None = None
        self._holder = column(margin=PAD // 2)
        self.setLayout(column(frame(self._holder, "card")))
        watch(self, self._draw, comparison, store.runs, pause_ms=100)

    def _draw(self) -> None:
        runs = self._comparison.runs
        if self.table is None or self._numbers != [run.run for run in runs]:
            self._numbers = [run.run for run in runs]
            each = (Column[Setting](f"Run {n}", partial(_cell, at), wide=True) for at, n in enumerate(self._numbers))
            columns = [Column[Setting]("Setting", lambda setting: setting[0]), *each]
            self.table = RecordTable("Differences", columns, lambda setting: setting[0], "Their settings are the same.")
            clear(self._holder)
            self._holder.addWidget(self.table)
        self.table.set_rows(list(differences(runs).items()))
