"""The Releases page."""

from collections.abc import Callable
from functools import partial

from ...context import Context
from ...observe import Value
from ...widgets.archetype_choice import CurrentArchetype
from ...widgets.basics import Button
from ...widgets.layout import column
from ..page import NeedsArchetypes, Page, TabbedPage
from .automation.tab import AutomationTab
from .deployment import DeploymentTab
from .evaluation import BenchmarksTab
from .storage import StorageTab
from .versions import VersionsTab

TABS: dict[str, Callable[..., Page]] = {
    "Versions": VersionsTab,
    "Benchmarks": BenchmarksTab,
    "Deployment": DeploymentTab,
    "Automation": AutomationTab,
    "Storage": StorageTab,
}


class ReleasesPage(Page):
    """Opens an archetype's name, a tab's title, and perhaps a subject for that tab."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.who = CurrentArchetype(context.store)
        self.who.setMinimumWidth(220)
        self.name = Value[str | None](self.who.value)
        self.who.currentIndexChanged.connect(self._follow)
        context.store.archetypes.changed.connect(self._follow)
        self.name.changed.connect(lambda: self.who.choose(self.name.value))
        tabs = {title: partial(make, name=self.name) for title, make in TABS.items()}
        self.tabs = TabbedPage(context, "Releases", tabs, self.who)
        purpose = "See whether a new version beats the live one, deploy it, and roll it back."
        pull = Button("Pull from storage", self._open_storage)
        self._content = NeedsArchetypes(context, self.tabs, "rocket-launch", "Nothing to release yet", purpose, pull)
        self.setLayout(column(self._content))

    def _open_storage(self) -> None:
        self.tabs.open("Storage")
        self._content.show_anyway()

    def _follow(self) -> None:
        if self.name.value != self.who.value:
            self.name.set(self.who.value)

    def open(self, subject: object) -> None:
        if isinstance(subject, tuple):
            name, title, *inner = subject
            self.who.choose(name)
            self.tabs.open((title, inner[0] if inner else None))
