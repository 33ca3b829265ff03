"""Caches judges' verdicts, so that the same question is never paid for twice."""

import json
from collections.abc import Sequence

from ..database import Database

# A GRPO run asks about new rollouts at every step, and never about the old ones again.
KEPT = 20_000


class VerdictCache:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, rubric: str, key: str) -> list[tuple[float, str]] | None:
        rows = self._database.rows("SELECT body FROM verdicts WHERE rubric = ? AND key = ?", rubric, key)
        return [(score, explanation) for score, explanation in json.loads(rows[0][0])] if rows else None

    def put(self, rubric: str, key: str, verdicts: Sequence[tuple[float, str]]) -> None:
        with self._database.transaction():
            sql = "INSERT OR REPLACE INTO verdicts (rubric, key, body) VALUES (?, ?, ?)"
            newest = self._database.execute(sql, rubric, key, json.dumps(verdicts))
            self._database.execute("DELETE FROM verdicts WHERE id <= ?", newest - KEPT)
