"""The log of the run that is shown."""

from PySide6.QtGui import QTextCursor
from PySide6.QtWidgets import QPlainTextEdit

from ...bridge.run_metrics import RunMetrics
from ...bridge.store import WindowState
from ...observe import Value, watch
from ...theme import theme
from ...widgets.layout import Tail
from ...wording import clock

LOG_LINES = 5000


class RunLog(QPlainTextEdit):
    def __init__(self, store: WindowState, shown: Value[int | None]) -> None:
        super().__init__(readOnly=True, maximumBlockCount=LOG_LINES)
        self._store, self._shown = store, shown
        self._logged: tuple[RunMetrics | None, int] = (None, 0)
        self.setProperty("kind", "bare")
        self.setAccessibleName("Log")
        self.setFont(theme().code_font())
        self._tail = Tail(self.verticalScrollBar())
        watch(self, self._draw, store.traces, pause_ms=100)

    def _draw(self) -> None:
        trace = self._store.trace(self._shown.value)
        source, written = self._logged
        if source is not trace:
            self.clear()
            written, self._tail.following = 0, True
        lines = trace.log if trace else []
        if fresh := lines[written:][-LOG_LINES:]:
            self.appendPlainText("\n".join(f"{clock(line.time)}  {line.text}" for line in fresh))
            if len(lines) > LOG_LINES:
                self._note_cut(len(lines) - LOG_LINES + 1)
        self._logged = (trace, len(lines))

    def _note_cut(self, count: int) -> None:
        first = QTextCursor(self.document())
        first.movePosition(QTextCursor.MoveOperation.EndOfBlock, QTextCursor.MoveMode.KeepAnchor)
        first.insertText(f"{count:,} earlier lines are not shown.")
