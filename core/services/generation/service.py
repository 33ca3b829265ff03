"""Creates generation jobs, runs them, and makes their datasets."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial

from ...common.errors import CancelledError, GreenroomError, InvalidInputError, is_full_disk
from ...common.hosts import host_of
from ...common.operation import OperationContext
from ...data.manager import DatasetManager
from ...schema.backends import BackendEntry
from ...schema.data import describe_skipped
from ...schema.generation import (
    MOST_ROWS,
    SAMPLE_ROWS,
    GeneratedRowsQuery,
    GenerationJob,
    GenerationRunRequest,
    NewGenerationJob,
)
from ...schema.names import TRAINING, Target
from ...serving.dispatcher import Dispatcher
from ...serving.resolve import resolve
from ...store.store import Store
from ...store.tables.generation import TOPIC
from ...store.tables.spending import GenerationSpending
from ..batches.prompts import PromptFile
from ..batches.service import fingerprint
from ..job_service import JobService
from .checks import ReplyFormat
from .dataset import contents
from .description import Description
from .documents import Documents, Passages
from .prompts import BatchReplies, Prompts, side_of
from .run import GenerationRun, why_dropped
from .screening import Screen
from .source import Source
from .teacher import Teacher

_USUAL_ROWS, _USUAL_FOR_A_LABEL = 200, 20


class GenerationJobs(JobService[GenerationJob]):
    def __init__(self, store: Store, library: DatasetManager, dispatcher: Dispatcher) -> None:
        super().__init__(store.generation.all, store.generation.get)
        self._store, self._stored, self._library, self._dispatcher = store, store.generation, library, dispatcher
        GenerationSpending(store.database, store.generation).settle_abandoned()

    def hosts(self, teacher: str) -> list[str]:
        """Return the other machines that a teacher's backends are on, its fallbacks included."""
        archetype, setups = self._store.archetypes.get(Target.parse(teacher).name), self._store.backends.all()
        used = (setups.get(BackendEntry.parse(entry).backend) for entry in archetype.backends)
        hosts = (host_of(setup.url) for setup in used if setup and setup.enabled)
        return [host for host in dict.fromkeys(hosts) if host != "localhost"]

    def add(self, request: NewGenerationJob, task: OperationContext) -> GenerationJob:
        """Check a request, and pin its teacher's version. Nothing is sent until the job is run."""
        # Raises for a bad schema.
        ReplyFormat(request.labels, request.json_schema)
        request, job = request.model_copy(), partial(GenerationJob, id=0, start=request.start, created_at=time.time())
        if request.batch is not None:
            batch = self._store.batches.get(request.batch)
            pinned = batch.targets[side_of(batch, request.teacher)]
            request.teacher, digest, hosts = pinned.target, pinned.fingerprint, list[str]()
            source, items, warnings = batch.dataset_name, batch.rows, list[str]()
        else:
            if (target := Target.parse(request.teacher)).version == TRAINING:
                raise InvalidInputError("Weights in training change at every step. Choose a version as the teacher.")
            route = resolve(self._store, target)
            request.teacher, digest = f"{target.name}@{route.role.version}", fingerprint(route)
            source, items, warnings = self._describe_source(request, task)
            hosts, warnings = self.hosts(target.name), [*warnings, *filter(None, [route.fallback])]
        if items > MOST_ROWS and not request.rows:
            raise InvalidInputError(f"{source} has {items:,} rows, and a job makes at most {MOST_ROWS:,}. Give rows.")
        name = request.name or f"{source[:120]} (written by {request.teacher.removesuffix('@base')})"
        return self._stored.add(
            job(request=request, name=name, fingerprint=digest, hosts=hosts, items=items, warnings=warnings)
        )

    def _describe_source(self, request: NewGenerationJob, task: OperationContext) -> tuple[str, int, list[str]]:
        """Return the name, the number of items and the warnings of what a job starts from, and fill in its defaults."""
        if request.description:
            request.rows = request.rows or max(_USUAL_ROWS, _USUAL_FOR_A_LABEL * len(request.labels))
            line = " ".join(request.description.split())
            return line if len(line) <= 50 else f"{line[:49]}…", 0, []
        if request.documents:
            table = Passages(self._library, request.documents, task).table
        else:
            table = PromptFile(self._library, str(request.prompts), request.map, task).table
        report = table.report()
        skipped = describe_skipped(report.skipped[:1], report.skipped_rows)
        return table.dataset.name, report.rows, [*table.dataset.warnings, *skipped]

    def run(self, number: int, request: GenerationRunRequest, task: OperationContext) -> GenerationJob:
        """Write the rows that are missing, and make the dataset. A failure is the job's `problem`."""
        with self._working(number, task) as job:
            if job.dataset and self._store.datasets.find(job.dataset):
                return job
            caps = request.caps.model_dump(exclude_unset=True) if request.caps else {}
            self._stored.update(number, problem=None, request=job.request.model_copy(update=caps))
            try:
                self._run(job, request.sample, task)
            except CancelledError:
                pass
            except GreenroomError as error:
                if is_full_disk(error):
                    raise
                self._stored.update(number, problem=str(error))
            now = self._stored.get(number)
            if not request.sample:
                self._store.events.note("generation", f"Generation job {number} {now.status}: {now.tally}.")
            return now

    def _run(self, job: GenerationJob, is_sample: bool, task: OperationContext) -> None:
        screen = Screen(self._store, self._library, job, task)
        if job.dataset:
            # Its dataset has been removed since.
            return self._make_dataset(job, screen, task)
        concurrency = self._dispatcher.concurrency(job.request.teacher)
        source, rows = self._source(job, screen, concurrency, task), job.request.rows
        run = GenerationRun(self._store, job, source, screen, task)
        kept = run.run(min(SAMPLE_ROWS, rows or SAMPLE_ROWS) if is_sample else rows, concurrency)
        if is_sample:
            return self._require_rows(self._stored.get(job.id))
        if job.start == "description" and job.request.labels:
            _require_balance(job, kept, source.quotas(rows or 0))
        return self._make_dataset(self._stored.get(job.id), screen, task)

    def _source(self, job: GenerationJob, screen: Screen, concurrency: int, task: OperationContext) -> Source:
        request = job.request
        if job.start == "batch":
            return BatchReplies(self._store.batches, request)
        teacher = Teacher(self._store, self._dispatcher, job, task)
        if request.prompts:
            return Prompts(PromptFile(self._library, request.prompts, request.map, task), teacher, screen, task)
        if request.documents:
            return Documents(Passages(self._library, request.documents, task), teacher, request)
        return Description(job, teacher, lambda topics: self._stored.update(job.id, topics=topics), concurrency)

    def finish(self, number: int, task: OperationContext) -> GenerationJob:
        """Make the dataset of the rows that a stopped job has."""
        with self._working(number, task) as job:
            screen = Screen(self._store, self._library, job, task)
            if not job.dataset:
                self._stored.screen(number, screen(self._stored.candidates(number), None).causes)
            self._make_dataset(self._stored.get(number), screen, task)
            return self._stored.get(number)

    def _require_rows(self, job: GenerationJob) -> None:
        if not job.rows:
            example = self._stored.page(job.id, GeneratedRowsQuery(dropped=True, limit=1))
            raise InvalidInputError(" ".join([f"There is no usable row: {job.tally}.", *map(why_dropped, example)]))

    def _make_dataset(self, job: GenerationJob, screen: Screen, task: OperationContext) -> None:
        self._require_rows(job)
        task.report("Making the dataset")
        rows, request = partial(self._stored.kept, job.id), job.request
        warnings = [*job.warnings, *screen.warnings]
        if request.rows and job.rows < request.rows:
            warnings.append(f"It has {job.rows:,} of the {request.rows:,} rows that were asked for.")
        given = {row.reply for row in rows()} if request.labels else set()
        if unused := [label for label in request.labels if label not in given]:
            warnings.append(f"No row has the label {', '.join(unused)}, so a student cannot learn to give it.")
        remark = f"These rows are model-written, by {request.teacher}: {job.tally}."
        made = self._library.add_rows(job.name, contents(job, rows), task, remarks=[remark])
        self._stored.update(job.id, dataset=made.id, problem=None, warnings=list(dict.fromkeys(warnings)))

    @contextlib.contextmanager
    def _working(self, number: int, task: OperationContext) -> Iterator[GenerationJob]:
        try:
            with self._claim(number, task, _busy(number, "Wait for it, or stop it")):
                self._store.events.changed(TOPIC)
                yield self._stored.get(number)
        finally:
            self._store.events.changed(TOPIC)

    def remove(self, number: int) -> None:
        with self._idle(number, _busy(number, "Stop it first,")):
            self._stored.remove(number)


def _require_balance(job: GenerationJob, kept: Counter[str], quotas: dict[str, int]) -> None:
    """Refuse a set in which a label has under half of its share, as a student would learn to avoid that label."""
    if short := [f"{kept[label]} of {quota} for {label}" for label, quota in quotas.items() if 2 * kept[label] < quota]:
        raise GreenroomError(
            f"{job.request.teacher} wrote too few usable rows: {', '.join(short)}. Start a new job whose description "
            f"says what each label means, or take the rows as they are with `greenroom generation finish {job.id}`."
        )


def _busy(number: int, advice: str) -> str:
    return f"Generation job {number} is running. {advice} with `greenroom generation stop {number}`."
