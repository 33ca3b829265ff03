"""Text that is as tall as it needs: plain, or Markdown with no raw HTML, no images and no files."""

import html
import math
from collections.abc import Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from PySide6.QtCore import QSize, Qt, QUrl
from PySide6.QtGui import QDesktopServices, QGuiApplication, QResizeEvent, QTextLength, QWheelEvent
from PySide6.QtWidgets import QSizePolicy, QTextBrowser, QTextEdit

from ..observe import debounce, watch
from ..theme import theme
from ..wording import tooltip
from .basics import Button
from .highlighting import highlight

# A table, since nothing else has padding in Qt's rich text.
_CODE_BOX = '<table class="code" width="100%"><tr><td class="code"><pre>{}</pre></td></tr></table>'


def _code_block(_: object, tokens: Sequence[Token], at: int, __: object, found: dict[str, Any]) -> str:
    """Render a code block, and add its text to `found["code"]`."""
    code, language = tokens[at].content, "".join(tokens[at].info.split()[:1])
    found["code"].append(code.rstrip("\n"))
    return _CODE_BOX.format(highlight(code, language))


def _make_parser() -> MarkdownIt:
    # Models mean their line breaks, where Markdown would join the lines.
    parser = MarkdownIt("js-default", {"html": False, "breaks": True})
    for rule in ("fence", "code_block"):
        parser.add_render_rule(rule, _code_block)
    parser.add_render_rule("image", lambda _, tokens, at, *__: html.escape(f"[image: {tokens[at].content}]"))
    return parser


_PARSER = _make_parser()
_MOST_MARKS = 200
_COPIED_MS, _BUTTON_INSET = 1500, 5


class Prose(QTextBrowser):
    """Plain text as tall as it needs. Unlike a label it can break a word that is longer than a line."""

    def __init__(self, name: str, text: str = "", size: str = "heading") -> None:
        super().__init__(openLinks=False)
        self._source = ""
        self.setAccessibleName(name)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Fixed)
        # Not a stop for Tab: a conversation has hundreds.
        self.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.setFont(theme().font(size))
        self.document().setDocumentMargin(0)
        self.set_text(text)

    def set_text(self, text: str) -> None:
        if text != self._source:
            self._source = text
            self._build()

    def mark(self, text: str) -> None:
        """Highlight where `text` occurs, whatever its case; an empty one clears the marks."""
        marks: list[QTextEdit.ExtraSelection] = []
        found = self.document().find(text)
        while not found.isNull() and len(marks) < _MOST_MARKS:
            mark = QTextEdit.ExtraSelection()
            mark.cursor = found
            mark.format.setBackground(theme().color("match"))
            marks.append(mark)
            found = self.document().find(text, found)
        self.setExtraSelections(marks)

    def _build(self) -> None:
        self.setPlainText(self._source)
        self._fit()

    def _fit(self) -> None:
        self.document().setTextWidth(self.viewport().width())
        self.setFixedHeight(math.ceil(self.document().size().height()))

    def sizeHint(self) -> QSize:
        return QSize(self.fontMetrics().size(0, self._source[:2000]).width() + 4, self.height())

    def minimumSizeHint(self) -> QSize:
        return QSize(0, 0)

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._fit()

    def wheelEvent(self, event: QWheelEvent) -> None:
        event.ignore()


class _CopyButton(Button):
    def __init__(self) -> None:
        super().__init__("", self._copy, icon="copy", kind="quiet", tip="Copy this code")
        self.code = ""
        self.setCursor(Qt.CursorShape.ArrowCursor)
        self._settle = debounce(self, _COPIED_MS, self._offer_again)

    def _copy(self) -> None:
        QGuiApplication.clipboard().setText(self.code)
        self.relabel("", "check")
        self._settle.start()

    def _offer_again(self) -> None:
        self.relabel("", "copy")


class Markdown(Prose):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._copy_buttons: list[_CopyButton] = []
        self._built = ("", "")
        self.document().setIndentWidth(24)
        self.anchorClicked.connect(self._open)
        self.highlighted.connect(self._point)
        watch(self, self._build, theme())

    def _build(self) -> None:
        if self._built == (self._source, theme().markdown_css):
            return
        self._built = (self._source, theme().markdown_css)
        self.document().setDefaultStyleSheet(theme().markdown_css)
        blocks: list[str] = []
        self.setHtml(_PARSER.render(self._source, {"code": blocks}).strip())
        self._offer_copies(blocks)
        self._fit()

    def _offer_copies(self, blocks: list[str]) -> None:
        """Keep a button for each code block. Those that exist stay, so that one can be pressed while text streams."""
        buttons = self._copy_buttons
        while len(buttons) > len(blocks):
            buttons[-1].hide()
            buttons.pop().deleteLater()
        while len(buttons) < len(blocks):
            buttons.append(_CopyButton())
            buttons[-1].setParent(self)
            buttons[-1].show()
        for button, code in zip(buttons, blocks, strict=True):
            button.code = code

    def _fit(self) -> None:
        super()._fit()
        if not self._copy_buttons:
            return
        document, full_width = self.document(), QTextLength.Type.PercentageLength
        # Markdown's own tables are only as wide as their text.
        boxes = (box for box in document.rootFrame().childFrames() if box.frameFormat().width().type() == full_width)
        for button, box in zip(self._copy_buttons, boxes, strict=False):
            line = document.documentLayout().blockBoundingRect(box.firstCursorPosition().block())
            button.adjustSize()
            button.move(self.width() - button.width() - _BUTTON_INSET, round(line.top()) - _BUTTON_INSET)

    def _point(self, url: QUrl) -> None:
        # A link's words may not be where it leads.
        self.setToolTip(tooltip(url.toString()))

    def _open(self, url: QUrl) -> None:
        if url.scheme() in ("http", "https"):
            QDesktopServices.openUrl(url)
