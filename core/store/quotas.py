"""What was sent to backends that have a quota, so that a restart forgets none of it."""

from .database import Database

DAY = 24 * 3600


class QuotaStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def backends(self) -> list[str]:
        return [row[0] for row in self._database.rows("SELECT DISTINCT backend FROM quota_use")]

    def last_day(self, backend: str, now: float) -> list[tuple[float, int]]:
        """When each request ended, and its tokens. Oldest first."""
        sql = "SELECT min(ended, ?), tokens FROM quota_use WHERE backend = ? AND ended > ? ORDER BY ended"
        return [(ended, tokens) for ended, tokens in self._database.rows(sql, now, backend, now - DAY)]

    def open(self, backend: str, ends_by: float, most_tokens: int) -> int:
        """Before it is sent. These figures stand if the engine dies meanwhile."""
        return self._database.execute("INSERT INTO quota_use VALUES (NULL, ?, ?, ?)", backend, ends_by, most_tokens)

    def close(self, backend: str, entry: int, ended: float, tokens: int) -> None:
        with self._database.transaction():
            self._database.execute("UPDATE quota_use SET ended = ?, tokens = ? WHERE id = ?", ended, tokens, entry)
            self._database.execute("DELETE FROM quota_use WHERE backend = ? AND ended <= ?", backend, ended - DAY)

    def forget(self, backend: str) -> None:
        self._database.execute("DELETE FROM quota_use WHERE backend = ?", backend)
