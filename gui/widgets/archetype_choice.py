"""Picks an archetype, each shown in its colour."""

from ..bridge.store import Store
from ..theme import theme
from .basics import Choice


class ArchetypeChoice(Choice):
    def __init__(self, store: Store) -> None:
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
