"""The dialog that edits one row: its texts in plain fields, or all of it as JSON."""

import json
from collections.abc import Callable

from PySide6.QtCore import QSignalBlocker
from PySide6.QtGui import QTextOption
from PySide6.QtWidgets import QPlainTextEdit, QTabWidget, QWidget

from greenroom.core.client import DataReport, RowDetail
from greenroom.core.schema.data import MODEL_WRITTEN, Content

from ...theme import GAP, PAD, theme
from ...widgets.basics import Label, shortcut, text_edit
from ...widgets.dialog import Dialog
from ...widgets.form import captioned
from ...widgets.layout import clear, column, frame, scrolling
from ...widgets.notices import Notice
from .content import Passage, as_json, draft, other_fields, passages

_TEXT, _JSON = range(2)
LINE_CHARACTERS = 90
MOST_LINES = 9
WORD_WRAPPED_CHARACTERS = 20_000


def _fill(edit: QPlainTextEdit, text: str) -> None:
    # Looking for a word's end takes Qt quadratic time: most of a minute for a million characters without a space.
    long, modes = len(text) > WORD_WRAPPED_CHARACTERS, QTextOption.WrapMode
    edit.clear()
    edit.setWordWrapMode(modes.WrapAnywhere if long else modes.WrapAtWordBoundaryOrAnywhere)
    edit.setPlainText(text)


def _typed(edit: QPlainTextEdit) -> str:
    # toPlainText would turn no-break spaces into ordinary ones.
    return edit.document().toRawText().replace("\u2029", "\n")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


class RowEditor(Dialog):
    """Edits one row. It stays open after calling `save`, until it is accepted or refused."""

    def __init__(self, parent: QWidget, save: Callable[[int, Content], None]) -> None:
        super().__init__(parent, "Edit a row", "Save row")
        self._save, self._index = save, 0
        self._content: Content = {}
        self._kept: Content = {}
        """A model-written row's mark and group, which are not the user's to edit."""
        self._fields: list[tuple[Passage, QPlainTextEdit, str]] = []
        self._reason, self._source = Notice(dismissable=False), text_edit("The record in the file")
        self._source.setReadOnly(True)
        self._record = frame(captioned(self._source.accessibleName(), self._source))
        self._form, self._rest = column(gap=PAD), Label(kind="small", wrap=True)
        self._json = QPlainTextEdit(tabChangesFocus=True)
        self._json.setAccessibleName("The row as JSON")
        for edit in (self._source, self._json):
            edit.setFont(theme().code_font())
        self.tabs = QTabWidget()
        self.tabs.tabBar().setAccessibleName("Ways to edit")
        inset = (0, PAD, 0, 0)
        self.tabs.addTab(frame(column(scrolling(column(self._form, None)), self._rest, gap=GAP, margin=inset)), "Text")
        self.tabs.addTab(frame(column(self._json, margin=inset)), "JSON")
        self.tabs.currentChanged.connect(self._turned)
        self.fill(self._reason, self._record, (self.tabs, 1))
        self.resize(720, 600)
        shortcut(self, "Ctrl+Return", self.submit.click)

    def edit(self, detail: RowDetail, columns: list[str], report: DataReport) -> None:
        self._index, self._content = detail.index, detail.content or draft(detail.source, columns, report)
        kept = (MODEL_WRITTEN, "group") if MODEL_WRITTEN in self._content else ()
        self._kept = {key: self._content.pop(key) for key in kept if key in self._content}
        self.title.setText(f"{'Edit' if detail.content else 'Fix'} row {detail.row:,}")
        told = f"Skipped because {detail.reason}." if detail.state == "skipped" else None
        self._reason.say("This row is excluded. Saving brings it back." if detail.state == "excluded" else told)
        self._source.setPlainText(detail.source)
        self._record.setVisible(bool(detail.source))
        self.submit.setEnabled(True)
        self._switch_to(_TEXT)
        self._write(_TEXT)
        self.open()
        if self._fields:
            self._fields[0][1].setFocus()

    def refuse(self, message: str) -> None:
        self.submit.setEnabled(True)
        self.notice.error(message)

    def proceed(self) -> None:
        if self._read(self.tabs.currentIndex()):
            self.submit.setEnabled(False)
            self._save(self._index, self._content | self._kept)

    def _switch_to(self, tab: int) -> None:
        with QSignalBlocker(self.tabs):
            self.tabs.setCurrentIndex(tab)

    def _turned(self, tab: int) -> None:
        if self._read(_JSON if tab == _TEXT else _TEXT):
            self._write(tab)
        else:
            self._switch_to(_JSON)

    def _read(self, tab: int) -> bool:
        if tab == _TEXT:
            for passage, edit, shown in self._fields:
                # Qt changes line ends, so a text that was not typed in is left exactly as it is.
                if _typed(edit) != shown:
                    passage.holder[passage.key] = _typed(edit)
            return True
        try:
            content = json.loads(_typed(self._json), parse_constant=_refuse_constant)
            if not isinstance(content, dict):
                raise ValueError("a row is one object, in { and }")
        except (ValueError, RecursionError) as error:
            self.notice.error(f"This is not a row in JSON: {error}. Correct it.")
            return False
        self._content = content
        return True

    def _write(self, tab: int) -> None:
        self.notice.hide()
        if tab == _JSON:
            _fill(self._json, as_json(self._content))
            return
        clear(self._form)
        self._fields = []
        for passage in passages(self._content):
            lines = sum(len(line) // LINE_CHARACTERS + 1 for line in passage.text.split("\n"))
            edit = text_edit(passage.title, lines=min(lines + 1, MOST_LINES))
            _fill(edit, passage.text)
            self._form.addWidget(frame(captioned(passage.title, edit)))
            self.setTabOrder(self._fields[-1][1] if self._fields else self.tabs, edit)
            self._fields.append((passage, edit, _typed(edit)))
        rest = other_fields(self._content)
        self._rest.say(f"The JSON tab has the rest of this row: {', '.join(rest)}." if rest else None)
