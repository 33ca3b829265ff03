"""Finds the rewards of a traffic split's two versions among the trajectories."""

import json
import sqlite3
from typing import NamedTuple

from ...schema.releases import Split
from ..database import Database

_REWARD = "coalesce(total_reward, ai_judge_reward)"
_UNSEEN = f"""
    SELECT id, trajectory_id, source, agent_id, episode_id, {_REWARD} AS reward FROM trajectories AS t
    WHERE archetype = ? AND start_time >= ? AND end_time IS NOT NULL AND {_REWARD} IS NOT NULL
    AND NOT EXISTS (SELECT 1 FROM split_rewards AS s WHERE s.split = ? AND s.trajectory_id = t.trajectory_id)
    ORDER BY start_time LIMIT ?
"""


class Reward(NamedTuple):
    version: str
    value: float
    earlier: int
    """The number of earlier rewards from the same caller."""


def take_rewards(database: Database, split: Split, most: int) -> list[Reward | None]:
    """Return the rewards that have arrived since the last call. None stands for one that belongs to neither side."""
    rewards: list[Reward | None] = []
    for row in database.rows(_UNSEEN, split.archetype, int(split.started_at * 1000), split.id, most):
        version = _version(database, split, row)
        caller = row["episode_id" if row["source"] == "chat" else "agent_id"] if version else None
        earlier = "SELECT count(*) FROM split_rewards WHERE split = ? AND caller = ?"
        reward = Reward(version, row["reward"], database.rows(earlier, split.id, caller)[0][0]) if version else None
        rewards.append(reward)
        sql = "INSERT INTO split_rewards VALUES (?, ?, ?, ?)"
        database.execute(sql, split.id, row["trajectory_id"], version, caller)
    return rewards


def total_rewards(database: Database, split: Split) -> None:
    """Recompute each side's count and mean from the current rewards, since a rating can be removed."""
    sql = f"""
        SELECT count({_REWARD}), avg({_REWARD}) FROM split_rewards JOIN trajectories USING (trajectory_id)
        WHERE split = ? AND version = ?
    """
    for side in (split.live, split.candidate):
        side.rewards, side.mean_reward = database.rows(sql, split.id, side.version)[0]


def _version(database: Database, split: Split, row: sqlite3.Row) -> str | None:
    if row["source"] in ("api", "chat"):
        # Whoever asks for a version by its number was not assigned to it.
        sql = "SELECT json_extract(body, '$.metadata.greenroom_split') FROM trajectory_details WHERE trajectory = ?"
        if database.rows(sql, row["id"])[0][0] != split.id:
            return None
    elif row["source"] not in ("recorded", "imported"):
        return None
    if row["source"] == "chat":
        sql = "SELECT json_extract(body, '$.metadata.version') FROM trajectory_details WHERE trajectory = ?"
        named = {database.rows(sql, row["id"])[0][0]}
    else:
        steps = database.rows("SELECT body FROM trajectory_steps WHERE trajectory = ?", row["id"])
        calls = [call for step in steps for call in json.loads(step[0])["llm_calls"]]
        # An agent that records for itself may have kept only a reply's `model`, which is NAME@VERSION.
        named = {(call["model_version"] or call["model"]).removeprefix(f"{split.archetype}@") for call in calls}
    sides = named & {split.live.version, split.candidate.version}
    return sides.pop() if len(sides) == 1 else None
