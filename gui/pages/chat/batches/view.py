"""The batches down the side, and the form or the chosen batch beside them."""

from collections.abc import Callable
from functools import partial

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client
from greenroom.core.schema.batches import Batch

from ....bridge.job_list import JobListModel
from ....commands import ActionBinding, Command
from ....context import Context
from ....observe import watch
from ....widgets.basics import Button
from ....widgets.layout import row, stack
from ....widgets.sidebar_list import SidebarEntry, SidebarList
from ....wording import joined
from .form import BatchForm
from .monitor import BatchMonitor

_COLORS = {"running": "accent", "stopped": "warning", "completed": "faint"}


def _entry(batch: Batch) -> SidebarEntry:
    failed = f"{batch.failed:,} failed" if batch.failed else None
    detail = joined(batch.status, f"{batch.answered:,}/{batch.total:,}", failed)
    return SidebarEntry(f"{batch.id} · {batch.dataset_name}", detail, _COLORS[batch.status])


class BatchesView(QWidget):
    def __init__(self, context: Context, leave: Callable[[], None]) -> None:
        super().__init__()
        self._batches = JobListModel(context.bridge, context.store, "batches", Client.batches, Client.run_batch)
        self._shown: int | None = None
        self.sidebar_list = SidebarList("Batches", _entry, lambda batch: batch.id, "Batches are kept here.")
        self.sidebar_list.picked.connect(lambda: self._show(one.id if (one := self.sidebar_list.selected) else None))
        self.form, self.monitor = BatchForm(context), BatchMonitor(context, self._batches.run)
        self.form.made.connect(self._begin)
        self._stack = stack(self.form, self.monitor)
        new = Button("New batch", partial(self._show, None), icon="plus", tip="Ctrl+N")
        back = Button("Back to chat", leave, icon="arrow-left", kind="quiet", tip="Ctrl+B")
        self.setLayout(row(self.sidebar_list.pane("Batches", new, corner=back), (self._stack, 1), gap=0))
        ActionBinding(self, Command.NEW, new.click, "New batch")
        ActionBinding(self, Command.BATCHES, leave, "Back to chat")
        watch(self, self._draw, self._batches)

    def _show(self, batch: int | None) -> None:
        self._shown = batch
        self._draw()

    def _begin(self, batch: Batch) -> None:
        self._batches.keep(batch)
        self._batches.run(batch.id)
        self._show(batch.id)

    def _draw(self) -> None:
        self.sidebar_list.set_rows(self._batches.listed)
        self.sidebar_list.select(self._shown)
        batch = self._batches.find(self._shown)
        self._stack.setCurrentWidget(self.monitor if batch else self.form)
        if batch:
            self.monitor.draw(batch, self._batches.job(batch.id), self._batches.error(batch.id))
