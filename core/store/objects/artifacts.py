"""Copies of versions and trajectory windows in an object store. A copy is complete once its manifest is written."""

import contextlib
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field, ValidationError

from ...common.errors import ConflictError, DamagedError, InvalidInputError, NotFoundError
from ...common.operation import OperationContext, abandonable
from ...common.records import Record
from ...common.units import MB
from ...schema.storage import StorageItem
from ..files import Staging, sha256_of
from .base import Advance
from .checked import CheckedStore

MANIFEST = "manifest.json"
METADATA = "metadata.json"
FORMAT = 1
_FOLDERS = {"version": "models", "window": "training-data"}
# Whatever else a store holds is not ours, and is neither read nor removed.
_FILE = r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}"
_KEY = re.compile(rf"([^/]+)/(?:models|training-data)/([^/]{{1,30}})/({_FILE})")
_READERS = 8


class StoredFile(Record):
    sha256: str
    bytes: int


class CopyManifest(Record):
    format: int
    target: str
    files: dict[Annotated[str, Field(pattern=f"^{_FILE}$")], StoredFile]
    trajectories: int | None = None
    pushed_at: float = Field(ge=0, lt=1e11)


class Copy(NamedTuple):
    item: StorageItem
    sizes: dict[str, int]
    """The size of each file that is present, by name."""
    manifest: CopyManifest | None

    @property
    def bytes(self) -> int:
        return sum(self.sizes.values())

    @property
    def flaw(self) -> str | None:
        """Return what is wrong with the copy, going by its manifest and file sizes, or None."""
        if self.manifest is None:
            return "its manifest cannot be read" if MANIFEST in self.sizes else "its upload was cut short"
        for name, file in self.manifest.files.items():
            if name not in self.sizes:
                return f"{name} is missing"
            if self.sizes[name] != file.bytes:
                return f"{name} has {self.sizes[name]:,} bytes, not {file.bytes:,}"
        return None


def folder_of(item: StorageItem) -> str:
    return f"{item.archetype}/{_FOLDERS[item.kind]}/{item.name}"


class ArtifactStore:
    def __init__(self, objects: CheckedStore, staging: Staging, task: OperationContext) -> None:
        self.url = objects.url
        self.task = task
        self._objects = objects
        self._staging = staging

    def copies(self, archetype: str | None) -> list[Copy]:
        found = self._files(archetype or "")
        with ThreadPoolExecutor(_READERS, "storage") as readers:
            return list(readers.map(self._copy, found, found.values()))

    def find(self, item: StorageItem) -> Copy | None:
        sizes = self._files(folder_of(item)).get(item)
        return self._copy(item, sizes) if sizes else None

    def get(self, item: StorageItem) -> Copy:
        if (copy := self.find(item)) is None:
            raise NotFoundError(f"There is no {item} at {self.url}. `greenroom storage list` shows what is there.")
        return copy

    def _files(self, folder: str) -> dict[StorageItem, dict[str, int]]:
        found: dict[StorageItem, dict[str, int]] = defaultdict(dict)
        # Every use begins with a listing, and a library may try for minutes to reach a store that is not there.
        sizes = abandonable(partial(self._objects.sizes, folder), self.task.check, name="storage", seconds=0.1)
        for key, size in sizes.items():
            if parts := _KEY.fullmatch(key):
                with contextlib.suppress(InvalidInputError):
                    item = StorageItem.parse(f"{parts[1]}@{parts[2]}")
                    if key == f"{folder_of(item)}/{parts[3]}":
                        found[item][parts[3]] = size
        return dict(found)

    def _copy(self, item: StorageItem, sizes: dict[str, int]) -> Copy:
        self.task.check()
        copy = Copy(item, sizes, None)
        try:
            manifest = CopyManifest.model_validate_json(self.peek(copy, MANIFEST))
        except ValidationError:
            return copy
        return copy._replace(manifest=manifest) if manifest.target == str(item) else copy

    def peek(self, copy: Copy, name: str) -> bytes:
        """Read a small file without verifying it. Return nothing if it is missing or large."""
        if not 0 < copy.sizes.get(name, 0) <= 16 * MB:
            return b""
        with self._staging.folder() as folder:
            self._objects.download(f"{folder_of(copy.item)}/{name}", folder / name, lambda _: self.task.check())
            return (folder / name).read_bytes()

    @contextlib.contextmanager
    def fetched(self, copy: Copy, verb: str = "Pulling") -> Iterator[Path]:
        """Download a copy, verify its checksums, and yield the staging folder that holds it."""
        if copy.flaw or copy.manifest is None:
            raise self.damaged(copy, str(copy.flaw))
        self._require_known(copy)
        files = copy.manifest.files
        with self._staging.folder() as folder:
            for name, advance in self._with_progress(f"{verb} {copy.item}", files):
                self._objects.download(f"{folder_of(copy.item)}/{name}", folder / name, advance)
                if sha256_of(folder / name) != files[name].sha256:
                    raise self.damaged(copy, f"{name} does not match its checksum")
            yield folder

    def damaged(self, copy: Copy, cause: str) -> DamagedError:
        return DamagedError(
            f"The copy of {copy.item} at {self.url} cannot be used: {cause}. Push it again from a home that has it."
        )

    def _require_known(self, copy: Copy) -> None:
        if copy.manifest and copy.manifest.format > FORMAT:
            raise ConflictError(f"A newer Greenroom pushed {copy.item} to {self.url}. Upgrade this one.")

    def put(
        self, item: StorageItem, sources: Mapping[str, Path], old: Copy | None, trajectories: int | None = None
    ) -> int:
        """Upload a copy in place of `old`, verify it by reading it back, then write its manifest. Return its size."""
        files = {name: StoredFile(sha256=sha256_of(path), bytes=path.stat().st_size) for name, path in sources.items()}
        manifest = CopyManifest(
            format=FORMAT, target=str(item), files=files, trajectories=trajectories, pushed_at=time.time()
        )
        if old:
            self._require_known(old)
            self._remove(old, [name for name in old.sizes if name not in files])
        for name, advance in self._with_progress(f"Pushing {item}", files):
            self._objects.upload(sources[name], f"{folder_of(item)}/{name}", advance)
        arrived = Copy(item, self._files(folder_of(item)).get(item, {}), manifest)
        with self.fetched(arrived, "Checking") as folder:
            (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
            self._objects.upload(folder / MANIFEST, f"{folder_of(item)}/{MANIFEST}", lambda _: None)
            return arrived.bytes + (folder / MANIFEST).stat().st_size

    def delete(self, copy: Copy) -> None:
        self._remove(copy, list(copy.sizes))

    def _remove(self, copy: Copy, names: list[str]) -> None:
        """Remove files, the manifest first, so that what is left never looks complete."""
        for part in ([name for name in names if name == MANIFEST], [name for name in names if name != MANIFEST]):
            self._objects.remove([f"{folder_of(copy.item)}/{name}" for name in part])

    def _with_progress(self, message: str, files: Mapping[str, StoredFile]) -> Iterator[tuple[str, Advance]]:
        before, reported, total = 0, -MB, sum(file.bytes for file in files.values())

        def advance(done: int) -> None:
            nonlocal reported
            self.task.check()
            if before + done - reported >= MB:
                self.task.report(message, reported := before + done, total)

        for name, file in files.items():
            advance(0)
            yield name, advance
            before += file.bytes
