"""The message box, with its sampling controls."""

from typing import Any

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QKeyEvent
from PySide6.QtWidgets import QPlainTextEdit

from ...bridge.store import WindowState
from ...widgets.basics import Button, Line
from ...widgets.layout import Card, column, row
from ...widgets.sampling import SamplingFields


class _Box(QPlainTextEdit):
    entered = Signal()
    recalled = Signal()
    """Up was pressed with nothing typed."""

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

    def __init__(self, store: WindowState) -> None:
        super().__init__()
        self.box = _Box()
        self.box.entered.connect(self.submit)
        self._sampling = SamplingFields(store, margin=(4, 4, 0, 4))
        self._toggle = Button("Sampling", icon="sliders-horizontal", kind="quiet")
        self._toggle.setCheckable(True)
        self._toggle.toggled.connect(self._sampling.setVisible)
        self._send = Button("Send", self.submit, icon="paper-plane-right-fill", kind="primary")
        self._stop = Button("Stop", self.stopped.emit, icon="stop-fill", tip="Stop this reply (Esc)")
        hint = Line("Enter sends · Shift+Enter starts a new line", "small")
        hint.setAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
        buttons = row(self._toggle, (hint, 1), self._send, self._stop, gap=12)
        self.setLayout(column(self.box, self._sampling, buttons, gap=4, margin=10))
        self._sampling.hide()
        self.set_busy(False)

    @property
    def options(self) -> dict[str, Any]:
        return self._sampling.options

    def set_busy(self, busy: bool) -> None:
        self._send.setVisible(not busy)
        self._stop.setVisible(busy)

    def check_options(self) -> bool:
        """Return whether the sampling fields are valid, and reveal them if not."""
        if not self._sampling.valid:
            self._toggle.setChecked(True)
        return self._sampling.valid

    def submit(self) -> None:
        if self.check_options() and self.box.toPlainText().strip() and self._stop.isHidden():
            self.box.setFocus()
            self.submitted.emit()
