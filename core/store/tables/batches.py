"""Stores batches. Each has a copy of its prompts, so that it can be resumed even if its dataset is removed."""

import itertools
import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic import Field

from ...common.errors import NotFoundError
from ...common.records import Record
from ...schema.batches import Batch, BatchItem, BatchItemsQuery
from ...schema.chat import Reply
from ..database import Database
from ..events import EventBus, PublishingStore

# The database has one lock, so long work is done in pieces.
ROWS_AT_ONCE = 500


class BatchPrompt(Record):
    row: int
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    source: dict[str, Any] = Field(default_factory=dict)
    held_out: bool = False


class BatchStore(PublishingStore):
    """Batches, their prompts and replies. An item's index is prompt index × number of targets + target index."""

    def __init__(self, database: Database, events: EventBus) -> None:
        super().__init__(database, events)
        # Half made or half deleted when the last engine ended.
        for (batch,) in database.rows("SELECT id FROM batches WHERE body IS NULL"):
            self.erase(batch)

    def all(self) -> list[Batch]:
        return list(map(_batch, self._database.rows("SELECT * FROM batches WHERE body IS NOT NULL ORDER BY id DESC")))

    def get(self, batch: int) -> Batch:
        if not (rows := self._database.rows("SELECT * FROM batches WHERE id = ? AND body IS NOT NULL", batch)):
            raise NotFoundError(f"There is no batch {batch}. `greenroom batch list` shows them.")
        return _batch(rows[0])

    def add(self, draft: Batch, prompts: Iterable[BatchPrompt]) -> Batch:
        """Store a batch and its prompts, filling in its id, rows and columns. It is listed only once complete."""
        batch, rows, remaining = self._database.execute("INSERT INTO batches DEFAULT VALUES"), 0, iter(prompts)
        columns: dict[str, None] = {}
        try:
            while piece := list(itertools.islice(remaining, ROWS_AT_ONCE)):
                with self._database.transaction():
                    for prompt in piece:
                        body = prompt.model_dump_json(exclude_defaults=True)
                        self._database.execute("INSERT INTO batch_prompts VALUES (?, ?, ?)", batch, rows, body)
                        columns.update(dict.fromkeys(prompt.source))
                        rows += 1
        except BaseException:
            self.erase(batch)
            raise
        found = {"id": batch, "rows": rows, "columns": list(columns), "total": rows * len(draft.targets)}
        self.save(draft.model_copy(update=found))
        return self.get(batch)

    def save(self, batch: Batch) -> None:
        body = batch.model_dump_json(exclude={"status", "answered", "failed", "cut_off"})
        self._database.execute("UPDATE batches SET body = ? WHERE id = ?", body, batch.id)
        self._events.changed("batches")

    def unlist(self, batch: int) -> None:
        self._database.execute("UPDATE batches SET body = NULL WHERE id = ?", self.get(batch).id)
        self._events.changed("batches")

    def erase(self, batch: int) -> None:
        for table in ("batch_replies", "batch_prompts"):
            piece = f"SELECT rowid FROM {table} WHERE batch = ? LIMIT {ROWS_AT_ONCE}"
            while self._database.rows(piece, batch):
                self._database.execute(f"DELETE FROM {table} WHERE rowid IN ({piece})", batch)
        self._database.execute("DELETE FROM batches WHERE id = ?", batch)

    def answer(self, batch: int, index: int, reply: Reply) -> None:
        """Store an item's reply. It replaces an earlier error, but never an earlier reply."""
        failed = reply.error is not None
        with self._database.transaction():
            before = self._database.rows("SELECT failed FROM batch_replies WHERE batch = ? AND item = ?", batch, index)
            if before and not before[0][0]:
                return
            sql = "INSERT OR REPLACE INTO batch_replies VALUES (?, ?, ?, ?)"
            self._database.execute(sql, batch, index, failed, reply.model_dump_json())
            sql = "UPDATE batches SET answered = answered + ?, failed = failed + ?, cut_off = cut_off + ? WHERE id = ?"
            self._database.execute(sql, not failed, failed - len(before), reply.is_cut_off, batch)

    def unanswered(self, batch: Batch, sides: Sequence[int]) -> Iterator[tuple[int, BatchPrompt]]:
        """Yield the index and the prompt of each waiting or failed item of these targets, in request order."""
        width = len(batch.targets)
        step = max(ROWS_AT_ONCE // width, 1)
        for start in range(0, batch.rows, step):
            end = min(start + step, batch.rows)
            sql = "SELECT item FROM batch_replies WHERE batch = ? AND item >= ? AND item < ? AND NOT failed"
            done = {row[0] for row in self._database.rows(sql, batch.id, start * width, end * width)}
            wanted = [i for place in range(start, end) for side in sides if (i := place * width + side) not in done]
            prompts = self._prompts(batch, wanted)
            yield from ((index, prompts[index // width]) for index in wanted)

    def items(self, batch: Batch, query: BatchItemsQuery) -> list[BatchItem]:
        width = len(batch.targets)
        indexes: Sequence[int] = range(min(query.offset, batch.total), min(query.offset + query.limit, batch.total))
        with self._database.transaction():
            self.get(batch.id)
            if query.failed:
                sql = "SELECT item FROM batch_replies WHERE batch = ? AND failed ORDER BY item LIMIT ? OFFSET ?"
                indexes = [row[0] for row in self._database.rows(sql, batch.id, query.limit, query.offset)]
            sql = "SELECT item, body FROM batch_replies WHERE batch = ? AND item IN (SELECT value FROM json_each(?))"
            replies = {row[0]: row[1] for row in self._database.rows(sql, batch.id, json.dumps(list(indexes)))}
            prompts = self._prompts(batch, indexes)
        return [
            BatchItem(
                index=index,
                row=prompts[index // width].row,
                target=batch.targets[index % width].target,
                prompt=prompts[index // width].messages,
                tools=prompts[index // width].tools,
                held_out=prompts[index // width].held_out,
                source=prompts[index // width].source,
                reply=Reply.model_validate_json(replies[index]) if index in replies else None,
            )
            for index in indexes
        ]

    def _prompts(self, batch: Batch, indexes: Iterable[int]) -> dict[int, BatchPrompt]:
        places = json.dumps(list({index // len(batch.targets) for index in indexes}))
        sql = "SELECT place, body FROM batch_prompts WHERE batch = ? AND place IN (SELECT value FROM json_each(?))"
        return {row[0]: BatchPrompt.model_validate_json(row[1]) for row in self._database.rows(sql, batch.id, places)}


def _batch(row: sqlite3.Row) -> Batch:
    batch = Batch.model_validate_json(row["body"])
    batch.answered, batch.failed, batch.cut_off = row["answered"], row["failed"], row["cut_off"]
    batch.status = "completed" if batch.answered + batch.failed == batch.total else "stopped"
    return batch
