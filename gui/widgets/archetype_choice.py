"""Picks an archetype, each shown in its colour."""

from collections.abc import Callable
from typing import Any

from PySide6.QtCore import Signal
from PySide6.QtGui import QShowEvent

from ..bridge.data_inspection import DataInspection
from ..bridge.store import WindowState
from ..theme import theme
from .basics import Choice


class ArchetypeChoice(Choice):
    def __init__(self, store: WindowState) -> None:
        super().__init__("Archetype")
        self._store = store
        # At once, in view or not: other pages choose in it before they show it.
        store.archetypes.changed.connect(self._fill)
        theme().changed.connect(self._fill)
        self._fill()

    def _fill(self) -> None:
        archetypes = self._store.archetypes.value
        self.offer((archetype.name, archetype.name) for archetype in archetypes)
        for place, archetype in enumerate(archetypes):
            self.setItemIcon(place, theme().icon("dot", archetype.color))


class CurrentArchetype(ArchetypeChoice):
    """Shows and sets the archetype that all pages share."""

    followed = Signal(str)
    """It is about to take up an archetype that was chosen elsewhere."""

    def __init__(self, store: WindowState, is_busy: Callable[[], bool] = lambda: False) -> None:
        """A page that `is_busy` with its own archetype, as with a draft, keeps that when it comes into view."""
        super().__init__(store)
        self._is_busy = is_busy
        self.activated.connect(lambda: store.make_current(self.value))
        for source in (store.current, store.archetypes):
            source.changed.connect(self._follow_in_view)
        super().choose(store.current.value)

    def choose(self, value: Any) -> bool:
        if found := super().choose(value):
            self._store.make_current(value)
        return found

    def showEvent(self, event: QShowEvent) -> None:
        if self._is_busy():
            self._store.make_current(self.value)
        self._follow()

    def _follow_in_view(self) -> None:
        if self.isVisible():
            self._follow()

    def _follow(self) -> None:
        name = self._store.current.value
        if name != self.value and self._store.archetype(name) and self.currentIndex() >= 0:
            self.followed.emit(name)
            super().choose(name)


class TraineeChoice(ArchetypeChoice):
    """Selects the archetype that the data in view is meant for, and remembers the user's own choice."""

    def __init__(self, store: WindowState, inspection: DataInspection) -> None:
        super().__init__(store)
        self._inspection = inspection
        inspection.changed.connect(self._follow)
        store.current.changed.connect(self._take_current)
        self.activated.connect(self._remember)

    def showEvent(self, event: QShowEvent) -> None:
        self._follow()

    def _follow(self) -> None:
        if self._inspection.dataset:
            self.choose(self._store.trainee(self._inspection.dataset))

    def _take_current(self) -> None:
        if self.isVisible() and self.choose(self._store.current.value):
            self._remember()

    def _remember(self) -> None:
        if dataset := self._inspection.dataset:
            self._store.trainees[dataset.original or dataset.id] = self.value
        self._store.make_current(self.value)
