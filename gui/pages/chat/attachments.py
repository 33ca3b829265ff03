"""Attached files: listed in the composer, and folded in the transcript."""

from collections.abc import Callable, Sequence
from functools import partial

from PySide6.QtCore import QSize
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Attachment

from ...theme import TIGHT
from ...widgets.basics import Button, CodeView, Glyph, Label, Line
from ...widgets.form import Fold
from ...widgets.layout import READING_WIDTH, Bounded, column, frame, row
from ...wording import first_lines, shortened
from .wrapping_columns import WrappingColumns

_CHIP_WIDTH, _LIST_HEIGHT, _TEXT_HEIGHT, _LONGEST_NAME = 260, 104, 220, 48


class AttachmentList(QWidget):
    """The files that the next message will take, each with a button that removes it."""

    def __init__(self, remove: Callable[[int], object]) -> None:
        super().__init__()
        self._remove = remove
        self._shown: Sequence[Attachment] = ()
        self._chips: list[QWidget] = []
        self._columns, self._warnings = WrappingColumns(_CHIP_WIDTH), Label(kind="small", tone="warning", wrap=True)
        self.setLayout(column(Bounded(column(self._columns), _LIST_HEIGHT), self._warnings, gap=TIGHT))
        self.hide()

    def draw(self, attachments: Sequence[Attachment]) -> None:
        if attachments is self._shown:
            return
        old, self._shown = self._chips, attachments
        self._chips = [self._chip(place, attachment) for place, attachment in enumerate(attachments)]
        self._columns.set_cells(self._chips)
        for chip in old:
            chip.hide()
            chip.deleteLater()
        self._warnings.say("\n".join(first_lines([line for one in attachments for line in one.warnings], 3)))
        self.setVisible(bool(attachments))

    def _chip(self, place: int, attachment: Attachment) -> QWidget:
        remove = Button("", partial(self._remove, place), icon="x", kind="quiet", tip=f"Remove {attachment.name}")
        parts = row(Glyph("file-text"), (Line(attachment.name), 1), Label(attachment.extent, "small"), remove)
        parts.setContentsMargins(8, 2, 2, 2)
        return frame(parts, "notice")


class _FileText(CodeView):
    """A file's text, which is laid out only once it is shown."""

    def __init__(self, attachment: Attachment) -> None:
        super().__init__(f"Text of {attachment.name}")
        self._text = attachment.text
        self.setFixedHeight(_TEXT_HEIGHT)

    def sizeHint(self) -> QSize:
        return QSize(READING_WIDTH, _TEXT_HEIGHT)

    def showEvent(self, event: QShowEvent) -> None:
        if self.document().isEmpty():
            self.setPlainText(self._text)
        super().showEvent(event)


def folded(attachment: Attachment) -> Fold:
    fold = Fold(shortened(attachment.name, _LONGEST_NAME), column(_FileText(attachment)))
    fold.summary.setText(attachment.extent)
    return fold
