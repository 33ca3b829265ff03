"""The help windows: About, the keyboard shortcuts and the diagnostics."""

import platform
from functools import partial

from PySide6.QtCore import Qt, qVersion
from PySide6.QtGui import QGuiApplication, QKeySequence, QShowEvent
from PySide6.QtWidgets import QDialog, QMenu, QMenuBar, QVBoxLayout, QWidget

from greenroom.core.client import Client, Diagnostics
from greenroom.core.client.calls.diagnostics import diagnostics_on_disk
from greenroom.core.common.diagnostics import libraries
from greenroom.core.common.version import VERSION

from ..context import Context
from ..theme import MARGIN, PAD, TIGHT
from ..widgets.basics import Button, CodeView, Label, logo
from ..widgets.layout import Item, column, row, scrolling
from ..widgets.notices import Notice


class Sheet(QDialog):
    """A modeless dialog with something to read, a remark line and a Close button."""

    def __init__(self, parent: QWidget, title: str, width: int, height: int) -> None:
        super().__init__(parent)
        self.setWindowTitle(title)
        self.resize(width, height)
        self.remark = Label(kind="small", wrap=True)

    def fill(self, body: list[Item], *buttons: Button) -> None:
        foot = row((self.remark, 1), Button("Close", self.close), *buttons)
        self.setLayout(column(*body, foot, gap=PAD, margin=MARGIN))

    def copy(self, text: str, what: str) -> None:
        QGuiApplication.clipboard().setText(text)
        self.remark.setText(f"Copied {what}.")


_LICENCE = (
    "Free software under the Apache License 2.0, with no warranty. The window uses Qt through PySide6 (LGPL 3.0) and "
    "Phosphor’s icons (MIT). The libraries below, and the models that you download, have licences of their own."
)


class About(Sheet):
    def __init__(self, parent: QWidget, context: Context) -> None:
        super().__init__(parent, "About Greenroom", 520, 520)
        purpose = Label("Serves and trains specialised language models.", tone="muted", wrap=True)
        head = row(logo(52), (column(Label(f"Greenroom {VERSION}", "title"), purpose, gap=2), 1), gap=PAD)
        versions, view = {"Python": platform.python_version(), "Qt": qVersion(), **libraries()}, CodeView("Libraries")
        width = max(map(len, versions))
        view.setPlainText("\n".join(f"{name:{width}}  {version}" for name, version in versions.items()))
        self.fill([head, Label(_LICENCE, wrap=True), (view, 1)])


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


_ABOUT = (
    "A report to pass on when something is wrong. Tokens, keys, passwords, the queries of links and your user folder "
    "are removed. The log may still name your files and archetypes, or quote data, so read it first."
)


class DiagnosticsDialog(Sheet):
    def __init__(self, parent: QWidget, context: Context) -> None:
        super().__init__(parent, "Diagnostics", 860, 620)
        self._bridge = context.bridge
        self._view, self._notice = CodeView("Report"), Notice(dismissable=False)
        self._copy = Button("Copy", self._copy_report, icon="copy", kind="primary")
        self.fill([Label(_ABOUT, tone="muted", wrap=True), self._notice, (self._view, 1)], self._copy)

    def showEvent(self, event: QShowEvent) -> None:
        if event.spontaneous():
            return
        self._view.clear()
        self.remark.clear()
        self._copy.setEnabled(False)
        self._notice.say("Gathering…")
        # First without the checks, which take seconds, and which an engine in trouble may not survive.
        self._bridge.call(partial(Client.diagnostics, checks=False), self._add_checks, self._from_disk, key=self)

    def _add_checks(self, report: Diagnostics) -> None:
        self._show(report)
        self._notice.say("Running the set-up checks. They are added when they finish.")
        self._bridge.call(Client.diagnostics, self._show, self._notice.error, key=self)

    def _from_disk(self, message: str) -> None:
        gather = partial(diagnostics_on_disk, self._bridge.home, self._bridge.link.value.cause or message)
        self._bridge.run(gather, self._show, self._notice.error, key=self)

    def _show(self, report: Diagnostics) -> None:
        bar = self._view.verticalScrollBar()
        place = bar.value()
        self._view.setPlainText(report.text)
        bar.setValue(place)
        self._copy.setEnabled(True)
        self._notice.hide()

    def _copy_report(self) -> None:
        self.copy(self._view.toPlainText(), "the report")
