"""The selected row as the trainer is given it, token by token; as plain text where it has no tokens."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from PySide6.QtGui import QFont, QTextCharFormat, QTextCursor, QTextOption
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, GreenroomError, RowDetail, RowSummary, TokenSequence, TokenView
from greenroom.core.schema.data import MODEL_WRITTEN

from ...bridge.calls import Bridge
from ...bridge.data_inspection import DataInspection
from ...observe import Value, watch
from ...theme import TIGHT, theme
from ...widgets.basics import CodeView, Label
from ...widgets.layout import card, column, frame, row
from ...wording import joined, one_line, row_origin
from .content import mark_of, passages
from .lengths import LengthSettings

# Laying out more than this would hold up the window.
SPANS_SHOWN = 10_000
CHARACTERS_SHOWN = 5_000
USES = {"trained": "trained", "masked": "masked", "cut": "cut off"}
_VISIBLE = str.maketrans({"\n": "↵\n", "\r": "␍", "\t": "→", "\u2028": "↵\n", "\u2029": "↵\n"})


def _format(use: str, odd: bool) -> QTextCharFormat:
    """Give each use a mark as well as a colour, and neighbouring tokens different shades."""
    look = QTextCharFormat()
    look.setForeground(theme().color("muted" if use == "masked" else "text"))
    look.setBackground(theme().color(f"{use}_odd" if odd else use))
    look.setFontUnderline(use == "trained")
    look.setFontStrikeOut(use == "cut")
    return look


def _shortened(text: str) -> str:
    hidden = len(text) - CHARACTERS_SHOWN
    return f"{text[:CHARACTERS_SHOWN]}… and {hidden:,} more characters" if hidden > 0 else text


class TokenText(CodeView):
    def __init__(self) -> None:
        super().__init__("The selected row", "bare")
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

    def add_text(self, title: str, text: str) -> None:
        cursor = QTextCursor(self.document())
        cursor.movePosition(QTextCursor.MoveOperation.End)
        cursor.beginEditBlock()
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


# Holding an arrow key must not ask for every row on the way.
PAUSE_MS = 80


class _Plain(NamedTuple):
    detail: RowDetail
    problem: str


class TokensCard(QWidget):
    def __init__(
        self,
        bridge: Bridge,
        inspection: DataInspection,
        current: Value[RowSummary | None],
        measure: Value[LengthSettings | None],
    ) -> None:
        super().__init__()
        self._bridge, self._inspection, self._current, self._measure = bridge, inspection, current, measure
        self._asked: object = None
        self.shown = Value[TokenView | _Plain | None](None)
        self._title, self.text = Label(kind="heading"), TokenText()
        self._legend = frame(row(*(Label(word, "token", use) for use, word in USES.items()), gap=TIGHT))
        self._remark, self._origin = Label(kind="small", wrap=True), Label(kind="small", wrap=True)
        self._mark: dict[str, Any] = {}
        self.setLayout(column(card(row(self._title, None, self._legend), self._origin, self._remark, (self.text, 1))))
        watch(self, self._ask, inspection, current, measure, pause_ms=PAUSE_MS)
        watch(self, self._draw, self.shown, theme())

    def _ask(self) -> None:
        data, current, measure = self._inspection.data, self._current.value, self._measure.value
        if (data, current, measure) == self._asked:
            return
        self._asked = (data, current, measure)
        self._bridge.forget(self)
        self._title.setText(f"Row {current.row:,}" if current else "Row")
        if not (data and current):
            self._arrived((None, {}))
            return

        if self.shown.value is None:
            # The first may wait for a download, and for PyTorch to start.
            self._remark.say("Reading it as the trainer would…", "muted")

        def fetch(client: Client) -> TokenView | _Plain:
            problem = ""
            if measure and not current.reason:
                try:
                    return client.data_tokens(
                        data.dataset, current.index, measure.archetype, map=data.columns, max_length=measure.max_length
                    )
                except GreenroomError as error:
                    problem = str(error)
            return _Plain(client.data_row(data.dataset, current.index, map=data.columns), problem)

        def with_mark(client: Client) -> tuple[TokenView | _Plain, dict[str, Any]]:
            if MODEL_WRITTEN not in data.dataset.columns:
                return fetch(client), {}
            return fetch(client), mark_of(client.data_row(data.dataset, current.index, map=data.columns).content)

        self._bridge.call(with_mark, self._arrived, self._failed, key=self)

    def _arrived(self, found: tuple[TokenView | _Plain | None, dict[str, Any]]) -> None:
        shown, self._mark = found
        self.shown.set(shown)

    def _failed(self, message: str) -> None:
        self.text.clear()
        self._remark.say(message, "danger")

    def _draw(self) -> None:
        shown = self.shown.value
        self._legend.setVisible(isinstance(shown, TokenView))
        self._remark.hide()
        match shown:
            case TokenView():
                self.text.show_tokens(shown.sequences)
            case _Plain(detail, problem):
                left_out = f"Not trained on, because {detail.reason}." if detail.reason else None
                self._remark.say(problem or left_out, "danger" if problem else "warning")
                texts = [(passage.title, passage.text) for passage in passages(detail.content or {})]
                self.text.show_texts(texts or [("The record in the file", detail.source)])
            case None:
                self.text.clear()
        mark = self._mark
        self._origin.say(joined(f"By {one_line(str(mark.get('teacher')))}", row_origin(mark)) if mark else None)
        if passage := mark.get("passage"):
            self.text.add_text("Its passage", str(passage))
