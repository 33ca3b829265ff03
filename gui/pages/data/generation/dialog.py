"""The Generate dialog: the form, and beside it a sample to judge before the whole job is run."""

from functools import partial
from typing import NamedTuple

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Cancel, Client, GeneratedRow, GenerationJob, GreenroomError, Progress
from greenroom.core.client.transport import OnProgress
from greenroom.core.schema.budget import dollars
from greenroom.core.schema.generation import SAMPLE_ROWS, NewGenerationJob, leaving_notice

from ....bridge.generation import GenerationFormSeed, discard_job, discarded_on_failure
from ....context import Context
from ....theme import MARGIN, PAD
from ....widgets.basics import Label, Line, shortcut
from ....widgets.dialog import JobDialog
from ....widgets.job_monitor import LINES_SHOWN
from ....widgets.layout import column, row, scrolling, stack
from ....widgets.notices import Empty
from ....wording import first_lines, generation_size
from .form import GenerationForm
from .sample import SampleRows, first_rows

_PURPOSE = "Read them, mend the instructions if need be, and try again. The rest is written only when you say so."


class _Sample(NamedTuple):
    request: NewGenerationJob
    job: GenerationJob
    rows: list[GeneratedRow]


def _write_sample(
    request: NewGenerationJob, hosts: list[str], client: Client, on_progress: OnProgress, cancel: Cancel
) -> _Sample:
    """Create a job and write its sample. `hosts` are the other machines that the user has been told of."""
    job = client.new_generation_job(**request.model_dump(), on_progress=on_progress, cancel=cancel)

    def report(progress: Progress) -> None:
        # The engine counts towards the whole job, which would give the sample a wrong time left.
        on_progress(Progress(message="Writing the sample") if progress.total == job.total else progress)

    with discarded_on_failure(client, job, cancel):
        if not set(job.hosts) <= set(hosts):
            raise GreenroomError(
                f"The teacher’s backends have changed, so nothing was sent. {leaving_notice(job.hosts)}"
            )
        job = client.run_generation_job(job.id, sample=True, on_progress=report, cancel=cancel)
        return _Sample(request, job, first_rows(client, job.id))


def _outlook(job: GenerationJob) -> str:
    """Say how large the whole job is and, if its sample cost anything, about what it will cost."""
    extent = f"The whole job is {generation_size(job)}"
    if job.spent.cost and job.done:
        return f"{extent}, or about {dollars(job.spent.cost * job.total / job.done)} at the sample’s rate."
    return f"{extent}, and keeps the sample."


class GenerateDialog(JobDialog):
    """It keeps its fields from one opening to the next, but never a job that the user has not gone on with."""

    approved = Signal(object)
    """The job whose sample the user has accepted. The rest of it has yet to be run."""

    def __init__(self, context: Context, parent: QWidget) -> None:
        super().__init__(context, parent, "Generate a dataset", "Write a sample")
        self.student: str | None = None
        self._seed: GenerationFormSeed | None = None
        self._sample: _Sample | None = None
        self.form, self.rows = GenerationForm(context), SampleRows()
        self._empty = Empty("sparkle", f"A sample of {SAMPLE_ROWS} rows comes first", _PURPOSE)
        self._views = stack(self._empty, self.rows)
        self._tally, self._remarks = Label(kind="small", wrap=True), Label(kind="small", tone="warning", wrap=True)
        self._next = Line(kind="small")
        self._job.cancel.relabel("Stop")
        self._job.cancel.show()
        fields = scrolling(column(self.form))
        fields.setFixedWidth(500)
        sample = column(self._tally, self._remarks, (self._views, 1), self._job, self.notice)
        buttons = row((self._next, 1), self.cancel, self.submit)
        body = row(fields, (sample, 1), gap=MARGIN)
        self.setLayout(column(self.title, (body, 1), self.form.teacher.leaving, buttons, gap=PAD - 4, margin=MARGIN))
        # Or Return in a field would send text away.
        self.submit.setDefault(False)
        shortcut(self, "Ctrl+Return", self.submit.click)
        self.form.edited.connect(self._enable)
        self.rejected.connect(self._discard)
        self.resize(1020, 660)
        self._show(None)

    def offer(self, seed: GenerationFormSeed) -> None:
        """Open the dialog. With the same seed as last time, what was typed is still there."""
        if seed != self._seed:
            self._seed, self.student = seed, seed.student
            self.form.take(seed)
        self.title.setText(f"Generate a dataset for {seed.student}" if seed.student else "Generate a dataset")
        self.notice.hide()
        self.open()

    def _request(self) -> tuple[NewGenerationJob | None, str]:
        """Return the form's request, or why it cannot be sent yet."""
        try:
            request = self.form.request()
        except GreenroomError as error:
            return None, str(error)
        return (None, "Checking where the teacher runs…") if self.form.teacher.hosts is None else (request, "")

    def _approvable(self) -> GenerationJob | None:
        """Return the sample's job, if it went well and the form has not changed since."""
        sample = self._sample
        return sample.job if sample and not sample.job.problem and sample.request == self._request()[0] else None

    def _enable(self) -> None:
        (request, obstacle), job = self._request(), self._approvable()
        self.submit.relabel("Write the rest" if job else "Sample again" if self._sample else "Write a sample")
        self.submit.setEnabled(request is not None and not self._job.busy)
        if job:
            self._next.setText(_outlook(job))
        else:
            is_stale = self._sample and self._sample.request != request
            self._next.setText(obstacle or ("The form has changed since this sample." if is_stale else ""))

    def proceed(self) -> None:
        if job := self._approvable():
            self._show(None)
            self.accept()
            self.approved.emit(job)
        elif request := self._request()[0]:
            self._discard()
            work = partial(_write_sample, request, self.form.teacher.hosts or [])
            self._job.start("Asking the teacher", work, self._arrived)

    def _arrived(self, sample: _Sample) -> None:
        self._show(sample)
        if self.isVisible():
            self.notice.error(sample.job.problem or "")
        else:
            self._discard()

    def _show(self, sample: _Sample | None) -> None:
        self._sample = sample
        self._tally.say(f"The sample: {sample.job.tally}." if sample else None)
        self._remarks.say("\n".join(first_lines(sample.job.warnings, LINES_SHOWN)) if sample else None)
        self.rows.set(sample.rows if sample else [])
        self._views.setCurrentWidget(self.rows if sample else self._empty)
        self._enable()

    def _discard(self) -> None:
        if self._sample:
            self._context.bridge.call(partial(discard_job, number=self._sample.job.id))
            self._show(None)
