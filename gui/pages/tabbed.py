"""A page of tabs, each a page of its own."""

from collections.abc import Callable, Mapping

from PySide6.QtWidgets import QTabWidget, QWidget

from ..context import Context
from ..theme import GAP, MARGIN
from ..widgets.basics import Label
from ..widgets.layout import column, frame, row
from .page import Page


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
