"""A set's traces, a page at a time, with the selected one in full."""

from PySide6.QtWidgets import QWidget

from greenroom.core.schema.traces import Trace, TraceSet

from ...context import Context
from ...widgets.basics import Label, page_buttons
from ...widgets.layout import column, row
from ...widgets.table import Column, RecordTable
from ...wording import figure, joined, one_line
from .scored_pane import ScoredPane

PAGE_TRACES = 200
_COLUMNS: list[Column[Trace]] = [
    Column("Row", lambda one: f"{one.row:,}", figure=lambda one: one.row),
    Column("Target", lambda one: one.target),
    Column("Turns", lambda one: str(one.turns), figure=lambda one: one.turns),
    Column("Reward", lambda one: figure(one.reward, 3), figure=lambda one: one.reward),
    Column(
        "Answer",
        lambda one: one_line(one.error or one.answer),
        tone=lambda one: "danger" if one.error else None if one.completed else "muted",
        wide=True,
    ),
]


class TraceList(QWidget):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._set: TraceSet | None = None
        self._opened: Trace | None = None
        self._offset = 0
        self.table = RecordTable("Traces", _COLUMNS, lambda one: one.index, "None has been played yet.")
        self.table.picked.connect(self._open)
        self._range, self._pane = Label(kind="small"), ScoredPane()
        self._back, self._on = page_buttons(lambda by: self._turn(by * PAGE_TRACES))
        listing = column((self.table, 1), row(None, self._range, self._back, self._on))
        self.setLayout(row((listing, 3), (self._pane, 2)))

    def draw(self, found: TraceSet) -> None:
        before, self._set = self._set, found
        if before is None or before.id != found.id:
            self._offset = 0
            self._arrived([])
        if before != found:
            self._turn(0)

    def _turn(self, by: int) -> None:
        if (found := self._set) is None:
            return
        self._offset = offset = self._offset + by
        total = found.played + found.failed
        paged = total > PAGE_TRACES
        self._range.say(f"{offset + 1:,}–{min(offset + PAGE_TRACES, total):,} of {total:,}" if paged else None)
        for button, possible in ((self._back, offset > 0), (self._on, offset + PAGE_TRACES < total)):
            button.setVisible(paged)
            button.setEnabled(possible)
        self._context.bridge.call(
            lambda client: client.traces(found.id, offset=offset, limit=PAGE_TRACES),
            self._arrived,
            self._range.say,
            key=self,
        )

    def _arrived(self, traces: list[Trace]) -> None:
        self.table.set_rows(traces)
        self._open()

    def _open(self) -> None:
        if (one := self.table.selected) == self._opened:
            return
        self._opened = one
        if one is None:
            self._pane.hide()
            return
        outcome = "Failed" if one.error else "Unscored" if one.reward is None else f"Reward {figure(one.reward, 3)}"
        parts = [f"{name} {figure(score, 3)}" for name, score in one.rewards.items()] * (len(one.rewards) > 1)
        ending = "cut off" if one.is_cut_off else None if one.completed or one.error else "no final answer"
        heading = joined(outcome, *parts, ending, one.backend)
        why = "\n".join(filter(None, [one.error, one.explanation, one.fallback]))
        self._pane.draw(heading, why, one.prompt + one.messages)
