"""The form for a new batch."""

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.common.units import plural

from ....commands import ActionBinding, Command
from ....context import Context
from ....theme import MARGIN, PAD
from ....widgets.basics import Button, Label
from ....widgets.data_picker import DataPicker
from ....widgets.layout import card, centered, column, row, scrolling
from ....widgets.notices import JobRunner, Notice
from ....widgets.sampling import SamplingFields
from ....widgets.target_list import TargetList

_PURPOSE = (
    "Each row's prompt goes to every ticked archetype, and chat messages are answered first. "
    "Each answer is saved as it comes, so a batch can be stopped and resumed."
)


class BatchForm(QWidget):
    made = Signal(object)
    """The batch, which has yet to be run."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.data, self.targets = DataPicker(context, title="Prompts"), TargetList(context.store)
        self._sampling, self.notice = SamplingFields(context.store), Notice()
        self._job = JobRunner(context.bridge, self.notice, self._draw)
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
        self._job.start(
            "Reading the prompts",
            lambda client, job: client.new_batch(dataset, targets, map=columns, **job.hooks, **options),
            self.made.emit,
        )
