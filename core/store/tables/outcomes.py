"""Stores market outcomes for 30 days, to apply them to trajectories that arrive later."""

import hashlib
import time

from ...schema.outcomes import Outcomes
from ..database import Database

KEPT_SECONDS = 30 * 24 * 3600


class OutcomeStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, outcomes: Outcomes) -> None:
        body, now = outcomes.model_dump_json(), time.time()
        with self._database.transaction():
            self._database.execute("DELETE FROM outcomes WHERE time < ?", now - KEPT_SECONDS)
            digest = hashlib.sha256(body.encode()).hexdigest()
            self._database.execute("INSERT OR REPLACE INTO outcomes VALUES (NULL, ?, ?, ?)", digest, now, body)

    def of(self, name: str) -> list[Outcomes]:
        """Return the outcomes for this archetype or for all, oldest first."""
        theirs = "coalesce(json_extract(body, '$.archetype'), ?) = ?"
        sql = f"SELECT body FROM outcomes WHERE {theirs} AND time >= ? ORDER BY id"
        return self._database.records(Outcomes, sql, name, name, time.time() - KEPT_SECONDS)
