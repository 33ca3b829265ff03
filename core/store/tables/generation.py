"""Stores generation jobs, and each row that their teacher writes, kept or dropped."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...common.errors import NotFoundError
from ...schema.generation import DROP_CAUSES, DropCause, GeneratedRow, GeneratedRowsQuery, GenerationJob
from ..events import PublishingStore
from .batches import ROWS_AT_ONCE

TOPIC = "generation"
_DERIVED = {"status", "items_done", "rows", "dropped"}
_KEPT = "dropped IS NULL AND screened IS NULL"
_LEAST_CERTAIN_FIRST = "confidence IS NULL, confidence, item, place"


class GenerationStore(PublishingStore):
    def add(self, draft: GenerationJob) -> GenerationJob:
        with self._database.transaction():
            number = self._database.execute("INSERT INTO generation_jobs VALUES (NULL, '')")
            self._save(draft.model_copy(update={"id": number}))
            self._events.changed(TOPIC)
        return self.get(number)

    def all(self) -> list[GenerationJob]:
        found = self._database.records(GenerationJob, "SELECT body FROM generation_jobs ORDER BY id DESC")
        return list(map(self._with_counts, found))

    def unfinished(self) -> list[GenerationJob]:
        """Return the jobs that have made no dataset yet, without their counts."""
        sql = "SELECT body FROM generation_jobs WHERE json_extract(body, '$.dataset') IS NULL"
        return self._database.records(GenerationJob, sql)

    def get(self, job: int) -> GenerationJob:
        return self._with_counts(self.without_counts(job))

    def without_counts(self, job: int) -> GenerationJob:
        """Return a job without counting its rows, which is cheap enough for every call to its teacher."""
        if not (found := self._database.record(GenerationJob, "SELECT body FROM generation_jobs WHERE id = ?", job)):
            raise NotFoundError(f"There is no generation job {job}. `greenroom generation list` shows them.")
        return found

    def _with_counts(self, job: GenerationJob) -> GenerationJob:
        sql = "SELECT dropped, screened, count(*), total(place = 0) FROM generated_rows WHERE job = ? GROUP BY 1, 2"
        counts = Counter[str | None]()
        for dropped, screened, count, items in self._database.rows(sql, job.id):
            counts[dropped or screened] += count
            job.items_done += int(items)
        job.rows, job.dropped = counts[None], {cause: counts[cause] for cause in DROP_CAUSES if counts[cause]}
        job.status = "completed" if job.dataset else "stopped"
        return job

    def update(self, job: int, **changes: Any) -> None:
        """Change a job's fields. The caller publishes the change, as spending alone changes at every call."""
        with self._database.transaction():
            self._save(self.without_counts(job).model_copy(update=changes))

    def _save(self, job: GenerationJob) -> None:
        body = job.model_dump_json(exclude=_DERIVED)
        self._database.execute("UPDATE generation_jobs SET body = ? WHERE id = ?", body, job.id)

    def remove(self, job: int) -> None:
        with self._database.transaction():
            self._database.execute("DELETE FROM generated_rows WHERE job = ?", self.without_counts(job).id)
            self._database.execute("DELETE FROM generation_jobs WHERE id = ?", job)
            self._events.changed(TOPIC)

    def add_rows(self, job: int, item: int, rows: Sequence[GeneratedRow]) -> None:
        """Store all of an item's rows at once, which marks it as done."""
        sql = "INSERT INTO generated_rows VALUES (?, ?, ?, ?, NULL, ?, ?)"
        with self._database.transaction():
            for place, row in enumerate(rows):
                body = row.model_dump_json(exclude_defaults=True)
                self._database.execute(sql, job, item, place, row.dropped, row.confidence, body)

    def items_done(self, job: int) -> set[int]:
        return {row[0] for row in self._database.rows("SELECT item FROM generated_rows WHERE job = ?", job)}

    def candidates(self, job: int) -> Iterator[tuple[int, GeneratedRow]]:
        """Yield the id and the contents of each row that passed its own checks, in the order of the items."""
        return self._rows(job, "dropped IS NULL", "item, place")

    def kept(self, job: int) -> Iterator[GeneratedRow]:
        """Yield the rows that passed every check, the least certain first."""
        return (row for _, row in self._rows(job, _KEPT, _LEAST_CERTAIN_FIRST))

    def page(self, job: int, query: GeneratedRowsQuery) -> list[GeneratedRow]:
        # A sample is to show the range, so it takes a row of each item.
        order = _LEAST_CERTAIN_FIRST if self.without_counts(job).dataset else "place, item"
        where = f"NOT ({_KEPT})" if query.dropped else _KEPT
        rows = self._rows(job, where, f"{order} LIMIT ? OFFSET ?", query.limit, query.offset)
        return [row for _, row in rows]

    def _rows(self, job: int, where: str, order: str, *values: int) -> Iterator[tuple[int, GeneratedRow]]:
        sql = f"SELECT rowid FROM generated_rows WHERE job = ? AND {where} ORDER BY {order}"
        ids = [row[0] for row in self._database.rows(sql, job, *values)]
        sql = """SELECT stored.rowid, screened, body FROM json_each(?) AS wanted
                 JOIN generated_rows AS stored ON stored.rowid = wanted.value ORDER BY wanted.key"""
        for start in range(0, len(ids), ROWS_AT_ONCE):
            for number, cause, body in self._database.rows(sql, json.dumps(ids[start : start + ROWS_AT_ONCE])):
                row = GeneratedRow.model_validate_json(body)
                row.dropped = row.dropped or cause
                yield number, row

    def screen(self, job: int, causes: Mapping[int, DropCause]) -> None:
        """Replace the causes that depend on the other rows. `causes` is by the ids that `candidates` gives."""
        with self._database.transaction():
            self._database.execute("UPDATE generated_rows SET screened = NULL WHERE job = ? AND screened NOT NULL", job)
            for number, cause in causes.items():
                self._database.execute("UPDATE generated_rows SET screened = ? WHERE rowid = ?", cause, number)
