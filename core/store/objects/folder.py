"""An object store in a folder on the engine's machine. Its files are private to their owner."""

import contextlib
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from ...common.errors import InvalidInputError
from .base import Advance, copy_stream

# A window's name has a colon, which Windows allows in no folder's.
_COLON = "%3A" if os.name == "nt" else ":"
_DEPTH = 4


class FolderStore:
    def __init__(self, root: Path) -> None:
        self._root = root.resolve()

    def _path(self, key: str) -> Path:
        path = self._root / key.replace(":", _COLON)
        if not path.resolve().is_relative_to(self._root):
            raise InvalidInputError(f"{path} is a link to somewhere outside {self._root}. Remove the link.")
        return path

    def sizes(self, folder: str) -> dict[str, int]:
        def complain(error: OSError) -> None:
            # A root may hold others' folders too, such as lost+found.
            if not isinstance(error, FileNotFoundError) and (folder or Path(error.filename) == self._root):
                raise error

        found = {}
        for parent, folders, names in os.walk(self._path(folder), onerror=complain):
            inside = Path(parent).relative_to(self._root)
            if len(inside.parts) + 1 >= _DEPTH:
                folders.clear()
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    found[(inside / name).as_posix().replace("%3A", ":")] = Path(parent, name).lstat().st_size
        return found

    def upload(self, source: Path, key: str, advance: Advance) -> None:
        target = self._path(key)
        for folder in reversed(target.parents):
            if folder.is_relative_to(self._root):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        beside = target.with_name(f"part-{secrets.token_hex(4)}")
        try:
            beside.touch(mode=0o600)
            with source.open("rb") as file, beside.open("wb") as sink:
                copy_stream(file, sink, advance)
                sink.flush()
                os.fsync(sink.fileno())
            beside.replace(target)
        finally:
            beside.unlink(missing_ok=True)

    def download(self, key: str, target: Path, advance: Advance) -> None:
        with self._path(key).open("rb") as file, target.open("wb") as sink:
            copy_stream(file, sink, advance)

    def remove(self, keys: Sequence[str]) -> None:
        for path in map(self._path, keys):
            path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                for folder in path.parents[: _DEPTH - 1]:
                    folder.rmdir()

    def close(self) -> None:
        pass
