"""The message box, with its attachments, its sampling controls and the context meter."""

from typing import Any, get_args

from PySide6.QtCore import QMimeData, Qt, Signal
from PySide6.QtGui import QKeyEvent, QTextCursor
from PySide6.QtWidgets import QPlainTextEdit

from greenroom.core.schema.chat import Thinking

from ...bridge.store import WindowState
from ...widgets.basics import Button, Choice, Line
from ...widgets.files import local_paths
from ...widgets.layout import Card, column, row
from ...widgets.notices import PATIENCE_MS, JobRow
from ...widgets.sampling import SamplingFields
from .attachments import AttachmentList
from .context_meter import ContextMeter
from .session import Session


class _Box(QPlainTextEdit):
    entered = Signal()
    recalled = Signal()
    """Up was pressed with nothing typed."""
    files_given = Signal(list)
    """Files were dropped or pasted."""

    def __init__(self) -> None:
        super().__init__(tabChangesFocus=True)
        self.setProperty("kind", "bare")
        self.setAccessibleName("Message")
        self.document().documentLayout().documentSizeChanged.connect(self._fit)
        self._fit()

    def _fit(self) -> None:
        # A plain document's height is counted in lines.
        lines = min(max(int(self.document().size().height()), 2), 8)
        self.setFixedHeight(lines * self.fontMetrics().lineSpacing() + 12)

    def canInsertFromMimeData(self, source: QMimeData) -> bool:
        return bool(local_paths(source)) or super().canInsertFromMimeData(source)

    def insertFromMimeData(self, source: QMimeData) -> None:
        if paths := local_paths(source):
            self.files_given.emit(paths)
        else:
            super().insertFromMimeData(source)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() == Qt.Key.Key_Up and self.document().isEmpty():
            self.recalled.emit()
        elif event.key() not in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            super().keyPressEvent(event)
        elif event.modifiers() & Qt.KeyboardModifier.ShiftModifier:
            self.insertPlainText("\n")
        else:
            self.entered.emit()


class Composer(Card):
    submitted = Signal()
    stopped = Signal()
    browsed = Signal()
    detached = Signal(int)

    def __init__(self, store: WindowState) -> None:
        super().__init__()
        self.box = _Box()
        self.box.entered.connect(self.submit)
        self._sampling = SamplingFields(store, margin=(4, 4, 0, 4), thinking=False)
        self._files, self._reading, self.meter = AttachmentList(self.detached.emit), JobRow(PATIENCE_MS), ContextMeter()
        self._has_files = False
        attach = Button("", self.browsed.emit, icon="paperclip", kind="quiet", tip="Attach files")
        levels = [(f"Thinking: {level}", level) for level in get_args(Thinking)]
        self._thinking = Choice("Thinking", [("Thinking: default", None), *levels], width=156)
        self._thinking.setToolTip("Whether, or how hard, a reasoning model thinks. The default is the archetype’s")
        self._toggle = Button("Sampling", icon="sliders-horizontal", kind="quiet")
        self._toggle.setCheckable(True)
        self._toggle.toggled.connect(self._sampling.setVisible)
        self._send = Button("Send", self.submit, icon="paper-plane-right-fill", kind="primary", tip="Send (Enter)")
        self._stop = Button("Stop", self.stopped.emit, icon="stop-fill", tip="Stop this reply (Esc)")
        hint = Line("Shift+Enter: new line", "small")
        hint.setAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
        buttons = row(attach, self._toggle, self._thinking, (hint, 1), self.meter, self._send, self._stop)
        self.setLayout(column(self._files, self._reading, self.box, self._sampling, buttons, gap=4, margin=10))
        self._sampling.hide()
        self._stop.hide()

    @property
    def options(self) -> dict[str, Any]:
        return self._sampling.options | {"thinking": self._thinking.value}

    def draw(self, session: Session) -> None:
        self._send.setVisible(session.pending is None)
        self._stop.setVisible(session.pending is not None)
        # A message must not leave without a file that is still being read.
        self._send.setEnabled(session.reading is None)
        self._has_files = bool(session.attachments)
        self._files.draw(session.attachments)
        if session.reading:
            self._reading.follow(session.reading)
        if self.box.toPlainText() != session.draft:
            self.box.setPlainText(session.draft)
            self.box.moveCursor(QTextCursor.MoveOperation.End)

    def check_options(self) -> bool:
        """Return whether the sampling fields are valid, and reveal them if not."""
        if not self._sampling.valid:
            self._toggle.setChecked(True)
        return self._sampling.valid

    def submit(self) -> None:
        ready = self._stop.isHidden() and self._send.isEnabled()
        if self.check_options() and ready and (self._has_files or self.box.toPlainText().strip()):
            self.box.setFocus()
            self.submitted.emit()
