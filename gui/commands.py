"""Menu actions whose effect depends on the page in view. The menu holds the keys, and a page binds a callback."""

from collections.abc import Callable
from enum import Enum

from PySide6.QtCore import QEvent, QObject
from PySide6.QtGui import QAction, QKeySequence
from PySide6.QtWidgets import QWidget


class Command(Enum):
    """A command's keys, its title while nothing is bound, and its line in the list of shortcuts."""

    NEW = ("Ctrl+N", "New", "New chat, batch, archetype or run")
    IMPORT = ("Ctrl+O", "Import…", "Import data, archetypes or trajectories")
    SAVE = ("Ctrl+S", "Save", "Save the archetype")
    FIND = ("Ctrl+F", "Find", "Search chats, rows, trajectories, samples or models")
    RENAME = ("F2", "Rename", "Rename the conversation")
    BATCHES = ("Ctrl+B", "Batches", "From the chat to the batches, and back")
    START = ("Ctrl+Return", "Start", "Start the run, batch or traces")
    REGENERATE = ("Ctrl+R", "Regenerate the reply", "Regenerate the last reply")
    STOP = ("Esc", "Stop the reply", "Stop the reply, or give up an edit")

    def __init__(self, keys: str, title: str, purpose: str) -> None:
        self.keys, self.title, self.purpose = keys, title, purpose


class ActionBinding(QObject):
    """Binds `command` to a callback while `widget` is visible."""

    def __init__(self, widget: QWidget, command: Command, callback: Callable[[], object], title: str = "") -> None:
        super().__init__(widget)
        self._widget, self._command = widget, command
        self.callback, self.title = callback, title or command.title
        self._entry: CommandAction | None = None
        widget.installEventFilter(self)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        kind = event.type()
        if kind == QEvent.Type.Show and self._entry is None:
            bar = self._widget.window().layout()
            if (menus := bar and bar.menuBar()) and (entry := menus.findChild(CommandAction, self._command.name)):
                self._entry = entry
                entry.bindings.append(self)
                entry.refresh()
        elif kind == QEvent.Type.Hide and self._entry is not None:
            entry, self._entry = self._entry, None
            entry.bindings.remove(self)
            entry.refresh()
        return False


class CommandAction(QAction):
    """A command's menu action. It is disabled while unbound, which leaves its keys to the focused widget."""

    def __init__(self, menus: QWidget, command: Command, otherwise: tuple[str, Callable[[], object]] | None) -> None:
        super().__init__(menus)
        self._command, self._otherwise = command, otherwise
        self.bindings: list[ActionBinding] = []
        self.setObjectName(command.name)
        self.setShortcut(QKeySequence(command.keys))
        self.setWhatsThis(command.purpose)
        self.triggered.connect(self._act)
        self.refresh()

    def _chosen(self) -> tuple[str, Callable[[], object]] | None:
        return (self.bindings[-1].title, self.bindings[-1].callback) if self.bindings else self._otherwise

    def refresh(self) -> None:
        chosen = self._chosen()
        self.setText(chosen[0] if chosen else self._command.title)
        self.setEnabled(chosen is not None)

    def _act(self) -> None:
        if chosen := self._chosen():
            chosen[1]()
