"""Stores runs, with their metrics, rollouts and logs, and publishes every change."""

import logging
import time
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import Field
from pydantic_core import from_json

from ...common.errors import NotFoundError
from ...common.records import Record
from ...schema.archetypes import DefaultSampling
from ...schema.events import LogEvent, MetricEvent, RunEvent
from ...schema.training import (
    ACTIVE_STATUSES,
    Figures,
    LogLine,
    Metric,
    Rollout,
    RolloutPage,
    RolloutQuery,
    Run,
    RunDetail,
    figures_in,
)
from ..database import Database
from ..events import EventBus, PublishingStore

log = logging.getLogger(__name__)
STEPS_IN_A_PAGE = 2000
_ORDERS = {"newest": "step DESC, id", "best": "reward DESC NULLS LAST, id", "worst": "reward NULLS LAST, id"}


class StageSplit(Record):
    """The rows of a stage's dataset that it does not train on, by position."""

    validation: list[int]
    left_out: list[int]
    """Rows that are in the archetype's suite, or nearly the same as one that is, and are not validated on."""
    is_suite: bool = False
    """Whether the validation rows are the suite's, with the user's corrections."""


class RunSetup(Record):
    """What a run settled as it began: its splits, and how its weights are to be served."""

    splits: list[StageSplit | None]
    template: str
    system_prompt: str
    sampling: DefaultSampling
    model_written: dict[str, int] = Field(default_factory=dict)


@lru_cache(maxsize=4096)
def _in_full(body: str) -> str:
    """Return a stored run's JSON with the defaults of any fields added since."""
    return Run.model_validate_json(body).model_dump_json()


