"""The engine's logs, followed as they grow."""

import re
from collections import deque
from functools import partial

from PySide6.QtGui import QHideEvent, QShowEvent, QSyntaxHighlighter
from PySide6.QtWidgets import QWidget

from greenroom.core.client import LogTail
from greenroom.core.client.calls.diagnostics import log_on_disk
from greenroom.core.common.logs import FOLLOW_SECONDS, SKIPPED
from greenroom.core.common.units import plural

from ..context import Context
from ..observe import debounce
from ..theme import theme
from ..widgets.basics import Button, Choice, CodeView, check_box, line_edit, shortcut
from ..widgets.layout import Tail, row
from ..widgets.notices import Notice
from .help import Sheet

KEPT_LINES = 2000
_LOGS = (("Engine’s log", "engine"), ("Console", "console"), ("Previous engine’s console", "console.previous"))
_LEVEL = re.compile(r"\S+ \S+ (DEBUG|INFO|WARNING|ERROR|CRITICAL) ")
_TONES = {"WARNING": "warning", "ERROR": "danger", "CRITICAL": "danger"}


class _Levels(QSyntaxHighlighter):
    def highlightBlock(self, text: str) -> None:
        if (head := _LEVEL.match(text)) and head[1] in _TONES:
            self.setFormat(0, len(text), theme().color(_TONES[head[1]]))


class LogViewer(Sheet):
    def __init__(self, parent: QWidget, context: Context) -> None:
        super().__init__(parent, "Log", 980, 600)
        self._bridge, self._cursor = context.bridge, ""
        self._cut = False
        self._lines = deque[tuple[str, bool]](maxlen=KEPT_LINES)
        """Each with whether it tells of a problem, as the lines of a traceback do under their heading."""
        self._name, self._filter = Choice("Log", _LOGS, width=210), line_edit("Filter", "Filter")
        self._problems, self._follow = check_box("Warnings and errors"), check_box("Follow")
        self._follow.setChecked(True)
        self._view, self._notice = CodeView("Lines"), Notice(dismissable=False)
        self._view.setMaximumBlockCount(KEPT_LINES)
        self._tail = Tail(self._view.verticalScrollBar())
        theme().changed.connect(_Levels(self._view.document()).rehighlight)
        self._timer = debounce(self, round(FOLLOW_SECONDS * 1000), self._fetch)
        self._name.activated.connect(self._turn)
        self._filter.textChanged.connect(self._redraw)
        self._problems.toggled.connect(self._redraw)
        self._follow.toggled.connect(self._toggle_follow)
        tools = row(self._name, (self._filter, 1), self._problems, self._follow)
        copy = Button("Copy", self._copy_lines, icon="copy", tip="The selection, or else every line shown")
        self.fill([tools, self._notice, (self._view, 1)], copy)
        shortcut(self, "Ctrl+F", self._filter.setFocus)
        self._filter.setFocus()

    def showEvent(self, event: QShowEvent) -> None:
        self._fetch()

    def hideEvent(self, event: QHideEvent) -> None:
        self._halt()

    def _halt(self) -> None:
        self._timer.stop()
        self._bridge.forget(self)

    def _toggle_follow(self, following: bool) -> None:
        self._halt()
        if following:
            self._tail.following = True
            self._fetch()

    def _turn(self) -> None:
        self._cursor = ""
        self._lines.clear()
        self._problems.setEnabled(self._name.value == "engine")
        self._redraw()
        self._fetch()

    def _fetch(self) -> None:
        self._timer.stop()
        bridge, name, after = self._bridge, self._name.value, self._cursor
        if bridge.connected or bridge.remote:
            bridge.call(lambda c: c.log(name, lines=KEPT_LINES, after=after), self._arrived, self._failed, key=self)
        else:
            read = partial(log_on_disk, bridge.home, name, lines=KEPT_LINES, after=after)
            bridge.run(read, self._arrived, self._failed, key=self)

    def _arrived(self, tail: LogTail) -> None:
        link = self._bridge.link.value
        self._notice.say(None if link.client else f"The engine is not running. {link.cause}".strip(), "warning")
        fresh, problem = [], bool(self._lines) and self._lines[-1][1]
        for line in [SKIPPED] * (tail.skipped and bool(self._cursor)) + tail.lines:
            problem = head[1] in _TONES if (head := _LEVEL.match(line)) else problem
            fresh.append((line, problem))
        if not self._cursor:
            self._cut = False
        self._cut |= tail.skipped or len(self._lines) + len(fresh) > KEPT_LINES
        self._lines.extend(fresh)
        if fresh or not self._cursor:
            self.remark.setText(f"The last {len(self._lines):,} lines of {tail.path}" if self._cut else tail.path)
        self._cursor = tail.cursor
        self._append(fresh)
        self._wait()

    def _failed(self, message: str) -> None:
        hint = " On its machine, `greenroom logs` works without it." if self._bridge.remote else ""
        self._notice.error(message + hint * (not self._bridge.connected))
        self._wait()

    def _wait(self) -> None:
        if self._follow.isChecked():
            self._timer.start()

    def _redraw(self) -> None:
        self._view.clear()
        self._tail.following = True
        self._append(list(self._lines))

    def _append(self, lines: list[tuple[str, bool]]) -> None:
        wanted = self._filter.text().casefold()
        everything = not (self._problems.isChecked() and self._problems.isEnabled())
        if shown := [line for line, problem in lines if (everything or problem) and wanted in line.casefold()]:
            self._view.appendPlainText("\n".join(shown))
        self._view.setPlaceholderText("No line matches." if self._lines else "Nothing has been written here.")

    def _copy_lines(self) -> None:
        text = self._view.textCursor().selection().toPlainText() or self._view.toPlainText()
        self.copy(text, f"{plural(len(text.splitlines()), 'line')} as written. Help → Diagnostics removes secrets")
