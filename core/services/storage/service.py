"""Pushes, pulls, lists and deletes versions and windows in an object store."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from ...common.errors import ConflictError
from ...common.operation import OperationContext
from ...schema.archetypes import Version
from ...schema.names import Target, clean_name
from ...schema.storage import StorageItem, StorageListing, StorageQuery, StorageRequest, StorageResult, StoredItem
from ...serving.model_manager import ModelManager
from ...serving.resolve import find_version
from ...store.objects.artifacts import ArtifactStore, Copy
from ...store.objects.checked import CheckedStore
from ...store.store import Store
from ...store.tables.versions import ordinal
from ..releases.service import Releases
from .disk import DEFAULT_FOLDER
from .versions import holds_other_weights, pull_version, push_version
from .windows import pull_window, push_window

Work = Callable[[Store, ArtifactStore, StorageItem], StorageResult]
_FINISHED = """
    SELECT archetype, window_id, count(*) FROM trajectories
    WHERE end_time IS NOT NULL AND archetype = coalesce(?, archetype) GROUP BY archetype, window_id
"""


class Storage:
    def __init__(self, store: Store, releases: Releases, model_manager: ModelManager) -> None:
        self._store, self._releases, self._model_manager = store, releases, model_manager
        self._locks: dict[StorageItem, threading.Lock] = {}

    def push(self, request: StorageRequest, task: OperationContext) -> StorageResult:
        return self._do(request, task, push_version, push_window)

    def pull(self, request: StorageRequest, task: OperationContext) -> StorageResult:
        return self._do(request, task, pull_version, pull_window)

    def delete_copy(self, request: StorageRequest, task: OperationContext) -> StorageResult:
        return self._do(request, task, self._delete_copy, self._delete_copy)

    def _do(self, request: StorageRequest, task: OperationContext, on_version: Work, on_window: Work) -> StorageResult:
        item = StorageItem.parse(request.target)
        with self._locked(item), self._artifacts(request.url, task) as artifacts:
            result = (on_version if item.kind == "version" else on_window)(self._store, artifacts, item)
        if result.changed:
            self._store.events.note("storage", result.message)
        return result

    @contextlib.contextmanager
    def _locked(self, item: StorageItem) -> Iterator[None]:
        lock = self._locks.setdefault(item, threading.Lock())
        if not lock.acquire(blocking=False):
            raise ConflictError(f"{item} is being pushed, pulled or deleted. Try again when that ends.")
        try:
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def _artifacts(self, url: str | None, task: OperationContext) -> Iterator[ArtifactStore]:
        store = self._store
        url = url or store.settings.current.storage_url or str(store.home.root / DEFAULT_FOLDER)
        with contextlib.closing(CheckedStore(url)) as place:
            yield ArtifactStore(place, store.staging, task)

    def listing(self, query: StorageQuery, task: OperationContext) -> StorageListing:
        """List what is in the home beside what is in the store. Versions come before windows, each newest first."""
        store, name = self._store, None if query.archetype is None else clean_name(query.archetype)
        with self._artifacts(query.url, task) as artifacts:
            copies = {copy.item: copy for copy in artifacts.copies(name)}
        with store.database.transaction():
            names = [known for known in store.archetypes.names() if name in (None, known)]
            versions = {StorageItem(n, "version", v.version): v for n in names for v in store.versions.of(n)}
            deployed = {StorageItem(n, "version", version) for n in names for version in self._releases.in_use(n)}
            finished = store.database.rows(_FINISHED, name)
            windows = {StorageItem(n, "window", window): count for n, window, count in finished}
        items = sorted({*copies, *versions, *windows}, key=_age, reverse=True)
        rows = []
        for item in sorted(items, key=lambda item: (item.archetype, item.kind)):
            row = _row(item, copies.get(item), versions.get(item))
            row.trajectories = windows.get(item)
            is_here = item in versions or item in windows
            row.status = "deployed" if item in deployed else "ready" if is_here else "archived"
            rows.append(row)
        return StorageListing(url=artifacts.url, items=rows)

    def _delete_copy(self, store: Store, artifacts: ArtifactStore, item: StorageItem) -> StorageResult:
        copy = artifacts.get(item)
        # What a cut upload left behind is no copy of anything.
        here = next((one for one in store.versions.of(item.archetype) if one.version == item.name), None)
        if copy.manifest and here and not holds_other_weights(copy, here):
            store.in_use.require_unused("version", str(item))
        artifacts.delete(copy)
        message = f"Deleted {item} from {artifacts.url}."
        return StorageResult(target=str(item), url=artifacts.url, changed=True, bytes=copy.bytes, message=message)

    def delete_version(self, target: str) -> StorageResult:
        """Move a version from the home to the trash. Its name is never used again."""
        store, item = self._store, StorageItem.parse(target)
        with self._locked(item):
            store.in_use.require_unused("version", str(item))
            self._model_manager.unload(Target(item.archetype, item.name))
            with store.database.transaction():
                # A deploy is one transaction too, so none comes between this and the deletion.
                store.in_use.require_unused("version", str(item))
                version = find_version(store.archetypes.get(item.archetype), item.name)
                assert version, "an item is never the base"
                store.versions.delete(version)
                message = f"Deleted {item} from the home. It is in the trash until that is pruned."
                store.events.note("storage", message)
        return StorageResult(target=str(item), url=None, changed=True, bytes=version.bytes, message=message)


def _age(item: StorageItem) -> tuple[tuple[int, ...], str]:
    return ordinal(item.name) if item.kind == "version" else (), item.name


def _row(item: StorageItem, copy: Copy | None, version: Version | None) -> StoredItem:
    row = StoredItem(**item._asdict(), status="ready", stored="none", bytes=version.bytes if version else None)
    if copy:
        other = version is not None and holds_other_weights(copy, version)
        row.stored, row.bytes = "different" if other else "incomplete" if copy.flaw else "whole", copy.bytes
        if copy.manifest:
            row.stored_trajectories, row.pushed_at = copy.manifest.trajectories, copy.manifest.pushed_at
    return row
