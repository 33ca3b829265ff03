"""Measures the home's disk usage, and prunes what nothing needs."""

import contextlib
import os
import shutil
import stat
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ...common.operation import OperationContext
from ...common.units import format_bytes, plural
from ...schema.storage import DiskPart, DiskUsage, Prunable, Pruned
from ...schema.training import Run
from ...store.files import remove_tree
from ...store.store import Store

DEFAULT_FOLDER = "storage"
_TITLES = {
    "versions": "Versions",
    "checkpoints": "Checkpoints of ended runs",
    "resumable": "Checkpoints to resume from",
    "datasets": "Datasets",
    "indexes": "Indexes of datasets",
    "database": "Database",
    DEFAULT_FOLDER: "Stored copies in the home",
    "trash": "Trash",
    "logs": "Logs",
    "other": "Other",
}


def size_of(path: Path) -> int:
    """Return the bytes under a path. Links are not followed, and a file that goes meanwhile counts for nothing."""
    total = 0
    inside = [] if path.is_symlink() else os.walk(path)
    for file in (path, *(Path(parent, name) for parent, _, names in inside for name in names)):
        with contextlib.suppress(OSError):
            facts = file.lstat()
            total += 0 if stat.S_ISDIR(facts.st_mode) else facts.st_size
    return total


def disk_usage(store: Store) -> DiskUsage:
    home, sizes, prunable = store.home.root, Counter[str](), list(_prunable(store))
    for path in home.iterdir():
        kind = "database" if path.name.startswith("greenroom.db") else path.name
        if kind != "runs":
            sizes[kind if kind in _TITLES else "other"] += size_of(path)
    sizes["checkpoints"] += sum(entry.bytes for entry in prunable if entry.kind == "checkpoints")
    going_on = [run for run in store.runs.all() if run.active or run.resumable]
    sizes["resumable"] += sum(size_of(folder) for run in going_on for folder in _folders(store, run))
    return DiskUsage(
        home=str(home),
        total_bytes=sizes.total(),
        free_bytes=shutil.disk_usage(home).free,
        parts=[DiskPart(kind=kind, title=title, bytes=sizes[kind]) for kind, title in _TITLES.items()],
        prunable=prunable,
    )


def _folders(store: Store, run: Run) -> list[Path]:
    """List a run's checkpoint folder, and any experience buffer that a setting put elsewhere."""
    buffers = store.settings.current.buffer_path
    found = [store.runs.folder(run.run), *(Path(buffers).glob(f"{run.unique_name}-*") if buffers else [])]
    return [folder for folder in found if folder.exists()]


def _prunable(store: Store) -> Iterator[Prunable]:
    """Yield the trash, and the files of completed or cancelled runs, which never start again."""
    for run in reversed(store.runs.all()):
        for folder in [] if run.active or run.resumable else _folders(store, run):
            yield Prunable(
                id=f"run/{run.run}/{folder.name}",
                kind="checkpoints",
                title=f"Checkpoints of run {run.run} ({run.archetype}, {run.status})",
                path=str(folder),
                bytes=size_of(folder),
            )
    for path in sorted((store.home.root / "trash").glob("*")):
        title = f"Trash: {path.name}"
        yield Prunable(id=f"trash/{path.name}", kind="trash", title=title, path=str(path), bytes=size_of(path))


def prune(store: Store, ids: list[str], task: OperationContext) -> Pruned:
    offered, result = {entry.id: entry for entry in _prunable(store)}, Pruned(removed=[], bytes=0)
    try:
        for done, wanted in enumerate(dict.fromkeys(ids)):
            task.check()
            task.report("Pruning", done, len(ids))
            if (entry := offered.get(wanted)) is None:
                result.warnings.append(f"{wanted[:80]!r} is not among what can be pruned, or has gone already.")
                continue
            try:
                _remove(Path(entry.path))
            except OSError as error:
                result.warnings.append(f"{entry.path} could not be removed: {error.strerror}.")
            else:
                if entry.kind == "checkpoints" and not store.runs.folder(run := int(entry.id.split("/")[1])).exists():
                    store.runs.update(run, checkpoints=[])
                result.removed.append(entry)
                result.bytes += entry.bytes
    finally:
        if result.removed:
            store.events.note("storage", f"Pruned {plural(len(result.removed), 'item')}: {format_bytes(result.bytes)}.")
    return result


def _remove(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink()
    else:
        remove_tree(path)
