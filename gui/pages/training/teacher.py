"""Picks the archetype, or the version of one, that a run distils."""

from greenroom.core.schema.names import BASE

from ...bridge.store import WindowState
from ...widgets.basics import Choice


class TeacherChoice(Choice):
    def __init__(self, store: WindowState) -> None:
        super().__init__("Teacher")
        self._store = store
        store.archetypes.changed.connect(self._refresh)
        self._refresh()

    def _refresh(self) -> None:
        self.set(self.value)

    def set(self, chosen: str | None) -> None:
        names = []
        for archetype in self._store.archetypes.value:
            versions = [version.version for version in reversed(archetype.versions)]
            names += [archetype.name, *(f"{archetype.name}@{one}" for one in (*versions, BASE) if versions)]
        # One that has gone stays chosen, so that the check says so.
        names += [chosen] if chosen and chosen not in names else []
        self.offer([("Choose a teacher", None), *((name, name) for name in names)])
        self.choose(chosen)
