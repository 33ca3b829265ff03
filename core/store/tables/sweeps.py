"""Stores sweeps. Their state is read from their runs."""

from ...common.errors import NotFoundError
from ...schema.sweeps import Sweep, SweepWinner
from ..database import Database
from ..events import EventBus, PublishingStore
from .runs import RunStore


class SweepStore(PublishingStore):
    def __init__(self, database: Database, events: EventBus, runs: RunStore) -> None:
        super().__init__(database, events)
        self._runs = runs

    def new_id(self) -> int:
        """Take the next id. Call `save` in the same transaction."""
        return self._database.execute("INSERT INTO sweeps VALUES (NULL, '')")

    def save(self, sweep: Sweep) -> None:
        self._database.execute("UPDATE sweeps SET body = ? WHERE id = ?", sweep.model_dump_json(), sweep.sweep)

    def all(self) -> list[Sweep]:
        return self._read("SELECT body FROM sweeps ORDER BY id DESC")

    def get(self, sweep: int) -> Sweep:
        if not (found := self._read("SELECT body FROM sweeps WHERE id = ?", sweep)):
            raise NotFoundError(f"There is no sweep {sweep}. `greenroom sweeps list` shows them.")
        return found[0]

    def _read(self, sql: str, *values: int) -> list[Sweep]:
        with self._database.transaction():
            return list(map(self._current, self._database.records(Sweep, sql, *values)))

    def _current(self, sweep: Sweep) -> Sweep:
        runs = [self._runs.get(one.run) for one in sweep.runs]
        for one, run in zip(sweep.runs, runs, strict=True):
            one.status, one.score, one.steps = run.status, run.score, run.step
        sweep.metric = next((run.metric for run in runs if run.metric), None)
        sweep.best = next((SweepWinner(run=run.run, version=run.version) for run in runs if run.version), None)
        statuses = {run.status for run in runs}
        if any(run.active for run in runs):
            sweep.status = "running"
        elif "completed" in statuses:
            sweep.status = "completed"
        elif statuses & {"paused", "interrupted"}:
            sweep.status = "paused"
        else:
            sweep.error = next((run.error for run in runs if run.status == "failed"), None)
            sweep.status = "failed" if sweep.error else "cancelled"
        return sweep
