"""Stores trace sets and their traces."""

import sqlite3
from collections.abc import Iterator

from ...common.errors import NotFoundError
from ...schema.traces import Standing, Trace, TraceSet
from ..events import PublishingStore

TOPIC = "traces"
_AT_ONCE = 200
_STANDINGS = """
    SELECT target, sum(NOT failed) AS played, sum(completed) AS completed, count(reward) AS scored,
        sum(failed) AS failed, sum(cut_off) AS cut_off, avg(reward) AS reward
    FROM traces WHERE trace_set = ? GROUP BY target ORDER BY min(place)"""


class TraceStore(PublishingStore):
    def all(self) -> list[TraceSet]:
        return list(map(self._counted, self._database.rows("SELECT * FROM trace_sets ORDER BY id DESC")))

    def get(self, number: int) -> TraceSet:
        if not (rows := self._database.rows("SELECT * FROM trace_sets WHERE id = ?", number)):
            raise NotFoundError(f"There is no trace set {number}. `greenroom trace list` shows them.")
        return self._counted(rows[0])

    def _counted(self, row: sqlite3.Row) -> TraceSet:
        standings = [Standing(**one) for one in self._database.rows(_STANDINGS, row["id"])]
        keys = ("played", "scored", "failed", "cut_off")
        counts = {key: sum(getattr(one, key) for one in standings) for key in keys}
        found = TraceSet.model_validate_json(row["body"])
        return found.model_copy(update={"id": row["id"], "standings": standings, **counts})

    def add(self, draft: TraceSet) -> TraceSet:
        number = self._database.execute("INSERT INTO trace_sets (body) VALUES (?)", draft.model_dump_json())
        self._events.changed(TOPIC)
        return self.get(number)

    def save(self, found: TraceSet) -> None:
        self._database.execute("UPDATE trace_sets SET body = ? WHERE id = ?", found.model_dump_json(), found.id)
        self._events.changed(TOPIC)

    def remove(self, number: int) -> None:
        self._database.execute("DELETE FROM trace_sets WHERE id = ?", self.get(number).id)
        self._events.changed(TOPIC)

    def put(self, number: int, trace: Trace) -> None:
        facts = trace.index, trace.target, trace.completed, trace.error is not None, trace.reward
        sql = "INSERT OR REPLACE INTO traces VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
        self._database.execute(sql, number, *facts, trace.model_dump_json(), trace.is_cut_off)

    def page(self, number: int, offset: int, limit: int) -> list[Trace]:
        sql = "SELECT body FROM traces WHERE trace_set = ? ORDER BY place LIMIT ? OFFSET ?"
        return self._database.records(Trace, sql, number, limit, offset)

    def between(self, number: int, start: int, end: int) -> list[Trace]:
        sql = "SELECT body FROM traces WHERE trace_set = ? AND place >= ? AND place < ? ORDER BY place"
        return self._database.records(Trace, sql, number, start, end)

    def each(self, found: TraceSet) -> Iterator[Trace]:
        for start in range(0, found.total, _AT_ONCE):
            yield from self.between(found.id, start, start + _AT_ONCE)
