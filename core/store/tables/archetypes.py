"""Stores archetypes, with their history of live versions and their benchmark scores."""

import json
from pathlib import Path
from typing import Any, Literal

from ...common.errors import NotFoundError, did_you_mean
from ...schema.archetypes import Archetype, Benchmark, Version
from ...schema.backends import LOCAL
from ...schema.evaluation import ONE_OFF
from ...schema.names import BASE
from ..database import Database
from ..events import EventBus, PublishingStore
from .releases import GOING_LIVE, ReleaseStore
from .versions import VersionStore

_DERIVED = {"live_version", "best_version", "base_benchmark", "versions", "notes"}


class ArchetypeStore(PublishingStore):
    def __init__(self, database: Database, events: EventBus, versions: VersionStore, releases: ReleaseStore) -> None:
        super().__init__(database, events)
        self._versions = versions
        self._releases = releases

    def names(self) -> list[str]:
        return [row[0] for row in self._database.rows("SELECT name FROM archetypes ORDER BY name")]

    def all(self) -> list[Archetype]:
        with self._database.transaction():
            return [self.get(name) for name in self.names()]

    def get(self, name: str) -> Archetype:
        with self._database.transaction():
            if not (archetype := self._database.record(Archetype, "SELECT body FROM archetypes WHERE name = ?", name)):
                hint = did_you_mean(name, self.names()) or f" Make it with `greenroom archetype add {name}`."
                raise NotFoundError(f"There is no archetype '{name}'.{hint}")
            archetype.versions = self._versions.of(name)
            archetype.live_version = self.live_history(name)[-1]
            benchmarks = self.benchmarks(name)
        # A score on a suite says more than a later one on some other file, which may be the training data.
        benchmarks.sort(key=lambda benchmark: benchmark.suite != ONE_OFF)
        latest = {benchmark.version: benchmark for benchmark in benchmarks}
        archetype.base_benchmark = latest.get(BASE)
        for version in archetype.versions:
            version.benchmark = latest.get(version.version)
            version.live = version.version == archetype.live_version
            if version.live:
                archetype.notes = _differences(archetype, version)
        kept = {BASE, *(version.version for version in archetype.versions)}
        ranked = best_first(benchmarks, archetype.live_version)
        archetype.best_version = next((one.version for one in ranked if one.version in kept), None)
        return archetype

    def backends(self, name: str) -> list[str]:
        """Return only an archetype's list of backends, which is cheap enough for every request."""
        found = self._database.rows("SELECT json_extract(body, '$.backends') FROM archetypes WHERE name = ?", name)
        return list(json.loads(found[0][0])) if found and found[0][0] else [LOCAL]

    def is_recording(self, name: str) -> bool:
        sql = "SELECT 1 FROM archetypes WHERE name = ? AND json_extract(body, '$.recording')"
        return bool(self._database.rows(sql, name))

    def save(self, archetype: Archetype) -> None:
        sql = "INSERT INTO archetypes VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET body = excluded.body"
        self._database.execute(sql, archetype.name, archetype.model_dump_json(exclude=_DERIVED))
        self._events.changed("archetypes")

    def next_color(self) -> int:
        used = {row[0] for row in self._database.rows("SELECT json_extract(body, '$.color') FROM archetypes")}
        return min(set(range(len(used) + 1)) - used)

    def remove(self, name: str) -> Path | None:
        """Remove an archetype, and return the trash folder that its versions went to."""
        with self._database.transaction():
            trash = self._versions.delete_all(name)
            self._database.execute("DELETE FROM archetypes WHERE name = ?", name)
            self._events.changed("archetypes")
        return trash

    def live_history(self, name: str) -> list[str]:
        """Return the versions that were live, oldest first, without those rolled back. The last is live now."""
        history = [BASE]
        sql = "SELECT version, action FROM deployments WHERE archetype = ? AND action IN (?, ?) ORDER BY id"
        for version, action in self._database.rows(sql, name, *GOING_LIVE):
            if action == "rollback" and len(history) > 1:
                history.pop()
                while version in history:
                    if history.pop() == version:
                        break
            history.append(version)
        return history

    def set_live(
        self, name: str, version: str, action: Literal["deploy", "rollback"], reason: str, **details: Any
    ) -> None:
        self._releases.record(name, version, action, reason, **details)
        self._events.note("deploy", f"{name}@{version} is live. {reason}")
        self._events.changed("archetypes")

    def benchmarks(self, name: str) -> list[Benchmark]:
        """Return its benchmark scores, oldest first."""
        return self._database.records(Benchmark, "SELECT body FROM benchmarks WHERE archetype = ? ORDER BY id", name)

    def add_benchmark(self, benchmark: Benchmark) -> None:
        sql = "INSERT INTO benchmarks VALUES (NULL, ?, ?)"
        self._database.execute(sql, benchmark.archetype, benchmark.model_dump_json())
        self._events.changed("archetypes")


def comparable_scores(benchmarks: list[Benchmark], like: Benchmark) -> dict[str, float]:
    """Return each version's latest score on the same items as `like`."""
    return {other.version: other.score for other in benchmarks if other.scale == like.scale}


def best_first(benchmarks: list[Benchmark], live: str) -> list[Benchmark]:
    """Rank each version's latest score on the newest items, preferring items that the live version was scored on."""
    known = {one.scale for one in benchmarks if one.version == live}
    newest = [one.scale for one in benchmarks if one.scale in known or not known][-1:]
    latest = {one.version: one for one in benchmarks if one.scale in newest}.values()
    return sorted(latest, key=lambda one: (one.score if one.lower_is_better else -one.score, one.version != live))


def _differences(archetype: Archetype, live: Version) -> list[str]:
    pairs = {
        "base model": (live.base, archetype.base),
        "quantization": (live.quantization, archetype.quantization),
        "system prompt": (live.system_prompt, archetype.system_prompt),
        "thinking": (live.template and (live.sampling.thinking or "default"), archetype.thinking or "default"),
    }
    return [
        f"{live.version} keeps the {what} that it was trained with. "
        f"The archetype's own applies to {archetype.name}@base and to new runs."
        for what, (recorded, own) in pairs.items()
        if recorded is not None and recorded != own
    ]
