"""Translates a filter and an order of trajectories to SQL."""

import json
from typing import Any

from ...schema.trajectories import (
    TrajectoryFilter,
    TrajectoryQuery,
)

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
