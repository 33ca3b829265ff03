"""The client's calls for stored copies, and disk use."""

import os
from collections.abc import Iterable

from ...common.errors import InvalidInputError
from ...common.home import user_path
from ...schema.storage import DiskUsage, Prunable, Pruned, StorageItem, StorageListing, StorageResult, as_folder
from ..files import StrPath
from ..transport import Cancel, OnProgress
from .base import Calls


class StorageCalls(Calls):
    """Storage calls. A `target` is NAME@VERSION or NAME@WINDOW; `url` defaults to the storage_url setting."""

    def storage(
        self, name: str | None = None, url: StrPath | None = None, *, cancel: Cancel | None = None
    ) -> StorageListing:
        """List the versions and windows in the home and at the store."""
        body = {"archetype": name, "url": self._located(url)}
        return self._transport.long(StorageListing, "/storage/list", body, None, cancel)

    def push(
        self,
        target: str,
        url: StrPath | None = None,
        *,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> StorageResult:
        return self._at_store("push", target, url, on_progress, cancel)

    def pull(
        self,
        target: str,
        url: StrPath | None = None,
        *,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> StorageResult:
        """Fetch a version or a window, creating its archetype if need be. What is live stays live."""
        return self._at_store("pull", target, url, on_progress, cancel)

    def delete_copy(self, target: str, url: StrPath | None = None) -> StorageResult:
        """Delete the store's copy permanently."""
        return self._at_store("delete", target, url, None, None)

    def _at_store(
        self, action: str, target: str, url: StrPath | None, on_progress: OnProgress | None, cancel: Cancel | None
    ) -> StorageResult:
        body = {"target": target, "url": self._located(url)}
        return self._transport.long(StorageResult, f"/storage/{action}", body, on_progress, cancel)

    def delete_version(self, target: str) -> StorageResult:
        """Move a version to the home's trash. Its name is never used again."""
        name, kind, version = StorageItem.parse(target)
        if kind == "window":
            raise InvalidInputError(
                "A window's trajectories leave the home with "
                f"`greenroom trajectory remove --archetype {name} --window {version}`."
            )
        return self._transport.one(StorageResult, "DELETE", f"/archetypes/{name}/versions/{version}")

    def disk_usage(self) -> DiskUsage:
        return self._transport.one(DiskUsage, "GET", "/storage/usage")

    def prune(
        self, entries: Iterable[Prunable], *, on_progress: OnProgress | None = None, cancel: Cancel | None = None
    ) -> Pruned:
        """Delete these of `disk_usage().prunable` for good, and nothing else."""
        body = {"ids": [entry.id for entry in entries]}
        return self._transport.long(Pruned, "/storage/prune", body, on_progress, cancel)

    def _located(self, url: StrPath | None) -> str | None:
        """Resolve a folder against the caller's directory, unless the engine is remote and has its own folders."""
        if url is None:
            return None
        folder = as_folder(os.fspath(url))
        return str(user_path(folder).resolve()) if folder and not self._transport.remote else os.fspath(url)
