"""The base classes of pages: a plain one, one with tabs, and the placeholder for having no archetypes."""

from PySide6.QtWidgets import QStackedWidget, QWidget

from ..context import Context
from ..observe import watch
from ..widgets.basics import Button
from ..widgets.notices import Empty


class Page(QWidget):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context

    def open(self, subject: object) -> None:
        """Show what another page asked for. Each page says which subjects it knows."""


class NeedsArchetypes(QStackedWidget):
    """Shows `content`, or the way to a first archetype while there is none."""

    def __init__(self, context: Context, content: QWidget, icon: str, title: str, purpose: str, *more: Button) -> None:
        super().__init__()
        self._anyway = False
        self._store = context.store
        start = Button("Get started", lambda: context.go("Welcome", None), kind="primary")
        create = Button("Create an archetype", lambda: context.go("Archetypes", ""))
        self._waiting = Empty("hourglass", "Waiting for the engine", "This page fills in as soon as it answers.")
        self._empty, self._content = Empty(icon, title, purpose, start, create, *more), content
        for widget in (self._waiting, self._empty, content):
            self.addWidget(widget)
        watch(self, self._draw, self._store.archetypes, self._store.runs, self._store.conversations)

    def show_anyway(self) -> None:
        self._anyway = True
        self._draw()

    def _draw(self) -> None:
        store = self._store
        # Past runs and conversations outlive their archetypes.
        if self._anyway or store.archetypes.value or store.runs.value or store.conversations.value:
            self.setCurrentWidget(self._content)
        else:
            self.setCurrentWidget(self._empty if store.archetypes.known else self._waiting)