class RunStore(PublishingStore):
    def __init__(self, database: Database, events: EventBus, root: Path) -> None:
        super().__init__(database, events)
        self._root = root
        self._unstored: dict[int, Run] = {}

    def folder(self, run: int) -> Path:
        found = self.get(run)
        return Path(found.checkpoint_root, found.unique_name) if found.checkpoint_root else self._root / str(run)

    def weights_folder(self, run: int, step: int | None = None) -> Path:
        """Return the folder of a checkpoint's adapter or, with no step, the one that holds them all."""
        return self.folder(run) / "weights" / ("" if step is None else str(step))

    def setup(self, run: int) -> RunSetup | None:
        return self._database.record(RunSetup, "SELECT body FROM run_setups WHERE run = ?", run)

    def set_up(self, run: int, setup: RunSetup) -> None:
        self._database.execute("INSERT OR REPLACE INTO run_setups VALUES (?, ?)", run, setup.model_dump_json())

    def add(self, **fields: Any) -> Run:
        with self._database.transaction():
            number = self._database.execute("INSERT INTO runs VALUES (NULL, 'queued', '')")
            return self._save(Run(run=number, status="queued", created_at=time.time(), **fields))

    def update(self, run: int, **changes: Any) -> Run:
        with self._database.transaction():
            return self._save(self.get(run).model_copy(update=changes))

    def show_unstored(self, run: int, **changes: Any) -> None:
        """Show a run's end that could not be written to disk, until `store_late` or another update succeeds."""
        self._unstored[run] = shown = self.get(run).model_copy(update=changes)
        self._events.publish(RunEvent(run=shown))

    def store_late(self) -> None:
        for run in list(self._unstored):
            self.update(run)

    def _save(self, run: Run) -> Run:
        self._database.after_commit(lambda: self._unstored.pop(run.run, None))
        sql = "UPDATE runs SET status = ?, body = ? WHERE id = ?"
        self._database.execute(sql, run.status, run.model_dump_json(), run.run)
        self._events.publish(RunEvent(run=run))
        return run

    def _read(self, sql: str, *values: Any) -> list[Run]:
        # First, as one that is stored between the two reads would otherwise be in neither.
        unstored = dict(self._unstored)
        return [unstored.get(run.run, run) for run in self._database.records(Run, sql, *values)]

    def get(self, run: int) -> Run:
        if not (found := self._read("SELECT body FROM runs WHERE id = ?", run)):
            raise NotFoundError(f"There is no run {run}. `greenroom run list` shows them.")
        return found[0]

    def all(self) -> list[Run]:
        return self._read("SELECT body FROM runs ORDER BY id DESC")

    def all_as_json(self) -> str:
        """Return `all()` as JSON, without parsing again the runs that have not changed."""
        unstored = dict(self._unstored)
        rows = self._database.rows("SELECT id, body FROM runs ORDER BY id DESC")
        bodies = (unstored[run].model_dump_json() if run in unstored else _in_full(body) for run, body in rows)
        return f"[{','.join(bodies)}]"

    def active(self) -> list[Run]:
        """Return the active runs, oldest first."""
        marks = ", ".join("?" * len(ACTIVE_STATUSES))
        sql = f"SELECT body FROM runs WHERE status IN ({marks}) ORDER BY id"
        return [run for run in self._read(sql, *ACTIVE_STATUSES) if run.active]

    def detail(self, run: int, *, metrics: bool = True) -> RunDetail:
        sql = "SELECT body FROM run_metrics WHERE run = ? ORDER BY step"
        with self._database.transaction():
            return RunDetail(
                **dict(self.get(run)),
                metrics=self._database.records(Metric, sql, run) if metrics else [],
                log=self._database.records(LogLine, "SELECT body FROM run_log WHERE run = ? ORDER BY id", run),
            )

    def figures(self, run: int, after: int) -> Figures:
        self.get(run)
        sql = "SELECT body FROM run_metrics WHERE run = ? AND step > ? ORDER BY step LIMIT ?"
        page = Figures(last_step=after, stage_starts={}, columns={})
        # Not as `Metric`s, which would take twice as long over a long run.
        for row in self._database.rows(sql, run, after, STEPS_IN_A_PAGE):
            metric = from_json(row[0])
            step = page.last_step = metric["step"]
            page.stage_starts.setdefault(metric.get("stage", 1), step)
            for name, value in figures_in(metric).items():
                steps, values = page.columns.setdefault(name, ([], []))
                steps.append(step)
                values.append(value)
        return page

    def latest_metrics(self, run: int, count: int) -> list[Metric]:
        sql = "SELECT body FROM run_metrics WHERE run = ? ORDER BY step DESC LIMIT ?"
        return self._database.records(Metric, sql, run, count)

    def add_metric(self, run: int, metric: Metric, **changes: Any) -> None:
        """Store a step's metrics, replacing this step and later ones, which a resumed run repeats."""
        with self._database.transaction():
            self._database.execute("DELETE FROM run_metrics WHERE run = ? AND step >= ?", run, metric.step)
            sql = "INSERT INTO run_metrics VALUES (?, ?, ?)"
            self._database.execute(sql, run, metric.step, metric.model_dump_json())
            self._events.publish(MetricEvent(run=run, metric=metric))
            self.update(run, step=metric.step, loss=metric.loss, reward=metric.reward, **changes)

    def rewind(self, run: int, step: int) -> None:
        """Forget the steps after this one, which a resumed run does again."""
        with self._database.transaction():
            for table in ("run_metrics", "run_rollouts"):
                self._database.execute(f"DELETE FROM {table} WHERE run = ? AND step > ?", run, step)
            self.update(run, step=step)

    def add_rollouts(self, run: int, rollouts: Sequence[Rollout]) -> None:
        """Store rollouts of one kind and step, replacing any from an earlier attempt."""
        with self._database.transaction():
            for first in rollouts[:1]:
                sql = "DELETE FROM run_rollouts WHERE run = ? AND step = ? AND kind = ?"
                self._database.execute(sql, run, first.step, first.kind)
            for one in rollouts:
                sql = "INSERT INTO run_rollouts VALUES (NULL, ?, ?, ?, ?, ?)"
                self._database.execute(sql, run, one.step, one.kind, one.reward, one.model_dump_json())

    def rewards(self, run: int, after: int) -> dict[int, list[list[float | None]]]:
        """Return the rewards of the training rollouts after a step, by step and then by group."""
        source = "FROM run_rollouts WHERE run = ? AND step > ? AND kind = 'rollout'"
        found: dict[int, list[list[float | None]]] = {}
        sql = f"SELECT step, json_extract(body, '$.group'), reward {source}"
        for step, group, reward in self._database.rows(sql, run, after):
            groups = found.setdefault(step, [])
            groups += [[] for _ in range(group + 1 - len(groups))]
            groups[group].append(reward)
        return found

    def rollouts(self, run: int, query: RolloutQuery) -> RolloutPage:
        self.get(run)
        text = "json_extract(body, '$.prompt') || char(10) || json_extract(body, '$.completion')"
        tests = {
            "run = ?": run,
            "kind = ?": query.kind,
            "step = ?": query.step,
            f"instr(casefold({text}), ?)": query.search.casefold() or None,
        }
        given = {test: value for test, value in tests.items() if value is not None}
        source, values = f"FROM run_rollouts WHERE {' AND '.join(given)}", list(given.values())
        page = f"SELECT body {source} ORDER BY {_ORDERS[query.order]} LIMIT ? OFFSET ?"
        return RolloutPage(
            total=self._database.rows(f"SELECT count(*) {source}", *values)[0][0],
            rollouts=self._database.records(Rollout, page, *values, query.limit, query.offset),
        )

    def log(self, run: int, text: str) -> None:
        log.info("Run %d: %s", run, text)
        line = LogLine(time=time.time(), text=text)
        self._database.execute("INSERT INTO run_log VALUES (NULL, ?, ?)", run, line.model_dump_json())
        self._events.publish(LogEvent(run=run, line=line))
