"""Runs a generation job in rounds: ask for the rows that are missing, screen all rows, and ask again."""

from collections import Counter
from functools import partial

from ...common.errors import CancelledError, ConflictError, GreenroomError, InvalidInputError, explain
from ...common.operation import OperationContext
from ...schema.budget import CapReachedError, dollars
from ...schema.generation import DROP_CAUSES, DropCause, GeneratedRow, GenerationJob
from ...store.store import Store
from ...store.tables.generation import TOPIC
from ..job_runner import JobRunner
from .screening import Screen
from .source import Item, Source

MOST_FAILURES_IN_A_ROW = 5
MOST_USELESS_IN_A_ROW = 20
_ADVICE: dict[DropCause, str] = {
    "cut": "Start a new job with a higher max_tokens, or ask for shorter replies.",
    "refused": "Correct what it refuses, or choose another teacher.",
    "malformed": "Choose a more capable teacher, or mend the instructions.",
    "unsupported": "Choose a more capable teacher, and have it write in the documents' language.",
    "other_label": "Say in the description what each label means, or choose a more capable teacher.",
}
"""For the causes that are the teacher's doing."""


class GenerationRun:
    """One pass over a job. Only the requests in flight and the rows' questions are in memory."""

    def __init__(
        self, store: Store, job: GenerationJob, source: Source, screen: Screen, task: OperationContext
    ) -> None:
        self._stored, self._job, self._source, self._screen = store.generation, job, source, screen
        changed = partial(store.events.changed, TOPIC)
        self._runner = JobRunner(
            task, self._describe, job.done, job.total, MOST_FAILURES_IN_A_ROW, changed, report_seconds=0.1
        )
        self._done = self._stored.items_done(job.id)
        self._dropped = sum(job.dropped.values())
        self._useless = 0
        self._error: GreenroomError | None = None

    def run(self, rows: int | None, concurrency: int) -> Counter[str]:
        """Go on until there are `rows` rows, or the source is used up, and return the counts of the rows kept.

        Raises if the teacher keeps failing.
        """
        while True:
            kept, before, self._error = self._screen_rows(), len(self._done), None
            self._runner.advance()
            self._runner.run(self._source.pending(self._done, kept, rows), self._write, self._keep, concurrency)
            if len(self._done) == before:
                break
        if self._error:
            raise self._error
        return kept

    def _screen_rows(self) -> Counter[str]:
        """Drop the rows that repeat others or a suite's, and return the counts of the rest."""
        wanted = self._job.request.rows
        found = self._screen(self._stored.candidates(self._job.id), self._source.quotas(wanted) if wanted else None)
        self._stored.screen(self._job.id, found.causes)
        now = self._stored.get(self._job.id)
        self._runner.done, self._dropped = now.done, sum(now.dropped.values())
        return found.kept

    def _write(self, item: Item) -> list[GeneratedRow] | GreenroomError:
        try:
            return item.write()
        except (CancelledError, CapReachedError, ConflictError, InvalidInputError):
            raise
        except Exception as error:
            return explain(error)

    def _keep(self, item: Item, rows: list[GeneratedRow] | GreenroomError) -> None:
        failed = isinstance(rows, GreenroomError)
        is_failing = self._runner.count_attempt(failed=failed)
        if isinstance(rows, GreenroomError):
            # The item is not done, so the next round or a resume asks for it again.
            self._error = GreenroomError(f"{self._job.request.teacher} could not answer: {rows}")
            if is_failing:
                raise self._error
            return
        self._stored.add_rows(self._job.id, item.number, rows)
        self._done.add(item.number)
        good = sum(row.dropped is None for row in rows)
        self._dropped += len(rows) - good
        self._runner.advance(min(good, self._runner.total - self._runner.done) if self._job.request.rows else 1)
        # A batch's replies cost nothing more, however many are bad.
        if good or (rows[0].dropped in _ADVICE and self._job.start != "batch"):
            self._useless = 0 if good else self._useless + 1
            if self._useless == MOST_USELESS_IN_A_ROW:
                lead = f"{self._job.request.teacher} gave no usable row {MOST_USELESS_IN_A_ROW} times in a row."
                raise GreenroomError(f"{lead} {why_dropped(rows[0])}")

    def _describe(self, done: int) -> str:
        cost = self._stored.without_counts(self._job.id).spent.cost
        dropped = f" · {self._dropped:,} dropped" * bool(self._dropped)
        return f"Generating · {done:,} of {self._job.total:,}{dropped}" + f" · {dollars(cost)}" * bool(cost)


def why_dropped(row: GeneratedRow) -> str:
    """Describe a dropped row as an example of what went wrong, with what to do about it."""
    assert row.dropped
    shown = row.error or repr((row.reply or row.question)[:200])
    return f"One was {DROP_CAUSES[row.dropped]}: {shown.rstrip('.')}. {_ADVICE.get(row.dropped, '')}".strip()
