"""Text that is as tall as it needs: plain, or Markdown with no raw HTML, no images and no files."""

import html
import math

from markdown_it import MarkdownIt
from PySide6.QtCore import QSize, Qt, QUrl
from PySide6.QtGui import QDesktopServices, QResizeEvent, QWheelEvent
from PySide6.QtWidgets import QSizePolicy, QTextBrowser, QTextEdit

from ..observe import watch
from ..theme import theme
from ..wording import tooltip


def _make_parser() -> MarkdownIt:
    # Models mean their line breaks, where Markdown would join the lines.
    parser = MarkdownIt("js-default", {"html": False, "breaks": True})
    # In a table, since nothing else has padding in Qt's rich text.
    boxed = '<table class="code" width="100%"><tr><td class="code"><pre>{}</pre></td></tr></table>'
    for rule in ("fence", "code_block"):
        parser.add_render_rule(rule, lambda _, tokens, at, *__: boxed.format(html.escape(tokens[at].content.rstrip())))
    parser.add_render_rule("image", lambda _, tokens, at, *__: html.escape(f"[image: {tokens[at].content}]"))
    return parser


_PARSER = _make_parser()
_MOST_MARKS = 200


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


class Markdown(Prose):
    def __init__(self, name: str) -> None:
        super().__init__(name)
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
        self.setHtml(_PARSER.render(self._source).strip())
        self._fit()

    def _point(self, url: QUrl) -> None:
        # A link's words may not be where it leads.
        self.setToolTip(tooltip(url.toString()))

    def _open(self, url: QUrl) -> None:
        if url.scheme() in ("http", "https"):
            QDesktopServices.openUrl(url)
