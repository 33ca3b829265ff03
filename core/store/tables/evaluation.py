"""Stores suites, their per-item results, and the gate's policy and attempts."""

from ...common.errors import NotFoundError, did_you_mean
from ...schema.evaluation import LOSS, GatePolicy, ItemResult, Suite
from ...schema.judging import JUDGE
from ..events import PublishingStore


class SuiteStore(PublishingStore):
    def of(self, archetype: str) -> list[Suite]:
        """Return an archetype's suites, oldest first."""
        return self._database.records(Suite, "SELECT body FROM suites WHERE archetype = ? ORDER BY id", archetype)

    def made_by_run(self, archetype: str) -> Suite | None:
        """Return the suite of a run's held-out rows. An archetype has one only while it has no other."""
        return next((suite for suite in self.of(archetype) if suite.run is not None), None)

    def scores_greedily(self, archetype: str) -> bool:
        """Tell whether any of its suites scores greedy replies."""
        sql = "SELECT 1 FROM suites WHERE archetype = ? AND json_extract(body, '$.metric') NOT IN (?, ?)"
        return bool(self._database.rows(sql, archetype, LOSS, JUDGE))

    def get(self, archetype: str, name: str) -> Suite:
        known = {suite.name: suite for suite in self.of(archetype)}
        if name not in known:
            hint = did_you_mean(name, known) or f" `greenroom suite list {archetype}` shows those that it has."
            raise NotFoundError(f"{archetype} has no suite '{name}'.{hint}")
        return known[name]

    def save(self, suite: Suite) -> None:
        """Store a suite. A user's own takes the place of one that a run made."""
        sql = """INSERT INTO suites VALUES (NULL, ?, ?, ?)
                 ON CONFLICT (archetype, name) DO UPDATE SET body = excluded.body"""
        with self._database.transaction():
            made = "DELETE FROM suites WHERE archetype = ? AND json_extract(body, '$.run') NOT NULL"
            self._database.execute(made, suite.archetype)
            self._database.execute(sql, suite.archetype, suite.name, suite.model_dump_json())
            self._sweep(suite.archetype)

    def remove(self, archetype: str, name: str) -> None:
        """Remove a suite and its per-item results. Its benchmark scores stay."""
        with self._database.transaction():
            self.get(archetype, name)
            self._database.execute("DELETE FROM suites WHERE archetype = ? AND name = ?", archetype, name)
            self._sweep(archetype)

    def _sweep(self, archetype: str) -> None:
        kept = [suite.digest for suite in self.of(archetype)]
        sql = f"DELETE FROM item_results WHERE archetype = ? AND suite NOT IN ({', '.join('?' * len(kept))})"
        self._database.execute(sql, archetype, *kept)
        self._events.changed("archetypes")

    def results(self, suite: Suite, result_key: str) -> dict[int, ItemResult]:
        sql = "SELECT item, body FROM item_results WHERE archetype = ? AND suite = ? AND sitter = ? ORDER BY item"
        rows = self._database.rows(sql, suite.archetype, suite.digest, result_key)
        return {item: ItemResult.model_validate_json(body) for item, body in rows}

    def add_result(self, suite: Suite, result_key: str, item: int, result: ItemResult) -> None:
        # By way of the archetype's row, since it may be removed while it is benchmarked.
        sql = "INSERT OR REPLACE INTO item_results SELECT name, ?, ?, ?, ? FROM archetypes WHERE name = ?"
        body = result.model_dump_json(exclude_defaults=True)
        self._database.execute(sql, suite.digest, result_key, item, body, suite.archetype)

    def policy(self, archetype: str) -> GatePolicy:
        sql = "SELECT body FROM gates WHERE archetype = ?"
        return self._database.record(GatePolicy, sql, archetype) or GatePolicy()

    def set_policy(self, archetype: str, policy: GatePolicy) -> None:
        self._database.execute("INSERT OR REPLACE INTO gates VALUES (?, ?)", archetype, policy.model_dump_json())
        self._events.changed("archetypes")

    def count_try(self, suite: Suite, against: str, candidate: str) -> int:
        """Return this candidate's attempt number, from 1. It stays the same if the suite is removed and added again."""
        key = suite.archetype, suite.digest, against
        with self._database.transaction():
            self._database.execute("INSERT OR IGNORE INTO gate_tries VALUES (NULL, ?, ?, ?, ?)", *key, candidate)
            sql = "SELECT candidate FROM gate_tries WHERE archetype = ? AND items = ? AND against = ? ORDER BY id"
            return [row[0] for row in self._database.rows(sql, *key)].index(candidate) + 1
