"""An unfinished generation job: its progress, cost and dropped rows, and the ways to go on with it."""

from functools import partial

from greenroom.core.client import Client, GenerationJob
from greenroom.core.schema.budget import dollars
from greenroom.core.schema.generation import DROP_CAUSES, SAMPLE_ROWS, leaving_notice

from ....bridge.job_list import JobListModel
from ....context import Context
from ....theme import MARGIN
from ....widgets.basics import Button, Label, Line
from ....widgets.caps import CapFields
from ....widgets.form import Fold
from ....widgets.job_monitor import JobKind, JobMonitor
from ....widgets.layout import card, column, row
from ....widgets.notices import Notice
from ....widgets.stat_row import StatRow
from ....wording import generation_size, joined
from .sample import SampleRows, first_rows

_KIND = JobKind(
    name="generation job",
    activity="Generating",
    after_delete="The rows that it has written are lost.",
    stop=Client.stop_generation_job,
    delete=Client.delete_generation_job,
)


class GenerationMonitor(JobMonitor[GenerationJob]):
    def __init__(self, context: Context, jobs: JobListModel[GenerationJob]) -> None:
        super().__init__(context, self._go_on, _KIND)
        self._jobs = jobs
        self._fetched: object = None
        self._title, self._about = Line(kind="title"), Line(kind="small")
        self._finish = Button("Finish now", self._make_dataset, tip="Make the dataset of the rows that it has")
        self.figures = StatRow("Rows kept", "Dropped", "Calls", "Tokens", "Cost")
        self._causes = Label(kind="small", wrap=True)
        self._caps, self._leaving, self.rows = CapFields(), Notice(dismissable=False), SampleRows()
        self._caps.edited.connect(lambda: self._resume.setEnabled(self._caps.valid))
        self._fold = Fold("Caps", column(self._caps))
        self._fold.summary.setText("They count from the start of the job, and are saved by Resume.")
        heading = row(self._title, self._status, None, self._finish, self._resume, self._delete)
        news = (self._progress, self._job, self._leaving, self.problems, self.notice)
        state = card(self.figures, self._causes, self._fold)
        first = (Label("Its first rows", "heading"), (self.rows, 1))
        self.setLayout(column(column(heading, self._about, self._remarks, gap=2), *news, state, *first, margin=MARGIN))

    def draw(self, found: GenerationJob) -> None:
        before = self._shown
        if before is None or (before.id, before.request) != (found.id, found.request):
            self._caps.set(found.request)
            self._fold.unfold(any(self._caps.values.values()))
        status = self._draw_state(found, self._jobs.job(found.id), found.done)
        self._title.setText(found.name)
        # While it runs, the progress row has a fresher count.
        extent = None if status == "running" else f"{found.done:,} of {generation_size(found)}"
        self._about.setText(joined(f"Generation job {found.id}", f"taught by {found.request.teacher}", extent))
        dropped, spent = sum(found.dropped.values()), found.spent
        counts = (found.rows, dropped, spent.calls, spent.tokens)
        self.figures.set(*(f"{count:,}" for count in counts), dollars(spent.cost) if spent.cost else None)
        causes = joined(*(f"{count:,} {DROP_CAUSES[cause]}" for cause, count in found.dropped.items()))
        self._causes.say(causes and f"Dropped: {causes}")
        self._leaving.say(leaving_notice(found.hosts), "warning")
        is_stopped = status == "stopped"
        self.problems.error((self._jobs.error(found.id) or found.problem or "") if is_stopped else "")
        for part in (self._resume, self._finish, self._fold):
            part.setVisible(is_stopped)
        self._resume.setEnabled(self._caps.valid)
        self._finish.setEnabled(found.rows > 0)
        self._fetch_rows(found, dropped)

    def _fetch_rows(self, found: GenerationJob, dropped: int) -> None:
        wanted = (found.id, min(found.rows, SAMPLE_ROWS), min(dropped, SAMPLE_ROWS))
        if wanted != self._fetched:
            self._fetched = wanted
            self._context.bridge.call(partial(first_rows, job=found.id), self.rows.set, self.notice.error, key=self)

    def _go_on(self, number: int) -> None:
        self._jobs.run(number, None, **self._caps.values)

    def _make_dataset(self) -> None:
        if found := self._shown:
            self._job.start("Making the dataset", lambda c, **_: c.finish_generation_job(found.id), self._jobs.keep)
