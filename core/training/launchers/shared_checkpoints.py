"""Checkpoints in storage that every worker reaches. Each writes a part, and the manifest of hashes goes last."""

import json
import os
import secrets
import shutil
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import fsspec

from ...common.errors import InvalidInputError
from ...schema.launching import SaveStrategy
from ...schema.recipe import Recipe
from ...store.files import sha256_of
from ..checkpoints import MANIFEST, PREFIX, OnDamage, is_whole
from ..process_group import ProcessGroup


def turns(strategy: SaveStrategy, nodes: Sequence[str]) -> list[list[int]]:
    """Return the groups of ranks that write at the same time, in order, given each rank's node."""
    ranks = range(len(nodes))
    if strategy == "unrestricted":
        return [list(ranks)]
    if strategy == "single_node":
        return [[rank for rank in ranks if nodes[rank] == node] for node in dict.fromkeys(nodes)]
    return [[rank] for rank in ranks]


class SharedCheckpoints:
    """A `Checkpointer` whose methods are collectives: every rank makes every call."""

    def __init__(self, storage: str, recipe: Recipe, group: ProcessGroup, scratch: Path) -> None:
        self._storage, self._recipe, self._group, self._scratch = storage, recipe, group, scratch
        self._files, self._root = fsspec.url_to_fs(storage, use_listings_cache=False)
        self._turns = turns(recipe.save_strategy, group.all_gather(socket.gethostname))
        self._require_shared()

    def _require_shared(self) -> None:
        def leave_mark() -> None:
            self._files.makedirs(self._root, exist_ok=True)
            self._files.pipe_file(mark, b"")

        mark = f"{self._root}/.mark-{self._group.run_on_rank0(secrets.token_hex)}"
        self._group.run_on_rank0(leave_mark)
        seen = self._group.all_gather(lambda: self._files.exists(mark))
        self._group.run_on_rank0(lambda: self._files.rm_file(mark))
        if not all(seen):
            raise InvalidInputError(
                f"{self._storage} is not the same place for every worker, so no checkpoint could be resumed. "
                "Set storage_path to a shared folder or a URL."
            )

    def _place(self, step: int) -> str:
        return f"{self._root}/{PREFIX}{step}"

    def _remove(self, step: int) -> None:
        # The list first, so that what a crash leaves is plainly unfinished.
        for path in (f"{self._place(step)}/{MANIFEST}", self._place(step)):
            if self._files.exists(path):
                self._files.rm(path, recursive=True)

    def _finished_steps(self) -> list[int]:
        """List the finished steps, oldest first, and remove whatever a lost worker left unfinished."""
        paths = self._files.ls(self._root, detail=False) if self._files.exists(self._root) else []
        names = [path.rstrip("/").rpartition("/")[2].removeprefix(PREFIX) for path in paths if PREFIX in path]
        steps = sorted(int(name) for name in names if name.isdecimal())
        for step in [step for step in steps if not self._files.exists(f"{self._place(step)}/{MANIFEST}")]:
            self._remove(step)
            steps.remove(step)
        return steps

    def newest(self, on_damage: OnDamage) -> Path | None:
        for step in reversed(self._group.run_on_rank0(self._finished_steps)):
            copy = self._scratch / f"{PREFIX}{step}"
            if all(self._group.all_gather(partial(self._fetch, step, copy))):
                return copy
            self._group.run_on_rank0(partial(self._set_aside, step, on_damage))
        return None

    def _fetch(self, step: int, copy: Path) -> bool:
        copy.mkdir(parents=True)
        for path in self._files.ls(self._place(step), detail=False):
            self._files.get_file(path, str(copy / path.rpartition("/")[2]))
        return is_whole(copy)

    def _set_aside(self, step: int, on_damage: OnDamage) -> None:
        name = f"damaged-{step}-{secrets.token_hex(2)}"
        self._files.mv(self._place(step), f"{self._root}/{name}", recursive=True)
        on_damage(step, f"{self._storage}/{name}")

    def add(self, staged: Path) -> None:
        """Write a checkpoint. All ranks hold the same weights and optimizer, so any may write any file."""
        group, place = self._group, f"{self._root}/{staged.name}"
        files = group.run_on_rank0(lambda: [f.name for f in sorted(staged.iterdir(), key=lambda f: -f.stat().st_size)])
        mine, digests = [staged / name for name in files[group.rank :: group.size]], dict[str, str]()
        for writers in self._turns:
            for written in group.all_gather(partial(self._write, mine if group.rank in writers else [], place)):
                digests |= written
        group.run_on_rank0(partial(self._seal, place, digests))
        shutil.rmtree(staged)

    def _write(self, files: Sequence[Path], place: str) -> dict[str, str]:
        def write(file: Path) -> tuple[str, str]:
            self._files.makedirs(place, exist_ok=True)
            self._files.put_file(str(file), f"{place}/{file.name}")
            self._flush(f"{place}/{file.name}")
            return file.name, sha256_of(file)

        with ThreadPoolExecutor(1 if self._recipe.save_strategy == "single_thread" else None) as threads:
            return dict(threads.map(write, files))

    def _flush(self, path: str) -> None:
        """Sync a local file to disk, as older checkpoints are about to be removed."""
        if getattr(self._files, "local_file", False):
            with Path(path).open("r+b") as file:
                os.fsync(file.fileno())

    def _seal(self, place: str, digests: dict[str, str]) -> None:
        self._files.pipe_file(f"{place}/{MANIFEST}", json.dumps(digests, indent=2).encode())
        self._flush(f"{place}/{MANIFEST}")
        for step in self._finished_steps()[: -self._recipe.save_total_limit]:
            self._remove(step)
