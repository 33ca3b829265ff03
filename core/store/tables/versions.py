"""Stores versions. Each is an immutable adapter folder that PEFT can load."""

import contextlib
import logging
import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...common.errors import DamagedError
from ...schema.archetypes import Version
from ..database import Database
from ..events import EventBus, PublishingStore
from ..files import Staging, put_in_place, sha256_of

log = logging.getLogger(__name__)
WEIGHTS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"
BEFORE_REFIT = "before-refit"
"""The folder, within a version's, of its weights as they were scored."""


class VersionStore(PublishingStore):
    def __init__(self, database: Database, events: EventBus, staging: Staging, root: Path) -> None:
        super().__init__(database, events)
        self._staging = staging
        self._root = root

    def of(self, archetype: str) -> list[Version]:
        """Return an archetype's versions by number, since a pull from storage may add an early one late."""
        found = self._database.records(Version, "SELECT body FROM versions WHERE archetype = ?", archetype)
        return sorted(found, key=lambda version: ordinal(version.version))

    def reserved(self, archetype: str) -> list[Version]:
        """Return the absent versions whose names stay taken: deleted, replaced by a restore, or seen in storage."""
        sql = "SELECT body FROM reserved_versions WHERE archetype = ? AND body NOT NULL"
        return self._database.records(Version, sql, archetype)

    def reserve(self, version: Version) -> None:
        """Reserve a version's name for its weights, unless the name is already known."""
        here = "SELECT 1 FROM versions WHERE archetype = ?1 AND version = ?2"
        sql = f"INSERT OR IGNORE INTO reserved_versions SELECT ?1, ?2, ?3 WHERE NOT EXISTS ({here})"
        self._database.execute(sql, version.archetype, version.version, _body(version))

    def reserve_listed(self, file: Path) -> None:
        """Reserve the versions in a file, one to a line, and delete it."""
        if file.exists():
            with self._database.transaction():
                for line in file.read_bytes().splitlines():
                    # They may have come from a damaged home.
                    with contextlib.suppress(ValidationError):
                        self.reserve(Version.model_validate_json(line))
            file.unlink()

    def folder(self, version: Version) -> Path:
        return self._root / version.archetype / version.version

    def before_refit(self, version: Version) -> Path | None:
        """Return the folder of a refit version's weights as they were scored. A copy in storage leaves them behind."""
        folder = self.folder(version) / BEFORE_REFIT
        return folder if version.before_refit and folder.exists() else None

    def add(self, archetype: str, staged: Path, id_prefix: str, **provenance: Any) -> Version:
        """Take over a staged adapter folder as the archetype's next version."""
        digests = {"sha256": sha256_of(staged / WEIGHTS), "config_sha256": sha256_of(staged / CONFIG)}
        if (staged / BEFORE_REFIT).exists():
            digests["before_refit"] = sha256_of(staged / BEFORE_REFIT / WEIGHTS)
        with self._database.transaction():
            names = (f"SELECT version FROM {table} WHERE archetype = ?1" for table in ("versions", "reserved_versions"))
            earlier = (ordinal(row[0]) for row in self._database.rows(" UNION ".join(names), archetype))
            major, minor, patch = max(earlier, default=(1, 0, -1))
            name = f"v{major}.{minor}.{patch + 1}"
            version = Version(
                archetype=archetype,
                version=name,
                model_id=f"{id_prefix}-{archetype}-{name}",
                bytes=(staged / WEIGHTS).stat().st_size,
                created_at=time.time(),
                **digests,
                **provenance,
            )
            self.restore(version, staged)
        return version

    def restore(self, version: Version, staged: Path) -> None:
        """Take over a staged folder under the version's own name, which no other weights may have had here."""
        key, body = (version.archetype, version.version), _body(version)
        (staged / "metadata.json").write_text(body, encoding="utf-8")
        with self._database.transaction():
            # Damaged files, or a folder that no row names after a crash between the rename and the commit.
            self._staging.trash(self.folder(version), "-".join(key))
            put_in_place(staged, self.folder(version))
            for file in filter(Path.is_file, self.folder(version).rglob("*")):
                file.chmod(0o444)
            self._database.execute("DELETE FROM reserved_versions WHERE archetype = ? AND version = ?", *key)
            self._database.execute("INSERT OR IGNORE INTO versions VALUES (NULL, ?, ?, ?)", *key, body)
            self._events.changed("archetypes")

    def delete(self, version: Version) -> None:
        """Move a version to the trash. The caller has checked that nothing needs it."""
        key, row = (version.archetype, version.version), "FROM versions WHERE archetype = ? AND version = ?"
        with self._database.transaction():
            sql = f"INSERT OR REPLACE INTO reserved_versions SELECT archetype, version, body {row}"
            self._database.execute(sql, *key)
            self._database.execute(f"DELETE {row}", *key)
            self._trash_once_unlisted(self.folder(version), "-".join(key))
            self._events.changed("archetypes")
            self._events.changed("releases")

    def verify(self, version: Version) -> None:
        for name, digest in ((WEIGHTS, version.sha256), (CONFIG, version.config_sha256)):
            path = self.folder(version) / name
            if not path.is_file() or sha256_of(path) != digest:
                raise DamagedError(
                    f"{version.archetype}@{version.version} cannot be used: {path} "
                    f"{'does not match its checksum' if path.is_file() else 'is missing'}. "
                    f"Restore it, or run `greenroom rollback {version.archetype}`."
                )

    def delete_all(self, archetype: str) -> Path | None:
        """Move an archetype's versions to the trash, in the transaction that removes it. Return where they go."""
        rows = "SELECT archetype, version, body FROM versions WHERE archetype = ?"
        self._database.execute(f"INSERT OR REPLACE INTO reserved_versions {rows}", archetype)
        return self._trash_once_unlisted(self._root / archetype, archetype)

    def _trash_once_unlisted(self, folder: Path, label: str) -> Path | None:
        """Move a folder to the trash after the commit, so that a crash never leaves a listed version without files."""
        if target := self._staging.place_in_trash(folder, label):
            self._database.after_commit(partial(_move, folder, target))
        return target


def _body(version: Version) -> str:
    return version.model_dump_json(indent=2, exclude={"live", "benchmark"})


def _move(folder: Path, target: Path) -> None:
    try:
        shutil.move(folder, target)
    except OSError as error:
        # The removal is committed, and whatever next takes the name moves the folder away.
        log.error("%s could not be moved to the trash: %s", folder, error)


def ordinal(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.removeprefix("v").split(".")))
