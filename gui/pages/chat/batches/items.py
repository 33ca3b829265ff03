"""A batch's items, a page at a time, with the selected one in full."""

from functools import partial

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client
from greenroom.core.schema.batches import Batch, BatchItem

from ....context import Context
from ....theme import GAP, PAD
from ....widgets.basics import Choice, Label, line_edit, page_buttons
from ....widgets.layout import clear, column, frame, row, scrolling
from ....widgets.markdown import Prose
from ....widgets.table import Column, RecordTable
from ....wording import DASH, one_line
from ..reply import ReplyView

PAGE_ITEMS = 200


def _outcome(item: BatchItem) -> str:
    if item.reply is None:
        return "waiting"
    return "(cut off) " * item.reply.is_cut_off + one_line(item.reply.error or item.reply.text)


def _tone(item: BatchItem) -> str | None:
    return "faint" if item.reply is None else "danger" if item.reply.error else None


def _backend(item: BatchItem) -> str:
    return item.reply.backend if item.reply and not item.reply.error else DASH


_COLUMNS: list[Column[BatchItem]] = [
    Column("Row", lambda item: f"{item.row:,}", figure=lambda item: item.row),
    Column("Target", lambda item: item.target),
    Column("Prompt", lambda item: one_line(item.prompt[-1]["content"]), wide=True),
    Column("Reply", _outcome, tone=_tone, wide=True),
    Column("Backend", _backend, tone=lambda item: "warning" if item.reply and item.reply.fallback else "muted"),
]


class Items(QWidget):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._batch: Batch | None = None
        self._offset = 0
        self._opened: BatchItem | None = None
        self.table = RecordTable("Items", _COLUMNS, lambda item: item.index, "No item has failed.")
        self.table.picked.connect(self._open)
        self._which = Choice("Show", [("All items", False), ("Failed items", True)], width=140)
        self._which.activated.connect(lambda: self._switch_to(0))
        self._range = Label(kind="small")
        self._back, self._on = page_buttons(lambda by: self._switch_to(self._offset + by * PAGE_ITEMS))
        self._number = line_edit("Go to item", "Go to item")
        self._number.setFixedWidth(100)
        self._number.setMaxLength(12)
        self._number.returnPressed.connect(self._go_to)
        self._detail = column(gap=GAP)
        self._pane = frame(column(scrolling(column(self._detail, None, margin=PAD)), margin=1), "card")
        self._pane.hide()
        paging = row(self._which, None, self._range, self._back, self._on, self._number)
        self.setLayout(column(paging, (self.table, 3), (self._pane, 2)))

    def draw(self, batch: Batch) -> None:
        before, self._batch = self._batch, batch
        if before is None or before.id != batch.id:
            self._which.choose(False)
            self.table.set_rows([])
            self._open()
            self._switch_to(0)
        elif before != batch:
            self._switch_to(self._offset)

    def _go_to(self) -> None:
        if self._number.text().isdecimal():
            self._switch_to(int(self._number.text()) - 1)
        self._number.clear()

    def _switch_to(self, place: int) -> None:
        if (batch := self._batch) is None:
            return
        failed = self._which.value
        total = batch.failed if failed else batch.total
        self._offset = offset = max(min(place, total - 1), 0) // PAGE_ITEMS * PAGE_ITEMS
        self._range.setText(f"{offset + 1:,}–{min(offset + PAGE_ITEMS, total):,} of {total:,}" if total else "")
        self._back.setEnabled(offset > 0)
        self._on.setEnabled(offset + PAGE_ITEMS < total)
        for control in (self._back, self._on, self._number):
            control.setVisible(total > PAGE_ITEMS)
        self.table.empty = "No item has failed." if failed else ""
        fetch = partial(Client.batch_items, batch=batch.id, offset=offset, limit=PAGE_ITEMS, failed=failed)
        self._context.bridge.call(fetch, self._arrived, self._range.setText, key=self)

    def _arrived(self, items: list[BatchItem]) -> None:
        self.table.set_rows(items)
        self._open()

    def _open(self) -> None:
        if (item := self.table.selected) == self._opened:
            return
        self._opened = item
        clear(self._detail)
        self._pane.setVisible(item is not None)
        if item is None:
            return
        for message in item.prompt:
            words = Prose(f"Message from {message['role']}", message["content"])
            self._detail.addWidget(frame(column(Label(message["role"], "small"), words, gap=0)))
        if reply := item.reply:
            view = ReplyView(reply.archetype, self._context.store.color(reply.archetype))
            self._detail.addWidget(view)
            view.show_reply(reply)
