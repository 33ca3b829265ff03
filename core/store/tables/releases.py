"""Stores each archetype's audit trail of releases, its traffic splits, and which weights served its requests."""

import json
import time
from typing import Any, NamedTuple

from ...schema.names import BASE
from ...schema.releases import ReleaseAction, ReleaseEntry, Split, WeightsUsed
from ..database import Database
from ..events import PublishingStore

TOPIC = "releases"
GOING_LIVE = ("deploy", "rollback")


class ReleaseStore(PublishingStore):
    def record(self, name: str, version: str, action: ReleaseAction, reason: str, **details: Any) -> None:
        """Add an entry to the audit trail. `details` are further fields of `ReleaseEntry`."""
        sql = "INSERT INTO deployments (archetype, version, action, reason, time, details) VALUES (?, ?, ?, ?, ?, ?)"
        self._database.execute(sql, name, version, action, reason, time.time(), json.dumps(details))
        self._events.changed(TOPIC)

    def trail(self, name: str) -> list[ReleaseEntry]:
        """Return the audit trail, oldest first."""
        entries, live = [], BASE
        for row in self._database.rows("SELECT * FROM deployments WHERE archetype = ? ORDER BY id", name):
            entries.append(ReleaseEntry(**row, **json.loads(row["details"]), previous=live))
            live = row["version"] if row["action"] in GOING_LIVE else live
        return entries

    def era(self, name: str) -> int:
        """Return a number that grows whenever the live version or the traffic split changes."""
        sql = "SELECT max(id) FROM deployments WHERE archetype = ? AND action NOT IN ('refuse', 'pin', 'unpin')"
        return self._database.rows(sql, name)[0][0] or 0

    def is_pinned(self, name: str) -> bool:
        sql = "SELECT action FROM deployments WHERE archetype = ? AND action IN ('pin', 'unpin') ORDER BY id DESC"
        return any(row[0] == "pin" for row in self._database.rows(f"{sql} LIMIT 1", name))

    def rolled_back(self, name: str) -> set[str]:
        """Return the versions that were rolled back and have not been made live again."""
        versions = set()
        for entry in self.trail(name):
            if entry.action in ("rollback", "withdraw"):
                versions.add(entry.previous if entry.action == "rollback" else entry.version)
            if entry.action in GOING_LIVE:
                versions.discard(entry.version)
        return versions - {BASE}

    def latest_split(self, name: str) -> Split | None:
        sql = "SELECT body FROM splits WHERE archetype = ? ORDER BY id DESC LIMIT 1"
        return self._database.record(Split, sql, name)

    def split(self, name: str) -> Split | None:
        """Return the archetype's active split."""
        latest = self.latest_split(name)
        return latest if latest and latest.ended_at is None else None

    def splits(self) -> list[Split]:
        """Return every active split."""
        return self._database.records(Split, "SELECT body FROM splits WHERE json_extract(body, '$.ended_at') IS NULL")

    def save_split(self, split: Split) -> None:
        """Store a split, and give a new one its id."""
        with self._database.transaction():
            if not split.id:
                sql = "INSERT INTO splits (archetype, body) VALUES (?, '')"
                split.id = self._database.execute(sql, split.archetype)
            self._database.execute("UPDATE splits SET body = ? WHERE id = ?", split.model_dump_json(), split.id)
            if split.ended_at is not None:
                self._database.execute("DELETE FROM split_rewards WHERE split = ?", split.id)
            self._events.changed(TOPIC)

    def tests(self, split: Split) -> Any:
        return json.loads(self._database.rows("SELECT tests FROM splits WHERE id = ?", split.id)[0][0])

    def save_tests(self, split: Split, tests: Any) -> None:
        self._database.execute("UPDATE splits SET tests = ? WHERE id = ?", json.dumps(tests), split.id)


class WeightsUse(NamedTuple):
    """The key under which replies are counted: what should have served them, and what did."""

    archetype: str
    era: int
    by_name: bool
    intended: str
    version: str
    sha256: str
    backend: str


def count_use(database: Database, use: WeightsUse, replies: int, last_used: float) -> None:
    """Add to a count of replies, unless the archetype has been removed meanwhile."""
    sql = """
        INSERT INTO weights_used SELECT ?, ?, ?, ?, ?, ?, ?, ?, ? FROM archetypes
        WHERE name = ?1 AND json_extract(body, '$.created_at') <= ?9
        ON CONFLICT DO UPDATE SET replies = replies + excluded.replies, last_used = excluded.last_used
    """
    database.execute(sql, *use, replies, last_used)


def weights_used(database: Database, name: str, era: int) -> list[WeightsUsed]:
    sql = """
        SELECT version, nullif(sha256, '') AS sha256, backend, intended, sum(replies) AS replies,
            sum(replies * (by_name AND era = ?)) AS recent, max(last_used) AS last_used
        FROM weights_used WHERE archetype = ? GROUP BY version, sha256, backend, intended ORDER BY max(last_used) DESC
    """
    return [WeightsUsed(**row) for row in database.rows(sql, era, name)]
