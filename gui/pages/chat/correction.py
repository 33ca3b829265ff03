"""The dialog in which the user says what a reply should have been."""

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Turn

from ...bridge.calls import Bridge
from ...widgets.basics import Button, Label, shortcut, text_edit
from ...widgets.dialog import Dialog
from ...widgets.layout import row

_PURPOSE = "Your wording is kept to train on. The conversation goes on from the reply as it was."


class CorrectionDialog(Dialog):
    def __init__(self, bridge: Bridge, parent: QWidget) -> None:
        super().__init__(parent, "Correct this reply", "Save")
        self._bridge = bridge
        self._place = (0, 0)
        self._text = text_edit("Correction", lines=12)
        self._withdraw = Button("Take the correction back", lambda: self._save(None), kind="quiet")
        self.fill(Label(_PURPOSE, tone="muted", wrap=True), self._text, row(self._withdraw, None))
        self.setMinimumWidth(620)
        shortcut(self, "Ctrl+Return", self.submit.click)

    def offer(self, conversation: int, turn: Turn) -> None:
        self._place = (conversation, turn.id or 0)
        self._text.setPlainText(turn.content if turn.correction is None else turn.correction)
        self._withdraw.setVisible(turn.correction is not None)
        self.notice.hide()
        self._text.setFocus()
        self.open()

    def proceed(self) -> None:
        self._save(self._text.toPlainText())

    def _save(self, text: str | None) -> None:
        conversation, turn = self._place
        self._bridge.call(
            lambda client: client.correct_reply(conversation, turn, text), lambda _: self.accept(), self.notice.error
        )
