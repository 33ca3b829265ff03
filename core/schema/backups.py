"""The backup format: a ZIP archive of a home that ends with a manifest of its files' checksums."""

import sys
from pathlib import Path, PureWindowsPath

from pydantic import Field

from ..common.records import Record
from ..common.units import format_bytes, plural

MANIFEST = "greenroom-backup.json"
DATABASE, SETTINGS = "greenroom.db", "settings.toml"
FOLDERS = ("versions", "datasets", "runs", "plugins", "storage")
REPLACED_VERSIONS = "replaced-versions.jsonl"
"""The versions that a home knew before a restore. The engine reserves their names at its next start."""
SIZE_HEADER = "Greenroom-Bytes"


def newest_format() -> int:
    """Return the newest home format, which is the number of migrations."""
    return len(list((Path(__file__).parents[1] / "store" / "migrations").glob("*.sql")))


def belongs_in_backup(name: str) -> bool:
    """Tell whether a path in an archive belongs to a home, and stays inside it on this operating system."""
    top, *rest = parts = name.split("/")
    if "\\" in name or not name.isprintable() or any(not part or part.startswith(".") for part in parts):
        return False
    invalid = (":" in part or part.endswith((" ", ".")) or PureWindowsPath(part).is_reserved() for part in parts)
    if sys.platform == "win32" and any(invalid):
        return False
    return top in (FOLDERS if rest else (DATABASE, SETTINGS))


class Contents(Record):
    release: str = Field(description="The Greenroom release that made the backup.")
    format: int
    created_at: float
    archetypes: int
    versions: int
    runs: int
    warnings: list[str] = Field(default=[], description="What the home needs that is not in the backup, or is damaged.")
    whole: bool = Field(default=True, description="False if a file of the home was missing, damaged or unreadable.")

    @property
    def counts(self) -> str:
        return f"{plural(self.archetypes, 'archetype')}, {plural(self.versions, 'version')}, {plural(self.runs, 'run')}"


class BackupManifest(Contents):
    sha256: dict[str, str] = Field(description="Each file's checksum, by its path in the home.")


class Backup(Contents):
    path: str
    bytes: int

    @property
    def summary(self) -> str:
        size = format_bytes(self.bytes)
        return f"Saved {self.counts} to {self.path} ({size}). It holds no tokens, keys or base models."


class Restored(Contents):
    home: str
    moved_to: str | None = Field(description="Where the home's earlier contents went. None if it was empty.")
    stopped_engine: bool

    @property
    def summary(self) -> str:
        moved = f" What was there is now in {self.moved_to}." if self.moved_to else ""
        return f"Restored {self.counts} into {self.home}.{moved}"
