"""An archetype's backends, in the order that they are tried."""

from functools import partial

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.schema.backends import LOCAL, BackendEntry

from ...context import Context
from ...observe import watch
from ...widgets.basics import Button, Choice, Label, line_edit
from ...widgets.layout import column, row
from ...widgets.table import Column, RecordTable
from ..dashboard.backends import STATE_TONES

_ABOUT = "The first that can answer does, and the reply says which. Servers are added on the Dashboard."


class BackendOrder(QWidget):
    edited = Signal()

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._store = context.store
        self._order = [BackendEntry(LOCAL)]
        columns: list[Column[BackendEntry]] = [
            Column("Backend", lambda entry: entry.backend),
            Column("Model", self._model_of, wide=True),
            Column("State", lambda entry: self._state(entry)[0], tone=lambda entry: self._state(entry)[1]),
        ]
        self.table = RecordTable("Backends in order", columns, str)
        # The order is the content, so it cannot be sorted.
        self.table.header().setSectionsClickable(False)
        self.table.picked.connect(self._enable)
        self._up = Button("", partial(self._move, -1), icon="arrow-up", kind="quiet", tip="Try it earlier")
        self._down = Button("", partial(self._move, 1), icon="arrow-down", kind="quiet", tip="Try it later")
        self._drop = Button("", self._drop_selected, icon="x", kind="quiet", tip="Take it off the list")
        self._backend, self._model = Choice("Backend to add"), line_edit("Its model", "Optional: one of its models")
        self._backend.setMinimumWidth(160)
        self._backend.activated.connect(self._enable)
        self._model.textEdited.connect(self._enable)
        self._add = Button("Add to the list", self._append, icon="plus")
        self._model.returnPressed.connect(self._add.click)
        adding = row(self._backend, (self._model, 1), self._add, self._up, self._down, self._drop)
        self.setLayout(column(Label(_ABOUT, "small", wrap=True), self.table, adding))
        watch(self, self._draw, self._store.status)

    @property
    def value(self) -> list[str]:
        return [str(entry) for entry in self._order]

    def set(self, order: list[str]) -> None:
        self._order = [BackendEntry.parse(entry) for entry in order]
        self._draw()

    def _model_of(self, entry: BackendEntry) -> str:
        backend = self._store.backend(entry.backend)
        if entry.model or not backend:
            return entry.model or ("The base model, with the version’s adapter" if entry.backend == LOCAL else "")
        return backend.model or ", ".join(backend.models) or "The one that the server has"

    def _state(self, entry: BackendEntry) -> tuple[str, str]:
        if backend := self._store.backend(entry.backend):
            return backend.state, STATE_TONES[backend.state]
        return ("", "muted") if entry.backend == LOCAL or not self._store.status.value else ("not set up", "danger")

    def _draw(self) -> None:
        self._backend.offer((name, name) for name in (*(backend.name for backend in self._store.backends()), LOCAL))
        self.table.set_rows(self._order)
        self.table.fit_rows(len(self._order))
        self._enable()

    def _candidate(self) -> BackendEntry:
        name = self._backend.value
        return BackendEntry(name, None if name == LOCAL else self._model.text().strip() or None)

    def _enable(self) -> None:
        selected = self.table.selected
        self._up.setEnabled(selected not in (None, self._order[0]))
        self._down.setEnabled(selected not in (None, self._order[-1]))
        self._drop.setEnabled(selected is not None and len(self._order) > 1)
        self._model.setEnabled(self._backend.value != LOCAL)
        self._add.setEnabled(self._candidate() not in self._order)

    def _arrange(self, order: list[BackendEntry], selected: BackendEntry | None) -> None:
        self._order = order
        self._draw()
        self.table.select(selected and str(selected))
        self._enable()
        self.edited.emit()

    def _append(self) -> None:
        entry = self._candidate()
        self._model.clear()
        self._arrange([*self._order, entry], entry)

    def _move(self, by: int) -> None:
        if entry := self.table.selected:
            others = [other for other in self._order if other != entry]
            others.insert(self._order.index(entry) + by, entry)
            self._arrange(others, entry)

    def _drop_selected(self) -> None:
        self._arrange([entry for entry in self._order if entry != self.table.selected], None)
