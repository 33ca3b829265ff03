"""Stores and queries trajectories. Each write is one idempotent transaction, so a client can retry it."""

import contextlib
import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ...common.digests import json_digest
from ...common.errors import ConflictError, InvalidInputError, NotFoundError
from ...common.records import Record
from ...common.windows import now_ms, window_is_complete, window_of, window_range
from ...schema.trajectories import (
    NewTrajectory,
    Trajectory,
    TrajectoryEnd,
    TrajectoryFilter,
    TrajectoryPage,
    TrajectoryQuery,
    TrajectoryStart,
    TrajectoryStep,
    TrajectorySummary,
    WindowSummary,
    dialogue,
    is_cut_off,
)
from ..events import PublishingStore
from .trajectory_queries import GROUP, SCORED, order, where

TOPIC = "trajectories"
_OPENING_LENGTH = 160
_NAMES = ("trajectory_id", "archetype", "agent_id", "scenario_id", "episode_id")


class TrajectoryStore(PublishingStore):
    _in_batch = False

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """Group several writes into one transaction and one event. The database's lock guards the flag."""
        with self._database.transaction():
            outer, self._in_batch = self._in_batch, True
            try:
                yield
            finally:
                self._in_batch = outer
            self._changed()

    def _changed(self) -> None:
        if not self._in_batch:
            self._events.changed(TOPIC)

    def summary(self, trajectory_id: str) -> TrajectorySummary:
        return TrajectorySummary(**self._row(trajectory_id))

    def get(self, trajectory_id: str) -> Trajectory:
        """Return a trajectory in full, with `messages` made from its steps if it has none of its own."""
        with self._database.transaction():
            row = self._row(trajectory_id)
            found = Trajectory(**row, **self._details(row["id"]), steps=self._steps(row["id"]))
        found.messages = found.messages or _dialogue_of(found.steps)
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

    def start(self, start: TrajectoryStart) -> TrajectorySummary:
        with self._database.transaction():
            if (row := self._find(start.trajectory_id)) is None:
                self._insert(start, "recorded")
                self._changed()
            elif any(row[name] != getattr(start, name) for name in _NAMES):
                raise _taken(start.trajectory_id)
            return self.summary(start.trajectory_id)

    def add_step(self, trajectory_id: str, step: TrajectoryStep) -> TrajectorySummary:
        with self._database.transaction():
            row = self._row(trajectory_id)
            sql = "SELECT sent FROM trajectory_steps WHERE trajectory = ? AND step_number = ?"
            if stored := self._database.rows(sql, row["id"], step.step_number):
                if stored[0][0] != _digest(step):
                    raise ConflictError(
                        f"Trajectory {trajectory_id!r} already has another step {step.step_number}. "
                        "Give each step a number of its own."
                    )
            elif row["end_time"] is not None:
                raise ConflictError(f"Trajectory {trajectory_id!r} has ended and takes no more steps. Start a new one.")
            else:
                self._insert_step(row["id"], step, now_ms())
                self._set(row["id"], step_count=row["step_count"] + 1)
                if not row["opening"]:
                    self._describe(row, dialogue(step.llm_calls))
                self._changed()
            return self.summary(trajectory_id)

    def end(self, trajectory_id: str, end: TrajectoryEnd) -> TrajectorySummary:
        with self._database.transaction():
            row = self._row(trajectory_id)
            sql = "SELECT ended FROM trajectory_details WHERE trajectory = ?"
            if row["end_time"] is None:
                self._finish(row, end, self._steps(row["id"]), now_ms(), _digest(end))
            elif self._database.rows(sql, row["id"])[0][0] != _digest(end):
                raise ConflictError(
                    f"Trajectory {trajectory_id!r} has already ended, with other figures. "
                    "To change its reward, give it a late one with `greenroom trajectory reward`."
                )
            return self.summary(trajectory_id)

    def add(self, new: NewTrajectory) -> bool:
        """Store a finished trajectory. Return False if it is already there."""
        steps = sorted(new.steps, key=lambda step: step.step_number)
        if len({step.step_number for step in steps}) < len(steps):
            raise InvalidInputError("Two of its steps have the same number. Give each step a number of its own.")
        messages = new.messages or _dialogue_of(steps)
        if is_cut_off(new):
            # So that automation does not count it as data.
            new = new.model_copy(update={"is_training_data": False})
        with self._database.transaction():
            if self._find(new.trajectory_id) is not None:
                known = self.get(new.trajectory_id)
                if known.messages != messages or (steps and _as_sent(known.steps) != _as_sent(steps)):
                    raise _taken(new.trajectory_id)
                return False
            row = self._insert(new, new.source)
            for step in steps:
                self._insert_step(row["id"], step, row["start_time"])
            self._describe(row, messages)
            judged, used = new.ai_judge_reward, new.used_in_training
            self._set(row["id"], step_count=len(steps), ai_judge_reward=judged, used_in_training=used)
            self._note(row["id"], messages=new.messages, tools=new.tools, ai_judge_reasoning=new.ai_judge_reasoning)
            self._finish(row, new, steps, max([row["start_time"], *(step.timestamp or 0 for step in steps)]), None)
            return True

    def set_judgement(self, trajectory_id: str, score: float, explanation: str) -> None:
        with self._database.transaction():
            number = self._row(trajectory_id)["id"]
            self._set(number, ai_judge_reward=score)
            self._note(number, ai_judge_reasoning=explanation)
            self._changed()

    def set_reward(self, trajectory_id: str, reward: float) -> TrajectorySummary:
        with self._database.transaction():
            self._set(self._row(trajectory_id)["id"], total_reward=reward, late_reward=True)
            self._changed()
            return self.summary(trajectory_id)

    def set_step_rewards(self, trajectory_id: str, rewards: Mapping[int, float]) -> int:
        """Set rewards by step number, and return how many changed. The total moves with them, keeping any bonus."""
        with self._database.transaction():
            row = self._row(trajectory_id)
            moved = [s for s in self._steps(row["id"]) if rewards.get(s.step_number, s.reward) != s.reward]
            gain = sum(rewards[step.step_number] - (step.reward or 0) for step in moved)
            for step in moved:
                step.reward = rewards[step.step_number]
                sql = "UPDATE trajectory_steps SET body = ? WHERE trajectory = ? AND step_number = ?"
                self._database.execute(sql, step.model_dump_json(), row["id"], step.step_number)
            if moved and row["end_time"] is not None and not row["late_reward"]:
                self._set(row["id"], total_reward=(row["total_reward"] or 0) + gain)
            if moved:
                self._changed()
            return len(moved)

    def note_dataset(self, dataset: str, trajectory_ids: Iterable[str]) -> None:
        """Link trajectories to a dataset. When a run on it completes, a trigger marks them as used in training."""
        ids = "SELECT ?, id FROM trajectories WHERE trajectory_id IN (SELECT value FROM json_each(?))"
        sql = f"INSERT OR IGNORE INTO trajectory_datasets {ids}"
        self._database.execute(sql, dataset, json.dumps([*trajectory_ids]))

    def remove(self, wanted: TrajectoryFilter) -> int:
        condition, values = where(wanted)
        with self._database.transaction():
            self._database.execute(f"DELETE FROM trajectories WHERE {condition}", *values)
            if count := int(self._database.rows("SELECT changes()")[0][0]):
                self._changed()
            return count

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

    def _insert(self, start: TrajectoryStart, source: str) -> sqlite3.Row:
        began, names = now_ms() if start.start_time is None else start.start_time, [getattr(start, n) for n in _NAMES]
        columns = ", ".join([*_NAMES, "window_id", "source", "start_time", "search"])
        values = [*names, start.window_id or window_of(began), source, began, "\n".join(filter(None, names)).casefold()]
        number = self._database.execute(f"INSERT INTO trajectories ({columns}) VALUES (?{', ?' * 8})", *values)
        body = json.dumps({"metadata": start.metadata})
        self._database.execute("INSERT INTO trajectory_details (trajectory, body) VALUES (?, ?)", number, body)
        return self._row(start.trajectory_id)

    def _insert_step(self, number: int, step: TrajectoryStep, now: int) -> None:
        body = (step.model_copy(update={"timestamp": now}) if step.timestamp is None else step).model_dump_json()
        sql = "INSERT INTO trajectory_steps VALUES (?, ?, ?, ?)"
        self._database.execute(sql, number, step.step_number, _digest(step), body)

    def _describe(self, row: sqlite3.Row, messages: list[dict[str, Any]]) -> None:
        prompt = ""
        for message in messages:
            if message.get("role") == "user":
                prompt = str(message.get("content"))
            elif prompt and message.get("role") == "assistant" and message.get("weight") != 0:
                break
        if opening := " ".join(prompt[: 10 * _OPENING_LENGTH].split())[:_OPENING_LENGTH]:
            self._set(row["id"], opening=opening, search=f"{row['search']}\n{opening.casefold()}")

    def _finish(
        self, row: sqlite3.Row, end: TrajectoryEnd, steps: list[TrajectoryStep], now: int, digest: str | None
    ) -> None:
        rewards = [step.reward for step in steps if step.reward is not None]
        total = sum(rewards) if end.total_reward is None and rewards else end.total_reward
        self._set(
            row["id"],
            end_time=now if end.end_time is None else end.end_time,
            total_reward=row["total_reward"] if row["late_reward"] else total,
            **end.model_dump(include={"final_status", "final_pnl", "is_training_data"}),
        )
        self._note(row["id"], metrics=end.metrics, reward_components=end.reward_components)
        self._database.execute("UPDATE trajectory_details SET ended = ? WHERE trajectory = ?", digest, row["id"])
        self._changed()

    def _set(self, number: int, **columns: Any) -> None:
        sql = f"UPDATE trajectories SET {', '.join(f'{name} = ?' for name in columns)} WHERE id = ?"
        self._database.execute(sql, *columns.values(), number)

    def _note(self, number: int, **fields: Any) -> None:
        if given := {name: value for name, value in fields.items() if value or value == ""}:
            body = json.dumps(self._details(number) | given)
            self._database.execute("UPDATE trajectory_details SET body = ? WHERE trajectory = ?", body, number)


def _as_sent(steps: Iterable[TrajectoryStep]) -> list[dict[str, Any]]:
    """Return the steps without the fields that the store fills in later."""
    return [step.model_dump(exclude={"timestamp", "reward"}) for step in steps]


def _digest(sent: Record) -> str:
    return json_digest(sent.model_dump(exclude_defaults=True))[:32]


def _taken(trajectory_id: str) -> ConflictError:
    return ConflictError(f"Another trajectory has the id {trajectory_id!r}. Give this one an id of its own.")


def _dialogue_of(steps: Iterable[TrajectoryStep]) -> list[dict[str, Any]]:
    return dialogue(call for step in steps for call in step.llm_calls)


def _window(window: str, count: int, scored: int, mean: float | None) -> WindowSummary:
    start, end = window_range(window)
    span = {"start_time": start, "end_time": end, "complete": window_is_complete(window)}
    return WindowSummary(window_id=window, trajectories=count, scored=scored, mean_reward=mean, **span)
