"""Stores what runs and generation jobs have spent on models, and reservations for their calls in flight."""

from abc import ABC, abstractmethod

from ...schema.budget import BudgetKeys, Spent
from ..database import Database
from .generation import GenerationStore
from .runs import RunStore


class SpendingStore(ABC):
    """The spending of one kind of work, by its number."""

    def __init__(self, database: Database, table: str, column: str) -> None:
        self._database, self._table, self._column = database, table, column

    @abstractmethod
    def account(self, number: int) -> tuple[BudgetKeys, Spent]:
        """Return its caps, and what it has spent."""

    @abstractmethod
    def _set_spent(self, number: int, spent: Spent) -> None: ...

    def held(self, number: int) -> Spent:
        sql = f"SELECT count(*), total(tokens), total(cost) FROM {self._table} WHERE {self._column} = ?"
        calls, tokens, cost = self._database.rows(sql, number)[0]
        return Spent(calls=calls, tokens=int(tokens), cost=cost)

    def hold(self, number: int, most: Spent) -> int:
        sql = f"INSERT INTO {self._table} VALUES (NULL, ?, ?, ?)"
        return self._database.execute(sql, number, most.tokens, most.cost)

    def settle(self, number: int, hold: int, used: Spent) -> None:
        with self._database.transaction():
            self._database.execute(f"DELETE FROM {self._table} WHERE id = ?", hold)
            if used.calls:
                before = self.account(number)[1]
                self._set_spent(number, Spent(**{name: value + getattr(used, name) for name, value in before}))

    def settle_abandoned(self) -> None:
        """Charge in full the calls that were in flight when the last engine stopped."""
        for hold, number, tokens, cost in self._database.rows(f"SELECT * FROM {self._table}"):
            self.settle(number, hold, Spent(calls=1, tokens=tokens, cost=cost, unreported_calls=1))


class RunSpending(SpendingStore):
    def __init__(self, database: Database, runs: RunStore) -> None:
        super().__init__(database, "run_holds", "run")
        self._runs = runs

    def account(self, number: int) -> tuple[BudgetKeys, Spent]:
        run = self._runs.get(number)
        return run.recipe, run.spent or Spent()

    def _set_spent(self, number: int, spent: Spent) -> None:
        self._runs.update(number, spent=spent)


class GenerationSpending(SpendingStore):
    def __init__(self, database: Database, jobs: GenerationStore) -> None:
        super().__init__(database, "generation_holds", "job")
        self._jobs = jobs

    def account(self, number: int) -> tuple[BudgetKeys, Spent]:
        job = self._jobs.without_counts(number)
        return job.request, job.spent

    def _set_spent(self, number: int, spent: Spent) -> None:
        self._jobs.update(number, spent=spent)
