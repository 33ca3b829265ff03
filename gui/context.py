"""What every page is given."""

from collections.abc import Callable
from dataclasses import dataclass

from PySide6.QtCore import QSettings

from .bridge.calls import Bridge
from .bridge.store import WindowState
from .theme import theme


@dataclass(frozen=True)
class Context:
    bridge: Bridge
    store: WindowState
    preferences: QSettings
    go: Callable[[str, object], None]
    """Show the page of that name, and hand it a subject to open (or None)."""

    def choose_theme(self, mode: str) -> None:
        self.preferences.setValue("theme", mode)
        theme().choose(mode)
