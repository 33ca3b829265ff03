"""The items that got better and worse, with the two versions' replies side by side."""

from functools import partial

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, Comparison, ItemPair, ItemResult, Verdict
from greenroom.core.schema.evaluation import EXACT, LOSS, format_score

from ...context import Context
from ...theme import PAD, TIGHT
from ...widgets.basics import Line, text_edit
from ...widgets.layout import column, frame, row
from ...widgets.table import Column, RecordTable
from ...wording import joined, one_line


class _ReplyPane(QWidget):
    """One side of an item, as plain text: a stray asterisk or a capital may be the whole difference."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.heading, self.text = Line(kind="small"), text_edit(name, lines=2)
        self.text.setReadOnly(True)
        self.text.setMaximumHeight(16_777_215)
        self.setLayout(column(self.heading, (self.text, 1), gap=TIGHT))

    def draw(self, heading: str, text: str) -> None:
        self.heading.setText(heading)
        if text != self.text.toPlainText():
            self.text.setPlainText(text)


class ChangedItems(QWidget):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._bridge, self._metric, self._versions = context.bridge, EXACT, ("", "")
        self._shown: tuple[str, str, str, Comparison] | None = None
        columns: list[Column[ItemPair]] = [
            Column("Item", lambda one: f"{one.item:,}", figure=lambda one: one.item),
            Column("Change", self._change, lambda one: one.gain, tone=lambda o: "accent" if o.gain > 0 else "danger"),
            Column("Prompt", lambda one: one_line(one.candidate.prompt), wide=True),
        ]
        self.table = RecordTable("Changed items", columns, lambda one: one.item)
        self._counts = Line(kind="small")
        self._prompt, self._before, self._after = (
            _ReplyPane("Prompt"),
            _ReplyPane("Reply before"),
            _ReplyPane("Candidate's reply"),
        )
        self._replies = frame(row((self._before, 1), (self._after, 1)))
        self._detail = frame(column((self._prompt, 2), (self._replies, 3)))
        self.setLayout(row((column(self._counts, (self.table, 1), gap=TIGHT), 2), (self._detail, 3), gap=PAD))
        self.table.picked.connect(self._open)
        self._clear("")

    def follow(self, verdict: Verdict | None, found: Comparison | None) -> None:
        shown = (verdict.archetype, verdict.version, verdict.against, found) if verdict and found else None
        if shown == self._shown and shown:
            return
        self._shown = shown
        self._bridge.forget(self)
        self._clear("Reading…" if shown else "Compare two versions to see the items that got better and worse.")
        if shown:
            name, version, against, one = shown
            self._metric, self._versions = one.metric, (against, version)
            fetch = partial(Client.changed_items, target=f"{name}@{version}", suite=one.suite, against=against)
            self._bridge.call(fetch, partial(self._arrived, one), self._clear, key=self)

    def _clear(self, message: str) -> None:
        self.table.empty = message
        self.table.set_rows([])
        self._counts.setText("Items")
        self._open()

    def _arrived(self, one: Comparison, pairs: list[ItemPair]) -> None:
        counts = [f"{one.better:,} better", f"{one.worse:,} worse", f"{one.n - one.better - one.worse:,} the same"]
        unscored = f"{one.unscored:,} unscored" if one.unscored else None
        listed = f"the {len(pairs):,} largest are listed" if len(pairs) < one.better + one.worse else None
        self._counts.setText(joined(*counts, unscored, listed))
        self.table.empty = "No item changed."
        self.table.set_rows(pairs)
        self.table.select(pairs[0].item if pairs else None)
        self._open()

    def _change(self, pair: ItemPair) -> str:
        word = "better" if pair.gain > 0 else "worse"
        return word if self._metric == EXACT else format_score(self._metric, pair.gain, signed=True)

    def _open(self) -> None:
        self._detail.setVisible((pair := self.table.selected) is not None)
        if pair is None:
            return
        expected = f"\n\nExpected: {pair.candidate.reference}" if pair.candidate.reference else ""
        self._prompt.draw(f"Item {pair.item:,}", pair.candidate.prompt + expected)
        sides = zip((self._before, self._after), self._versions, (pair.against, pair.candidate), strict=True)
        for side, version, result in sides:
            side.draw(joined(version, format_score(self._metric, result.score or 0)), self._words(result))

    def _words(self, result: ItemResult) -> str:
        if self._metric == LOSS:
            return "A loss is taken on the row's own text, so no reply is written."
        return result.reply + (f"\n\n({result.note})" if result.note else "")
