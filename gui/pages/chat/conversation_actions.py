"""Renaming, exporting and deleting the conversation in view, and correcting its replies."""

from collections.abc import Callable
from functools import partial

from PySide6.QtWidgets import QInputDialog, QLineEdit, QMenu, QWidget

from greenroom.core.client import Client, Conversation, Turn

from ...bridge.calls import Bridge
from ...context import Context
from ...widgets.basics import Button, Label, shortcut, text_edit
from ...widgets.dialog import Dialog
from ...widgets.files import FileDialogs, file_stem, tell_written
from ...widgets.layout import row
from ...widgets.notices import Notice, ask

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
        save = partial(Client.correct_reply, conversation=conversation, turn=turn, text=text)
        self._bridge.call(save, lambda _: self.accept(), self.notice.error)


_FORMATS = {"markdown": ("Markdown", "md"), "jsonl": ("JSON Lines", "jsonl")}


class ConversationActions:
    def __init__(self, context: Context, parent: QWidget, notice: Notice, deleted: Callable[[], None]) -> None:
        self._context, self._parent, self._notice, self._deleted = context, parent, notice, deleted
        self._conversation: int | None = None
        self.export = Button("", icon="export", kind="quiet", tip="Export")
        self.rename = Button("", self._ask_title, icon="pencil-simple", kind="quiet", tip="Rename conversation")
        self.delete = Button("", self._ask_delete, icon="trash", kind="quiet", tip="Delete conversation")
        menu = QMenu(self.export)
        self._of_this_one = [
            menu.addAction(f"This conversation as {name}…", partial(self._export, form, every=False))
            for form, (name, _) in _FORMATS.items()
        ]
        menu.addSeparator()
        for form, (name, _) in _FORMATS.items():
            menu.addAction(f"All conversations as {name}…", partial(self._export, form, every=True))
        self.export.setMenu(menu)

    def offer(self, conversation: int | None) -> None:
        """Enable the actions for a conversation, or disable them for None."""
        self._conversation = conversation
        for button in (self.rename, self.delete):
            button.setEnabled(conversation is not None)
        for action in self._of_this_one:
            action.setEnabled(conversation is not None)

    def _current(self) -> Conversation | None:
        return next((item for item in self._context.store.conversations.value if item.id == self._conversation), None)

    def _export(self, form: str, *, every: bool) -> None:
        current = None if every else self._current()
        if not (every or current):
            return
        name = f"{file_stem(current.title, 'conversation') if current else 'conversations'}.{_FORMATS[form][1]}"
        if path := FileDialogs(self._parent, self._context.preferences).new_file("Export to", name):
            chosen = [current.id] if current else None
            export = partial(Client.export_conversations, out=path, conversations=chosen, format=form)
            written = partial(tell_written, self._notice, "conversation", path)
            self._context.bridge.call(export, written, self._notice.error)

    def _ask_title(self) -> None:
        if conversation := self._current():
            dialog = QInputDialog(self._parent)
            dialog.setWindowTitle("Rename conversation")
            dialog.setLabelText("Title")
            dialog.setTextValue(conversation.title)
            dialog.resize(420, 0)
            for edit in dialog.findChildren(QLineEdit):
                edit.setAccessibleName("Title")
            dialog.textValueSelected.connect(partial(self._retitle, conversation.id))
            dialog.finished.connect(dialog.deleteLater)
            dialog.open()

    def _retitle(self, conversation: int, title: str) -> None:
        self._context.bridge.call(lambda client: client.rename_conversation(conversation, title))

    def _ask_delete(self) -> None:
        if conversation := self._current():
            work = partial(Client.delete_conversation, conversation=conversation.id)
            delete = partial(self._context.bridge.call, work, lambda _: self._deleted())
            detail = "Its messages, and your feedback on them, cannot be brought back."
            ask(self._parent, f"Delete “{conversation.title}”?", detail, {"Delete": delete})
