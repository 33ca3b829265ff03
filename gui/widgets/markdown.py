"""Markdown from a model: no raw HTML, no images, no files."""

import math
import re

from PySide6.QtCore import Qt, QUrl
from PySide6.QtGui import (
    QDesktopServices,
    QResizeEvent,
    QTextBlock,
    QTextCharFormat,
    QTextCursor,
    QTextDocument,
    QTextFormat,
    QTextTable,
    QWheelEvent,
)
from PySide6.QtWidgets import QTextBrowser

from ..observe import watch
from ..theme import theme
from ..wording import tooltip

_FEATURES = QTextDocument.MarkdownFeature.MarkdownDialectGitHub | QTextDocument.MarkdownFeature.MarkdownNoHTML
_FENCED = re.compile(r"(^ *```.*?(?:^ *```|\Z))", re.DOTALL | re.MULTILINE)
_Property = QTextFormat.Property


def _keep_line_breaks(text: str) -> str:
    """Models mean their line breaks, where Markdown would join the lines."""
    parts = _FENCED.split(text)
    parts[::2] = [re.sub(r"(?<=\S)\n(?=.)", "  \n", part) for part in parts[::2]]
    return "".join(parts)


def _is_code(block: QTextBlock) -> bool:
    return block.isValid() and block.blockFormat().hasProperty(_Property.BlockCodeLanguage)


def _restyle(block: QTextBlock) -> None:
    look, cursor, shape = theme(), QTextCursor(block), block.blockFormat()
    if _is_code(block):
        shape.setBackground(look.color("track"))
        shape.setNonBreakableLines(False)
        shape.setTopMargin(0 if _is_code(block.previous()) else 6)
        shape.setBottomMargin(0 if _is_code(block.next()) else 6)
    else:
        shape.setLineHeight(3, shape.LineHeightTypes.LineDistanceHeight.value)
    cursor.setBlockFormat(shape)
    pieces = [
        (block.position() + piece.start, piece.length, QTextCharFormat(piece.format)) for piece in block.textFormats()
    ]
    # Backwards, since replacing an image moves what follows it.
    for start, length, style in reversed(pieces):
        cursor.setPosition(start)
        cursor.setPosition(start + length, QTextCursor.MoveMode.KeepAnchor)
        if style.isImageFormat():
            cursor.insertText(f"[image: {style.stringProperty(_Property.ImageAltText)}]", QTextCharFormat())
            continue
        if style.isAnchor():
            style.setForeground(look.color("accent"))
            style.setToolTip(tooltip(style.anchorHref()))
        if _is_code(block) or style.fontFixedPitch():
            style.setFont(look.code_font())
        if shape.headingLevel():
            style.setProperty(_Property.FontSizeAdjustment, 1 if shape.headingLevel() <= 2 else 0)
        cursor.setCharFormat(style)


class Markdown(QTextBrowser):
    """As tall as its text."""

    def __init__(self, name: str) -> None:
        super().__init__(openLinks=False)
        self._source = ""
        self.setAccessibleName(name)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.anchorClicked.connect(self._open)
        watch(self, self._build, theme())

    def set_text(self, text: str) -> None:
        if text != self._source:
            self._source = text
            self._build()

    def _build(self) -> None:
        # Built apart from the view: Qt reads an image's file as soon as it lays the image out.
        document = QTextDocument(self, undoRedoEnabled=False, documentMargin=0, indentWidth=22)
        document.setDefaultFont(theme().font("heading"))
        document.setMarkdown(_keep_line_breaks(self._source), _FEATURES)
        for number in range(document.blockCount()):
            _restyle(document.findBlockByNumber(number))
        for table in document.rootFrame().childFrames():
            if isinstance(table, QTextTable):
                shape = table.format()
                shape.setBorderBrush(theme().color("outline"))
                shape.setBorderCollapse(True)
                shape.setCellPadding(5)
                table.setFormat(shape)
        old = self.document()
        ours = old.parent() is self
        self.setDocument(document)
        if ours:
            old.deleteLater()
        self._fit()

    def _fit(self) -> None:
        self.document().setTextWidth(self.viewport().width())
        self.setFixedHeight(math.ceil(self.document().size().height()) + 2)

    def _open(self, url: QUrl) -> None:
        if url.scheme() in ("http", "https"):
            QDesktopServices.openUrl(url)

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._fit()

    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()
