"""Stores automation's settings and cycles, and finds the trajectories that it has not used yet."""

import time
from typing import Any, NamedTuple

from ...common.errors import NotFoundError
from ...common.windows import HOUR, current_window, now_ms
from ...schema.automation import TOPIC, AutomationSettings, Cycle, DataCounts
from ...schema.trajectories import TrajectoryFilter
from ..events import PublishingStore
from .trajectory_queries import GROUP, SCORED, where

IDLE_CYCLES_KEPT = 20
_NEWEST = "ORDER BY start_time DESC, id DESC"
_NEW = """NOT used_in_training AND id NOT IN (
    SELECT trajectory FROM cycle_trajectories
    WHERE cycle IN (SELECT id FROM cycles WHERE json_extract(body, '$.version') IS NOT NULL)
)"""


class NewData(NamedTuple):
    trajectories: int
    groups: int
    newest: list[str]


class CycleStore(PublishingStore):
    def settings(self, name: str) -> AutomationSettings:
        sql = "SELECT body FROM automation WHERE archetype = ?"
        return self._database.record(AutomationSettings, sql, name) or AutomationSettings()

    def save_settings(self, name: str, settings: AutomationSettings) -> None:
        self._database.execute("INSERT OR REPLACE INTO automation VALUES (?, ?)", name, settings.model_dump_json())
        self._events.changed(TOPIC)

    def due(self) -> dict[str, float]:
        """Return when the next cycle is due for each enabled archetype that has none under way."""
        times, sql = {}, "SELECT archetype FROM automation WHERE json_extract(body, '$.enabled')"
        with self._database.transaction():
            for (name,) in self._database.rows(sql):
                if (last := self.latest(name)) is None:
                    times[name] = time.time()
                elif last.finished_at is not None:
                    times[name] = last.finished_at + self.settings(name).interval_hours * 3600
        return times

    def add(self, name: str, **fields: Any) -> Cycle:
        sql = "INSERT INTO cycles (archetype, after_run, body) SELECT ?, coalesce(max(id), 0), '' FROM runs"
        with self._database.transaction():
            number = self._database.execute(sql, name)
            # A short interval with no data would otherwise bury the cycles that did something.
            idle = "archetype = ? AND ended AND json_extract(body, '$.status') = 'not_ready'"
            old = f"SELECT id FROM cycles WHERE {idle} ORDER BY id DESC LIMIT -1 OFFSET {IDLE_CYCLES_KEPT}"
            self._database.execute(f"DELETE FROM cycles WHERE id IN ({old})", name)
            return self._save(Cycle(cycle=number, archetype=name, started_at=time.time(), **fields))

    def update(self, number: int, **changes: Any) -> Cycle:
        with self._database.transaction():
            return self._save(self.get(number).model_copy(update=changes))

    def _save(self, cycle: Cycle) -> Cycle:
        sql = "UPDATE cycles SET ended = ?, body = ? WHERE id = ?"
        self._database.execute(sql, cycle.ended, cycle.model_dump_json(), cycle.cycle)
        self._events.changed(TOPIC)
        return cycle

    def get(self, number: int) -> Cycle:
        if found := self._database.record(Cycle, "SELECT body FROM cycles WHERE id = ?", number):
            return found
        raise NotFoundError(f"There is no cycle {number}. `greenroom pipeline cycles NAME` lists them.")

    def of(self, name: str, limit: int) -> list[Cycle]:
        """Return an archetype's cycles, newest first."""
        sql = "SELECT body FROM cycles WHERE archetype = ? ORDER BY id DESC LIMIT ?"
        return self._database.records(Cycle, sql, name, limit)

    def latest(self, name: str) -> Cycle | None:
        return next(iter(self.of(name, 1)), None)

    def under_way(self) -> list[Cycle]:
        return self._database.records(Cycle, "SELECT body FROM cycles WHERE NOT ended ORDER BY id")

    def run_of(self, cycle: Cycle) -> int | None:
        """Return the run that an active cycle submitted, even if the engine stopped before recording it."""
        sql = """SELECT min(id) FROM runs WHERE id > (SELECT after_run FROM cycles WHERE id = ?)
                 AND json_extract(body, '$.archetype') = ? AND json_extract(body, '$.automatic')"""
        number: int | None = self._database.rows(sql, cycle.cycle, cycle.archetype)[0][0]
        return number

    def count_try(self, number: int, reached: int) -> int:
        """Count an attempt at a cycle, and return how many in a row have got no further than `reached`."""
        sql = "UPDATE cycles SET tries = CASE WHEN ? > reached THEN 1 ELSE tries + 1 END, reached = max(reached, ?)"
        return int(self._database.rows(f"{sql} WHERE id = ? RETURNING tries", reached, reached, number)[0][0])

    def forget_tries(self, number: int) -> None:
        self._database.execute("UPDATE cycles SET tries = 0 WHERE id = ?", number)

    def examples(self, name: str) -> list[str]:
        """Return the ids of its scored trajectories that may be trained on, newest first."""
        condition, values = _trainable(name, rivals=True)
        sql = f"SELECT trajectory_id FROM trajectories WHERE {condition} {_NEWEST}"
        return [row[0] for row in self._database.rows(sql, *values)]

    def new_data(self, name: str, sample: int) -> NewData:
        condition, values = _trainable(name)
        source = f"FROM trajectories WHERE {condition} AND {_NEW}"
        ((count, groups),) = self._database.rows(f"SELECT count(*), count(DISTINCT {GROUP}) {source}", *values)
        newest = self._database.rows(f"SELECT trajectory_id {source} {_NEWEST} LIMIT ?", *values, sample)
        return NewData(count, groups, [row[0] for row in newest])

    def note_considered(self, cycle: Cycle) -> None:
        """Mark every trajectory that is new now as seen by this cycle."""
        condition, values = _trainable(cycle.archetype)
        sql = f"INSERT OR REPLACE INTO cycle_trajectories SELECT id, ? FROM trajectories WHERE {condition} AND {_NEW}"
        self._database.execute(sql, cycle.cycle, *values)

    def in_closed_windows(self, name: str) -> set[str]:
        """Return the ids of unused, trainable trajectories whose window is over."""
        sql = "SELECT trajectory_id FROM trajectories WHERE archetype = ? AND window_id < ? AND is_training_data"
        return {row[0] for row in self._database.rows(f"{sql} AND NOT used_in_training", name, current_window())}

    def counts(self, name: str) -> DataCounts:
        sums = ", ".join(f"total({test})" for test in ("1", SCORED, "used_in_training", *["start_time >= ?"] * 2))
        sql = f"SELECT {sums} FROM trajectories WHERE archetype = ? AND end_time IS NOT NULL"
        (row,) = self._database.rows(sql, now_ms() - 24 * HOUR, now_ms() - 7 * 24 * HOUR, name)
        return DataCounts(total=row[0], scored=row[1], used=row[2], last_day=row[3], last_week=row[4])


def _trainable(name: str, *, rivals: bool = False) -> tuple[str, list[Any]]:
    condition, values = where(TrajectoryFilter(archetype=name, state="scored"), rivals=rivals)
    return f"{condition} AND is_training_data", values
