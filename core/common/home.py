"""The folder that holds all of Greenroom's state."""

import os
import secrets
import stat
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_data_path

from .errors import InvalidInputError


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expand `~`. Unlike `Path.expanduser`, this does not raise for an unknown user: "no such file" is clearer."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _make_private(folder: Path) -> None:
    facts = folder.stat()
    if sys.platform == "win32" or not facts.st_mode & 0o077:
        return
    # Closing a folder such as /tmp would lock everyone else out of their own files.
    if facts.st_uid != os.geteuid() or facts.st_mode & stat.S_ISVTX:
        raise InvalidInputError(
            f"Cannot use {folder} as Greenroom's home: it is shared, so other users could read your chats and data. "
            "Set GREENROOM_HOME to a new folder inside it, and move anything that Greenroom has kept there."
        )
    folder.chmod(stat.S_IMODE(facts.st_mode) & ~0o077)


@dataclass(unsafe_hash=True)
class Home:
    root: Path

    def __post_init__(self) -> None:
        self.settings = self.root / "settings.toml"
        self.engine_file = self.root / "engine.json"
        self.engine_lock = self.root / "engine.lock"
        self.remote_file = self.root / "remote.json"
        self.plugins = self.root / "plugins"
        self.logs = self.root / "logs"

    @classmethod
    def find(cls, path: str | os.PathLike[str] | None = None) -> "Home":
        """Return the given folder, else `GREENROOM_HOME`, else the platform's. It is created, and made private."""
        chosen = path or os.environ.get("GREENROOM_HOME") or user_data_path("greenroom", appauthor=False)
        root = user_path(chosen).resolve()
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            _make_private(root)
        except OSError as error:
            raise InvalidInputError(
                f"Cannot use {root} as Greenroom's home: {error.strerror}. Set GREENROOM_HOME to a folder of yours."
            ) from None
        return cls(root)

    def require_writable(self) -> None:
        if not os.access(self.root, os.W_OK):
            raise InvalidInputError(
                f"Cannot use {self.root} as Greenroom's home: it is read-only. "
                "Make it writable, or set GREENROOM_HOME to another folder."
            )

    def forget_address(self) -> None:
        insist(lambda: self.engine_file.unlink(missing_ok=True))


def insist(change: Callable[[], object]) -> None:
    """Retry a rename or a deletion on Windows, which refuses while a client or a virus scanner has the file open."""
    for _ in range(40 if sys.platform == "win32" else 0):
        try:
            change()
            return
        except PermissionError:
            time.sleep(0.05)
    change()


def write_private(path: Path, text: str) -> None:
    """Replace a file atomically with one that only its owner can read."""
    beside = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with os.fdopen(os.open(beside, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        insist(lambda: beside.replace(path))
    finally:
        beside.unlink(missing_ok=True)
