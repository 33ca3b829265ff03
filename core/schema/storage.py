"""Storage: copies of versions and of trajectory windows outside the home, and the home's disk usage."""

import re
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, Field

from ..common.errors import InvalidInputError
from ..common.home import user_path
from ..common.records import Input, Record
from ..common.windows import clean_window
from .names import BASE, clean_name, clean_version

Kind = Literal["version", "window"]
CopyState = Literal["none", "whole", "incomplete", "different"]


def as_folder(url: str) -> str | None:
    """Return the path if the URL names a local folder, else None."""
    path = re.sub(r"^(file|local)://", "", url.strip())
    return None if "://" in path else path


def clean_storage_url(text: str) -> str:
    """Validate and normalize a storage URL. Errors never quote it, as it may hold a secret."""
    url = text.strip()
    if not url or not url.isprintable() or len(url) > 2000:
        raise InvalidInputError("That is not a storage location. Give a folder, or a URL such as s3://bucket/greenroom")
    if (folder := as_folder(url)) is not None:
        if not user_path(folder).is_absolute():
            raise InvalidInputError("Give the storage folder's whole path, as the engine may be started from anywhere")
        return str(user_path(folder))
    if "?" in url or re.search(r"://[^/]*:.*@|https?://[^/]*@", url):
        raise InvalidInputError(
            "A storage URL is stored and logged, so it cannot hold a password or a query. "
            "Give credentials in the engine's environment, or in fsspec's configuration"
        )
    if re.search(r"(^|::)memory://", url):
        raise InvalidInputError("memory:// would be lost when the engine stops. Give a folder or another URL")
    return url if url.endswith("://") else url.rstrip("/")


StorageUrl = Annotated[str, AfterValidator(clean_storage_url)]


class StorageItem(NamedTuple):
    """A version, or one archetype's part of a window."""

    archetype: str
    kind: Kind
    name: str

    @classmethod
    def parse(cls, text: str) -> "StorageItem":
        archetype, _, name = text.partition("@")
        if name.strip().lower() in ("current", "previous") or re.match(r"\s*[0-9]{4}-", name):
            return cls(clean_name(archetype), "window", clean_window(name))
        if name.strip().lower() in ("", BASE):
            raise InvalidInputError(
                f"Name a version or a window, such as {clean_name(archetype)}@v1.0.0 or "
                f"{clean_name(archetype)}@2026-01-31T14:00. `greenroom storage list` shows them."
            )
        return cls(clean_name(archetype), "version", clean_version(name))

    def __str__(self) -> str:
        return f"{self.archetype}@{self.name}"


class StorageQuery(Input):
    archetype: str | None = Field(default=None, description="Default: all archetypes.")
    url: StorageUrl | None = Field(default=None, description="Default: the storage_url setting.")


class StorageRequest(Input):
    target: str = Field(description="NAME@VERSION or NAME@WINDOW.")
    url: StorageUrl | None = Field(default=None, description="Default: the storage_url setting.")


class StoredItem(Record):
    archetype: str
    kind: Kind
    name: str = Field(description="The version or the window.")
    status: Literal["ready", "deployed", "archived"] = Field(description="archived: only in storage.")
    stored: CopyState = Field(description="The copy's state, by its manifest and sizes. different: other weights.")
    bytes: int | None = Field(default=None, description="The size of the copy or, if none, of the local weights.")
    trajectories: int | None = Field(default=None, description="For a window: its finished local trajectories.")
    stored_trajectories: int | None = None
    pushed_at: float | None = None

    @property
    def target(self) -> str:
        return f"{self.archetype}@{self.name}"

    @property
    def copy_in_words(self) -> str:
        if self.stored == "whole" and self.stored_trajectories is not None:
            stored = self.stored_trajectories
            return f"{stored:,} of {self.trajectories:,}" if (self.trajectories or 0) > stored else f"{stored:,} stored"
        return {"none": "not stored", "whole": "stored", "different": "other weights"}.get(self.stored, self.stored)


class StorageListing(Record):
    url: str
    items: list[StoredItem]


class StorageResult(Record):
    target: str
    url: str | None = Field(description="None for a deletion from the home.")
    changed: bool = Field(description="False if there was nothing to do.")
    bytes: int
    message: str
    warnings: list[str] = []


class DiskPart(Record):
    kind: str
    title: str
    bytes: int


class Prunable(Record):
    id: str
    kind: Literal["checkpoints", "trash"]
    title: str
    path: str
    bytes: int


class DiskUsage(Record):
    home: str
    total_bytes: int
    free_bytes: int = Field(description="Free space on the home's disk.")
    parts: list[DiskPart]
    prunable: list[Prunable]


class PruneRequest(Input):
    ids: list[str] = Field(description="Ids from the disk usage's `prunable`. Nothing else is removed.")


class Pruned(Record):
    removed: list[Prunable]
    bytes: int
    warnings: list[str] = []
