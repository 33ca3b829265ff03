"""Picks an archetype, each shown in its colour."""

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


class TraineeChoice(ArchetypeChoice):
    """Selects the archetype that the data in view is meant for, and remembers the user's own choice."""

    def __init__(self, store: WindowState, inspection: DataInspection) -> None:
        super().__init__(store)
        self._inspection = inspection
        inspection.changed.connect(self._follow)
        self.activated.connect(self._remember)

    def showEvent(self, event: QShowEvent) -> None:
        self._follow()

    def _follow(self) -> None:
        if self._inspection.dataset:
            self.choose(self._store.trainee(self._inspection.dataset))

    def _remember(self) -> None:
        if dataset := self._inspection.dataset:
            self._store.trainees |= dict.fromkeys((dataset.original or dataset.id, None), self.value)
