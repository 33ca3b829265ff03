"""The Experience page."""

from collections.abc import Callable

from ...context import Context
from ..page import Page, TabbedPage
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


class ExperiencePage(TabbedPage):
    def __init__(self, context: Context) -> None:
        super().__init__(context, "Experience", TABS)
