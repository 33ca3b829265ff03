"""Reads trajectories: one in full, or many by a filter that is translated to SQL."""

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
from ..events import PublishingStore

GROUP = "coalesce(scenario_id, window_id)"
SCORED = "coalesce(ai_judge_reward, total_reward) IS NOT NULL"
_EQUAL = ("archetype", "agent_id", "scenario_id", "episode_id", "window_id", "source", "used_in_training")
_STATES = {
    "open": "end_time IS NULL",
    "unscored": f"end_time IS NOT NULL AND NOT {SCORED}",
    "scored": f"end_time IS NOT NULL AND {SCORED}",
    "judged": "ai_judge_reward IS NOT NULL",
}
_RIVALS = "scenario_id IN (SELECT scenario_id FROM trajectories WHERE source = 'chat' AND archetype = ?)"


def where(wanted: TrajectoryFilter, *, rivals: bool = False) -> tuple[str, list[Any]]:
    """Return a filter as SQL and its values. `rivals` adds the chat replies that an archetype's were compared with."""
    conditions, values = ["1"], []
    for column in _EQUAL:
        if (value := getattr(wanted, column)) is None:
            continue
        if rivals and column == "archetype":
            conditions.append(f"(archetype = ? OR source = 'chat' AND {_RIVALS})")
            values += [value, value]
        else:
            conditions.append(f"{column} = ?")
            values.append(value)
    if wanted.trajectory_ids is not None:
        conditions.append("trajectory_id IN (SELECT value FROM json_each(?))")
        values.append(json.dumps(wanted.trajectory_ids))
    if wanted.state:
        conditions.append(_STATES[wanted.state])
    if needle := wanted.text.strip().casefold():
        conditions.append("instr(search, ?)")
        values.append(needle)
    return " AND ".join(conditions), values


def order(query: TrajectoryQuery) -> str:
    column, way = GROUP if query.sort == "group" else query.sort, "DESC" if query.descending else "ASC"
    return f"{column} {way}{' NULLS LAST' * (column != 'start_time')}, id {way}"


class TrajectoryReads(PublishingStore):
    def summary(self, trajectory_id: str) -> TrajectorySummary:
        return TrajectorySummary(**self._row(trajectory_id))

    def get(self, trajectory_id: str) -> Trajectory:
        """Return a trajectory in full, with `messages` made from its steps if it has none of its own."""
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
        """Return the ids of the matching trajectories, finished or not, oldest first."""
        condition, values = where(wanted)
        sql = f"SELECT trajectory_id FROM trajectories WHERE {condition} ORDER BY start_time, id"
        return [row[0] for row in self._database.rows(sql, *values)]

    def groups(self, wanted: TrajectoryFilter, *, rivals: bool = False) -> dict[str, list[str]]:
        """Return the ids of finished trajectories by scenario, or else by window, oldest first."""
        return self._groups(*where(wanted, rivals=rivals))

    def unjudged(self, archetype: str, window: str | None = None) -> dict[str, list[str]]:
        """Return the `groups` that the judge has yet to score. Chat feedback is left out: the user has scored it."""
        condition, values = where(TrajectoryFilter(archetype=archetype, window_id=window))
        return self._groups(f"{condition} AND ai_judge_reward IS NULL AND source != 'chat'", values)

    def _groups(self, condition: str, values: list[Any]) -> dict[str, list[str]]:
        sql = f"SELECT {GROUP}, trajectory_id FROM trajectories WHERE end_time IS NOT NULL AND {condition}"
        groups = defaultdict(list)
        for group, trajectory_id in self._database.rows(f"{sql} ORDER BY start_time, id", *values):
            groups[group].append(trajectory_id)
        return dict(groups)

    def windows(self, wanted: TrajectoryFilter) -> list[WindowSummary]:
        """Return the windows that have matching trajectories, newest first."""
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
