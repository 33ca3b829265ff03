"""Reading trajectories: one whole, or many by a filter."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ...common.errors import NotFoundError
from ...common.windows import window_is_complete, window_range
from ...schema.trajectories import (
    Trajectory,
    TrajectoryFilter,
    TrajectoryPage,
    TrajectoryQuery,
    TrajectoryStep,
    TrajectorySummary,
    WindowSummary,
    dialogue,
)
from ..database import Database
from .trajectory_queries import GROUP, SCORED, order, where


class TrajectoryReads:
    def __init__(self, database: Database) -> None:
        self._database = database

    def summary(self, trajectory_id: str) -> TrajectorySummary:
        return TrajectorySummary(**self._row(trajectory_id))

    def get(self, trajectory_id: str) -> Trajectory:
        """Its `messages` are the whole of it as a conversation."""
        with self._database.transaction():
            row = self._row(trajectory_id)
            found = Trajectory(**row, **self._details(row["id"]), steps=self._steps(row["id"]))
        found.messages = found.messages or dialogue_of(found.steps)
        return found

    def page(self, query: TrajectoryQuery) -> TrajectoryPage:
        condition, values = where(query)
        # Ids alone are sorted, which is quicker than carrying whole rows through the sorter.
        ids = f"SELECT id FROM trajectories WHERE {condition} ORDER BY {order(query)} LIMIT ? OFFSET ?"
        sql = f"SELECT * FROM trajectories WHERE id IN ({ids}) ORDER BY {order(query)}"
        with self._database.transaction():
            total = self._database.rows(f"SELECT count(*) FROM trajectories WHERE {condition}", *values)[0][0]
            rows = self._database.rows(sql, *values, query.limit, query.offset)
        return TrajectoryPage(total=total, trajectories=[TrajectorySummary(**row) for row in rows])

    def ids(self, wanted: TrajectoryFilter) -> list[str]:
        """Finished or not; oldest first."""
        condition, values = where(wanted)
        sql = f"SELECT trajectory_id FROM trajectories WHERE {condition} ORDER BY start_time, id"
        return [row[0] for row in self._database.rows(sql, *values)]

    def groups(self, wanted: TrajectoryFilter, *, rivals: bool = False) -> dict[str, list[str]]:
        """The ids of finished ones under their scenario, or else their window; oldest first."""
        return self._groups(*where(wanted, rivals=rivals))

    def unjudged(self, archetype: str, window: str | None = None) -> dict[str, list[str]]:
        """As `groups`, for the judge. Feedback from chat is left out: the user has scored it."""
        condition, values = where(TrajectoryFilter(archetype=archetype, window_id=window))
        return self._groups(f"{condition} AND ai_judge_reward IS NULL AND source != 'chat'", values)

    def _groups(self, condition: str, values: list[Any]) -> dict[str, list[str]]:
        sql = f"SELECT {GROUP}, trajectory_id FROM trajectories WHERE end_time IS NOT NULL AND {condition}"
        groups = defaultdict(list)
        for group, trajectory_id in self._database.rows(f"{sql} ORDER BY start_time, id", *values):
            groups[group].append(trajectory_id)
        return dict(groups)

    def windows(self, wanted: TrajectoryFilter) -> list[WindowSummary]:
        """Those that hold any, newest first."""
        condition, values = where(wanted)
        figures = f"window_id, count(*), sum(end_time IS NOT NULL AND {SCORED}), avg(total_reward)"
        sql = f"SELECT {figures} FROM trajectories WHERE {condition} GROUP BY window_id ORDER BY window_id DESC"
        return [_window(*row) for row in self._database.rows(sql, *values)]

    def _find(self, trajectory_id: str) -> sqlite3.Row | None:
        rows = self._database.rows("SELECT * FROM trajectories WHERE trajectory_id = ?", trajectory_id)
        return rows[0] if rows else None

    def _row(self, trajectory_id: str) -> sqlite3.Row:
        if (row := self._find(trajectory_id)) is None:
            raise NotFoundError(f"There is no trajectory {trajectory_id[:80]!r}. See `greenroom trajectory list`.")
        return row

    def _steps(self, number: int) -> list[TrajectoryStep]:
        sql = "SELECT body FROM trajectory_steps WHERE trajectory = ? ORDER BY step_number"
        return self._database.records(TrajectoryStep, sql, number)

    def _details(self, number: int) -> Any:
        return json.loads(self._database.rows("SELECT body FROM trajectory_details WHERE trajectory = ?", number)[0][0])


def dialogue_of(steps: Iterable[TrajectoryStep]) -> list[dict[str, Any]]:
    return dialogue(call for step in steps for call in step.llm_calls)


def _window(window: str, count: int, scored: int, mean: float | None) -> WindowSummary:
    start, end = window_range(window)
    return WindowSummary(
        window_id=window,
        start_time=start,
        end_time=end,
        complete=window_is_complete(window),
        trajectories=count,
        scored=scored,
        mean_reward=mean,
    )
