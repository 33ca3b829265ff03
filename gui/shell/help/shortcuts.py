"""The list of shortcuts, read from the menus so that it cannot fall behind them."""

from PySide6.QtCore import Qt
from PySide6.QtGui import QKeySequence
from PySide6.QtWidgets import QMenu, QMenuBar, QVBoxLayout

from ...context import Context
from ...theme import MARGIN, PAD, TIGHT
from ...widgets.basics import Label
from ...widgets.layout import column, row, scrolling
from .sheet import Sheet

# Keys that a widget hears itself while it has the focus.
_IN_PLACE = {
    "The message box": {"Return": "Send", "Shift+Return": "Start a new line", "Up": "Edit the last message"},
    "Data’s rows": {"Return": "Edit the row", "Del": "Exclude the selected rows"},
    "A plot, reached with Tab": {"Left, Right": "Read off values", "+, -": "Zoom", "0": "Show all steps"},
    "A dialog": {"Ctrl+Return": "Save a row or a correction", "Esc": "Close"},
}


def _keys_in(menu: QMenu) -> dict[str, str]:
    return {
        entry.shortcut().toString(): entry.whatsThis() or entry.text()
        for entry in menu.actions()
        if not entry.shortcut().isEmpty() and entry.shortcutContext() != Qt.ShortcutContext.WidgetShortcut
    }


def _groups(groups: dict[str, dict[str, str]]) -> QVBoxLayout:
    body = column(gap=PAD)
    for title, keys in groups.items():
        lines = column(Label(title, "heading"), gap=TIGHT)
        for key, purpose in keys.items():
            name = Label(QKeySequence(key).toString(QKeySequence.SequenceFormat.NativeText), "strong", width=96)
            lines.addLayout(row(name, (Label(purpose, tone="muted"), 1)))
        body.addLayout(lines)
    body.addStretch(1)
    return body


class ShortcutList(Sheet):
    def __init__(self, menus: QMenuBar, context: Context) -> None:
        super().__init__(menus, "Keyboard shortcuts", 820, 660)
        found = menus.findChildren(QMenu, options=Qt.FindChildOption.FindDirectChildrenOnly)
        groups = [(menu.title().replace("&", ""), keys) for menu in found if (keys := _keys_in(menu))]
        left, right = dict(groups[:3]), dict(groups[3:]) | _IN_PLACE
        self.fill([(scrolling(row((_groups(left), 1), (_groups(right), 1), gap=MARGIN)), 1)])
