"""The Batches view: their list, with the form for a new one or the chosen one's progress beside it."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client
from greenroom.core.common.units import plural
from greenroom.core.schema.batches import Batch

from ....bridge.calls import BackgroundCall
from ....bridge.job_list import JobListModel
from ....commands import ActionBinding, Command
from ....context import Context
from ....observe import watch
from ....theme import MARGIN, PAD
from ....widgets.basics import Button, Label, Line
from ....widgets.data_picker import DataPicker
from ....widgets.job_monitor import LINES_SHOWN, ExportingJobMonitor, JobExport, JobKind
from ....widgets.layout import card, centered, column, frame, row, scrolling, stack
from ....widgets.notices import JobStarter, Notice
from ....widgets.sampling import SamplingFields
from ....widgets.sidebar_list import SidebarEntry, SidebarList
from ....widgets.target_list import TargetList
from ....wording import joined
from .items import Items
from .training import TrainOnBatchDialog

_PURPOSE = (
    "Each row's prompt goes to every ticked archetype, and chat messages are answered first. "
    "Each answer is saved as it comes, so a batch can be stopped and resumed."
)


class BatchForm(QWidget):
    made = Signal(object)
    """The batch, which has yet to be run."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.data, self.targets = DataPicker(context, title="Prompts", prompts_suffice=True), TargetList(context.store)
        self._sampling, self.notice = SamplingFields(context.store), Notice()
        self._job = JobStarter(context.bridge, self.notice, self._draw)
        self._summary = Label(kind="small", wrap=True)
        self._start = Button("Start the batch", self._submit, icon="play-fill", kind="primary", tip="Ctrl+Enter")
        heading = column(Label("New batch", "title"), Label(_PURPOSE, tone="muted", wrap=True))
        fields = column(heading, card(self.data), card(self.targets, self._sampling, gap=PAD), None, gap=PAD)
        foot = centered(column(self.notice, self._job, row((self._summary, 1), self._start)))
        body = centered(fields)
        body.setContentsMargins(MARGIN, MARGIN, MARGIN, 0)
        foot.setContentsMargins(MARGIN, 0, MARGIN, MARGIN)
        self.setLayout(column((scrolling(body), 1), foot))
        self.data.changed.connect(self._draw)
        self.targets.changed.connect(self._draw)
        ActionBinding(self, Command.START, self._start.click, "Start the batch")
        self._draw()

    def _obstacle(self) -> str | None:
        if obstacle := self.data.obstacle_to_prompts("prompts"):
            return obstacle
        return None if self.targets.value else "Tick the archetypes that should answer."

    def _draw(self) -> None:
        obstacle, dataset = self._obstacle(), self.data.dataset
        self._start.setEnabled(obstacle is None and not self._job.busy)
        if obstacle or not dataset:
            self._summary.setText(obstacle or "")
        else:
            records, targets = plural(dataset.records, "record"), plural(len(self.targets.value), "target")
            self._summary.setText(f"{records}, each to {targets}.")

    def _submit(self) -> None:
        dataset, columns = self.data.dataset, self.data.inspection.columns
        if dataset is None or not self._sampling.valid:
            return
        targets, options = self.targets.value, self._sampling.options
        create = partial(Client.new_batch, data=dataset, targets=targets, map=columns, **options)
        self._job.start("Reading the prompts", create, self.made.emit)


_KIND = JobKind(
    name="batch",
    activity="Answering",
    after_delete="Results that were not exported are lost.",
    stop=Client.stop_batch,
    delete=Client.delete_batch,
)
_EXPORT = JobExport(
    item="result", stem="batch", formats={"jsonl": "JSON Lines", "csv": "CSV"}, write=Client.export_batch
)


def _tally(batch: Batch) -> str:
    failed = f"{batch.failed:,} failed" if batch.failed else None
    cut = f"{batch.cut_off:,} cut off at the length limit" if batch.cut_off else None
    return joined(f"{batch.answered:,} of {batch.total:,} answered", failed, cut)


class BatchMonitor(ExportingJobMonitor[Batch]):
    def __init__(self, context: Context, run: Callable[[int], None]) -> None:
        super().__init__(context, run, _KIND, _EXPORT)
        self._title, self._tally = Line(kind="title"), Line(kind="small")
        self._who, self._options = Line(), Line(kind="small")
        self.items = Items(context)
        self._training = TrainOnBatchDialog(context, self)
        self._train = Button("Train on this", self._offer_training, icon="graduation-cap")
        heading = row(self._title, self._status, None, self._resume, self._train, self._export, self._delete)
        about = frame(column(self._who, self._tally, self._options, self._remarks, gap=2))
        parts = (heading, about, self._progress, self._job, self.problems, self.notice, (self.items, 1))
        self.setLayout(column(*parts, margin=MARGIN))

    def draw(self, batch: Batch, job: BackgroundCall | None, error: str) -> None:
        status = self._draw_state(batch, job, batch.answered + batch.failed)
        self._title.setText(f"Batch {batch.id}")
        self._tally.setText(_tally(batch))
        self._who.setText(f"{plural(batch.rows, 'row')} of {batch.dataset_name} to {batch.names}")
        options = batch.sampling.model_dump(exclude_defaults=True)
        self._options.setText(joined(*(f"{key.replace('_', ' ')} {value}" for key, value in options.items())))
        problems = batch.problems[:LINES_SHOWN]
        if rest := len(batch.problems) - len(problems):
            problems.append(f"The items of {plural(rest, 'more target')} wait too.")
        self.problems.error("\n".join(filter(None, [error, *problems])))
        self._resume.relabel("Resume" if status == "stopped" else "Retry the failed")
        self._resume.setVisible(status != "running" and batch.answered < batch.total)
        self._train.setVisible(status == "completed" and batch.answered > 0)
        self.items.draw(batch)

    def _offer_training(self) -> None:
        if self._shown:
            self._training.offer(self._shown)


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
