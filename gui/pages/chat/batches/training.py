"""The dialog that makes a dataset of a finished batch's replies, and goes on to the Training form."""

from functools import partial

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Batch, Cancel, Client, Dataset, GenerationJob, GreenroomError
from greenroom.core.client.transport import OnProgress

from ....bridge.data_inspection import MappedData, TrainingFormSeed
from ....bridge.generation import discarded_on_failure
from ....context import Context
from ....widgets.archetype_choice import ArchetypeChoice
from ....widgets.basics import Choice, Label
from ....widgets.dialog import JobDialog
from ....widgets.form import captioned
from ....widgets.layout import frame

_PURPOSE = (
    "The replies become a dataset, marked as model-written. "
    "Rows that failed, were cut off, repeat another or are in a suite are dropped."
)


def _make_dataset(
    batch: int, teacher: str, client: Client, on_progress: OnProgress, cancel: Cancel
) -> tuple[GenerationJob, Dataset]:
    job = client.new_generation_job(teacher, batch=batch, on_progress=on_progress, cancel=cancel)
    with discarded_on_failure(client, job, cancel):
        job = client.run_generation_job(job.id, on_progress=on_progress, cancel=cancel)
        if job.dataset is None:
            raise GreenroomError(job.problem or "It was stopped before it had made the dataset.")
        return job, client.dataset(job.dataset)


class TrainOnBatchDialog(JobDialog):
    def __init__(self, context: Context, parent: QWidget) -> None:
        super().__init__(context, parent, "Train on a batch", "Make the dataset")
        self._batch = 0
        self._dataset: Dataset | None = None
        self._teacher, self._student = Choice("Whose replies"), ArchetypeChoice(context.store)
        self._student.setAccessibleName("Archetype to train")
        self._teacher.activated.connect(self._reset)
        self._teachers = frame(captioned("Whose replies", self._teacher))
        student = captioned("Archetype to train", self._student)
        self.fill(Label(_PURPOSE, tone="muted", wrap=True), self._teachers, student, self._job, None)

    def offer(self, batch: Batch) -> None:
        """Open the dialog. With one target there is nothing to ask first, so the dataset is made at once."""
        self._batch, store = batch.id, self._context.store
        self.title.setText(f"Train on batch {batch.id}")
        self._teacher.offer((pinned.target, pinned.target) for pinned in batch.targets)
        self._teachers.setVisible(len(batch.targets) > 1)
        teachers = {pinned.target.partition("@")[0] for pinned in batch.targets}
        names = [store.current.value, *(one.name for one in store.archetypes.value if one.runs_here)]
        self._student.choose(next((name for name in names if name and name not in teachers), store.current.value))
        self._reset()
        self.open()
        if len(batch.targets) == 1:
            self.proceed()

    def _reset(self) -> None:
        self._dataset = None
        self.notice.hide()
        self._enable()

    def _enable(self) -> None:
        self.submit.relabel("Go on to Training" if self._dataset else "Make the dataset")
        for control in (self.submit, self._teacher):
            control.setEnabled(not self._job.busy)

    def proceed(self) -> None:
        if dataset := self._dataset:
            self.accept()
            self._context.go(
                "Training", TrainingFormSeed(MappedData(dataset, dataset.guess), self._student.value, None)
            )
        else:
            self._job.start(
                "Checking the replies", partial(_make_dataset, self._batch, self._teacher.value), self._made
            )

    def _made(self, made: tuple[GenerationJob, Dataset]) -> None:
        job, dataset = made
        if job.request.batch == self._batch:
            self._dataset = dataset
            self.notice.report(f"{job.name}: {job.tally.removesuffix(', 0 tokens')}.", job.warnings)
            self._enable()
