"""A generation job's first rows, kept and dropped, each with where it came from."""

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, GeneratedRow
from greenroom.core.schema.generation import DROP_CAUSES, SAMPLE_ROWS

from ....theme import GAP, TIGHT
from ....widgets.basics import Label, Line
from ....widgets.form import Fold
from ....widgets.layout import clear, column, frame, row, scrolling
from ....wording import one_line, row_origin, shortened

_CHARACTERS_SHOWN = 2000


def first_rows(client: Client, job: int) -> list[GeneratedRow]:
    """Fetch a job's first kept rows, and then its first dropped ones."""
    return [row for dropped in (False, True) for row in client.generated_rows(job, limit=SAMPLE_ROWS, dropped=dropped)]


def _text(text: str, kind: str = "", tone: str = "") -> Label:
    return Label(shortened(text, _CHARACTERS_SHOWN), kind, tone, wrap=True)


def _card(one: GeneratedRow) -> QWidget:
    parts: list[QWidget] = []
    if one.dropped:
        parts.append(
            _text(": ".join(filter(None, ["Dropped", DROP_CAUSES[one.dropped], one.error])), "small", "warning")
        )
    calls = "\n".join(f"Calls {call['function']['name']}" for call in one.tool_calls)
    parts += [_text(text, kind) for text, kind in ((one.question, "strong"), (one.reply or calls, "")) if text]
    if origin := row_origin(one.model_dump()):
        parts.append(Line(origin, "small"))
    if one.passage:
        passage = Fold("Passage", column(_text(one.passage, "small")))
        passage.summary.setText(one_line(one.passage))
        parts.append(passage)
    return frame(row((column(*parts, gap=TIGHT - 2), 1), margin=(12, GAP, 12, GAP)), "card")


class SampleRows(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.rows: list[GeneratedRow] = []
        self._cards = column(gap=6)
        self.setLayout(column(scrolling(column(self._cards, None))))

    def set(self, rows: list[GeneratedRow]) -> None:
        if rows != self.rows:
            self.rows = rows
            clear(self._cards)
            for one in rows:
                self._cards.addWidget(_card(one))
