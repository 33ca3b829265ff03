"""Crash-safe file writes: everything is made in the staging folder, then renamed into place."""

import contextlib
import hashlib
import os
import re
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from ..common.errors import NotFoundError
from ..common.home import insist


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def put_in_place(source: Path, target: Path) -> None:
    """Flush a file or a folder's files to disk, then rename it, so that a crash leaves all of it or none."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.stat().st_dev != target.parent.stat().st_dev:
        # A rename cannot cross to another disk.
        shutil.rmtree(beside := target.parent / ".incoming", ignore_errors=True)
        beside.mkdir()
        put_in_place(Path(shutil.move(source, beside)), target)
        beside.rmdir()
        return
    for path in (source, *source.rglob("*")):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
    insist(lambda: source.replace(target))
    # Or, after a power cut, the database might name a file whose name never reached the disk. Windows has no such call.
    with contextlib.suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def remove_tree(folder: Path, *, ignore_errors: bool = False) -> None:
    if sys.platform == "win32":
        # A version's files are read-only, and Windows will not delete those.
        for file in folder.rglob("*"):
            with contextlib.suppress(OSError):
                file.chmod(stat.S_IWRITE)
    shutil.rmtree(folder, ignore_errors=ignore_errors)


@contextlib.contextmanager
def removed_on_failure(file: Path) -> Iterator[None]:
    try:
        yield
    except BaseException:
        file.unlink(missing_ok=True)
        raise


class Staging:
    def __init__(self, home: Path) -> None:
        self._folder = home / "staging"
        self._trash = home / "trash"
        # Whatever is here was never acknowledged as stored.
        remove_tree(self._folder, ignore_errors=True)
        self._folder.mkdir(exist_ok=True)

    def new_transfer(self) -> Path:
        """Return a path for an upload or an export. The file's name is its id."""
        return self._folder / secrets.token_hex(16)

    @contextlib.contextmanager
    def take_transfer(self, transfer: str) -> Iterator[Path]:
        path = self._folder / transfer
        if not (re.fullmatch(r"[0-9a-f]{32}", transfer) and path.is_file()):
            raise NotFoundError(f"There is no upload or export {transfer[:80]!r}. Each is used once: make it again.")
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        """Yield an empty folder, removed afterwards unless it has been put in place."""
        path = self._folder / secrets.token_hex(8)
        path.mkdir()
        try:
            yield path
        finally:
            remove_tree(path, ignore_errors=True)

    def trash(self, path: Path, label: str) -> Path | None:
        if target := self.place_in_trash(path, label):
            shutil.move(path, target)
        return target

    def place_in_trash(self, path: Path, label: str) -> Path | None:
        """Return the path in the trash to move it to, or None if it does not exist."""
        if not path.exists():
            return None
        self._trash.mkdir(exist_ok=True)
        return self._trash / f"{label}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
