"""Tokens as marked text. Each use has a mark as well as a colour, and neighbours differ in shade."""

from collections.abc import Iterable

from PySide6.QtGui import QFont, QTextCharFormat, QTextCursor, QTextOption
from PySide6.QtWidgets import QPlainTextEdit

from greenroom.core.client import TokenSequence

from ...theme import theme
from ...wording import joined

# Laying out more than this would hold up the window.
SPANS_SHOWN = 10_000
CHARACTERS_SHOWN = 5_000
USES = {"trained": "trained", "masked": "masked", "cut": "cut off"}
_VISIBLE = str.maketrans({"\n": "↵\n", "\r": "␍", "\t": "→", "\u2028": "↵\n", "\u2029": "↵\n"})


def _format(use: str, odd: bool) -> QTextCharFormat:
    look = QTextCharFormat()
    look.setForeground(theme().color("muted" if use == "masked" else "text"))
    look.setBackground(theme().color(f"{use}_odd" if odd else use))
    look.setFontUnderline(use == "trained")
    look.setFontStrikeOut(use == "cut")
    return look


def _shortened(text: str) -> str:
    hidden = len(text) - CHARACTERS_SHOWN
    return f"{text[:CHARACTERS_SHOWN]}… and {hidden:,} more characters" if hidden > 0 else text


class TokenText(QPlainTextEdit):
    def __init__(self) -> None:
        super().__init__(readOnly=True, tabChangesFocus=True, undoRedoEnabled=False)
        self.setProperty("kind", "bare")
        self.setAccessibleName("The selected row")
        self.setFont(theme().code_font())
        self.setWordWrapMode(QTextOption.WrapMode.WrapAtWordBoundaryOrAnywhere)
        self.setMinimumHeight(60)

    def show_tokens(self, sequences: Iterable[TokenSequence]) -> None:
        formats = {(use, odd): _format(use, odd) for use in USES for odd in (False, True)}
        cursor, room = self._begin(), SPANS_SHOWN
        for sequence in sequences:
            cut = f"{sequence.cut:,} cut off" if sequence.cut else None
            counts = (f"{sequence.tokens:,} tokens", f"{sequence.trained:,} trained", cut)
            self._head(cursor, joined(sequence.title, *counts))
            for place, span in enumerate(sequence.spans[:room]):
                cursor.insertText(_shortened(span.text).translate(_VISIBLE), formats[span.use, bool(place % 2)])
            if hidden := sum(span.tokens for span in sequence.spans[room:]):
                cursor.insertText(f"… and {hidden:,} more tokens", QTextCharFormat())
            room = max(room - len(sequence.spans), 0)
        self._end(cursor)

    def show_texts(self, texts: Iterable[tuple[str, str]]) -> None:
        """Show plain texts, each under its title."""
        cursor = self._begin()
        for title, text in texts:
            self._head(cursor, title)
            cursor.insertText(_shortened(text), QTextCharFormat())
        self._end(cursor)

    def _begin(self) -> QTextCursor:
        self.clear()
        cursor = QTextCursor(self.document())
        cursor.beginEditBlock()
        return cursor

    def _end(self, cursor: QTextCursor) -> None:
        cursor.endEditBlock()
        # The view's own cursor has followed the text to its end.
        self.moveCursor(QTextCursor.MoveOperation.Start)

    def _head(self, cursor: QTextCursor, title: str) -> None:
        look = QTextCharFormat()
        look.setFont(theme().font("small"))
        look.setFontWeight(QFont.Weight.DemiBold)
        gap = "" if cursor.atStart() else "\n" if cursor.atBlockStart() else "\n\n"
        cursor.insertText(f"{gap}{title}\n", look)
