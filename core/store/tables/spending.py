"""Stores what runs have spent on auxiliary models, and reservations for their calls in flight."""

from ...schema.budget import Spent
from ..database import Database
from .runs import RunStore


class SpendingStore:
    def __init__(self, database: Database, runs: RunStore) -> None:
        self._database = database
        self._runs = runs

    def held(self, run: int) -> Spent:
        sql = "SELECT count(*), total(tokens), total(cost) FROM run_holds WHERE run = ?"
        calls, tokens, cost = self._database.rows(sql, run)[0]
        return Spent(calls=calls, tokens=int(tokens), cost=cost)

    def hold(self, run: int, most: Spent) -> int:
        return self._database.execute("INSERT INTO run_holds VALUES (NULL, ?, ?, ?)", run, most.tokens, most.cost)

    def settle(self, run: int, hold: int, used: Spent) -> None:
        with self._database.transaction():
            self._database.execute("DELETE FROM run_holds WHERE id = ?", hold)
            if used.calls:
                before = self._runs.get(run).spent or Spent()
                self._runs.update(run, spent=Spent(**{name: value + getattr(used, name) for name, value in before}))

    def settle_abandoned(self) -> None:
        """Charge in full the calls that were in flight when the last engine stopped."""
        for hold, run, tokens, cost in self._database.rows("SELECT id, run, tokens, cost FROM run_holds"):
            self.settle(run, hold, Spent(calls=1, tokens=tokens, cost=cost, unreported_calls=1))
