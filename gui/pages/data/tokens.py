"""The selected row as the trainer is given it; as plain text where it has no tokens."""

from typing import NamedTuple

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, GreenroomError, RowDetail, RowSummary, TokenView

from ...bridge.calls import Bridge
from ...bridge.data_inspection import DataInspection
from ...observe import Value, watch
from ...theme import TIGHT, theme
from ...widgets.basics import Label
from ...widgets.layout import card, column, frame, row
from .content import passages
from .lengths import LengthSettings
from .token_text import USES, TokenText

# Holding an arrow key must not ask for every row on the way.
PAUSE_MS = 80


class _Plain(NamedTuple):
    detail: RowDetail
    problem: str


class TokensCard(QWidget):
    def __init__(
        self,
        bridge: Bridge,
        reading: DataInspection,
        current: Value[RowSummary | None],
        measure: Value[LengthSettings | None],
    ) -> None:
        super().__init__()
        self._bridge, self._reading, self._current, self._measure = bridge, reading, current, measure
        self._asked: object = None
        self.shown = Value[TokenView | _Plain | None](None)
        self._title, self.text = Label(kind="heading"), TokenText()
        self._legend = frame(row(*(Label(word, "token", use) for use, word in USES.items()), gap=TIGHT))
        self._remark = Label(kind="small", wrap=True)
        self.setLayout(column(card(row(self._title, None, self._legend), self._remark, (self.text, 1))))
        watch(self, self._ask, reading, current, measure, pause_ms=PAUSE_MS)
        watch(self, self._draw, self.shown, theme())

    def _ask(self) -> None:
        data, current, measure = self._reading.data, self._current.value, self._measure.value
        if (data, current, measure) == self._asked:
            return
        self._asked = (data, current, measure)
        self._bridge.forget(self)
        self._title.setText(f"Row {current.row:,}" if current else "Row")
        if not (data and current):
            self.shown.set(None)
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

        self._bridge.call(fetch, self.shown.set, self._failed, key=self)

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
