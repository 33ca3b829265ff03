"""The Experience page."""

from collections.abc import Callable

from PySide6.QtWidgets import QTabWidget, QWidget

from ...context import Context
from ...theme import GAP, MARGIN
from ...widgets.basics import Label
from ...widgets.layout import column
from ..page import Page
from .environments import EnvironmentsTab
from .judging import JudgingTab
from .traces import TracesTab
from .trajectories import TrajectoriesTab

TABS: dict[str, Callable[[Context], Page]] = {
    "Trajectories": TrajectoriesTab,
    "Judge": JudgingTab,
    "Traces": TracesTab,
    "Environments": EnvironmentsTab,
}


class ExperiencePage(Page):
    """Opens a tab's title, or a title and a subject for that tab."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._built: dict[str, Page] = {}
        self._holders = {title: column(margin=(0, GAP + 4, 0, 0)) for title in TABS}
        self._tabs = QTabWidget()
        self._tabs.tabBar().setAccessibleName("Experience")
        for title, holder in self._holders.items():
            widget = QWidget()
            widget.setLayout(holder)
            self._tabs.addTab(widget, title)
        self._tabs.currentChanged.connect(self._build_current)
        self.setLayout(column(Label("Experience", "title"), (self._tabs, 1), margin=MARGIN))
        self._build_current()

    def tab(self, title: str) -> Page:
        """Built on first use, as the pages are."""
        if title not in self._built:
            self._built[title] = TABS[title](self.context)
            self._holders[title].addWidget(self._built[title])
        return self._built[title]

    def open(self, subject: object) -> None:
        title, inner = subject if isinstance(subject, tuple) else (subject, None)
        self._tabs.setCurrentIndex(list(TABS).index(str(title)))
        if inner is not None:
            self.tab(str(title)).open(inner)

    def _build_current(self) -> None:
        self.tab(list(TABS)[self._tabs.currentIndex()])
