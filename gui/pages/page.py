"""The base classes of pages: a plain one, one with tabs, and the placeholder for having no archetypes."""

from collections.abc import Callable, Mapping
from pathlib import Path

from PySide6.QtWidgets import QStackedWidget, QTabWidget, QWidget

from ..context import Context
from ..observe import watch
from ..theme import GAP, MARGIN
from ..widgets.basics import Button, Label
from ..widgets.layout import column, frame, row
from ..widgets.notices import Empty


class Page(QWidget):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context

    def open(self, subject: object) -> None:
        """Show what another page asked for. Each page says which subjects it knows."""

    def drop_handler(self) -> Callable[[list[Path]], None] | None:
        """Return what takes the files that are dropped on the window now, or None to have them imported."""
        return None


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


class TabbedPage(Page):
    """Opens a tab's title, or a title and a subject for that tab."""

    def __init__(
        self, context: Context, name: str, tabs: Mapping[str, Callable[[Context], Page]], *beside_title: QWidget
    ) -> None:
        super().__init__(context)
        self._makers = tabs
        self._built: dict[str, Page] = {}
        self._holders = {title: column(margin=(0, GAP + 4, 0, 0)) for title in tabs}
        self._tabs = QTabWidget()
        self._tabs.tabBar().setAccessibleName(name)
        for title, holder in self._holders.items():
            self._tabs.addTab(frame(holder), title)
        self._tabs.currentChanged.connect(self._build_current)
        self.setLayout(column(row(Label(name, "title"), None, *beside_title), (self._tabs, 1), margin=MARGIN))
        self._build_current()

    def tab(self, title: str) -> Page:
        """Return a tab, building it on first use."""
        if title not in self._built:
            self._built[title] = self._makers[title](self.context)
            self._holders[title].addWidget(self._built[title])
        return self._built[title]

    def open(self, subject: object) -> None:
        title, inner = subject if isinstance(subject, tuple) else (subject, None)
        self._tabs.setCurrentIndex(list(self._makers).index(str(title)))
        if inner is not None:
            self.tab(str(title)).open(inner)

    def _build_current(self) -> None:
        self.tab(list(self._makers)[self._tabs.currentIndex()])
