"""Checks a database's format and integrity before anything writes to it."""

import contextlib
import sqlite3
from collections.abc import Sequence
from pathlib import Path

from ..common.errors import ConflictError, DamagedError, is_full_disk
from ..common.units import MB

CHECKED_UP_TO_BYTES = 256 * MB
"""The largest database that is checked at start. Damage to a larger one is found on use, or by `greenroom doctor`."""
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def damaged(path: Path, cause: object) -> DamagedError:
    return DamagedError(
        f"{path} is damaged ({str(cause).splitlines()[-1][:200]}), and is left as it is. "
        "Restore the home from a backup with `greenroom restore FILE`, or set GREENROOM_HOME to a new folder."
    )


def is_damage(error: sqlite3.Error) -> bool:
    # The low byte is the primary code. Python's own complaint, of text that is not UTF-8, has none.
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE or str(error).startswith("Could not decode")


def format_of(path: Path, newest: int, described: Sequence[Path]) -> int:
    """Return the database's format, or 0 for a new home. A home with files in `described` folders is not new."""
    # SQLite takes a file of one byte for an empty one, and deletes the log beside it.
    size = path.stat().st_size if path.exists() else 0
    found = _read(path, newest, size) if size > 1 else 0
    if not found:
        kept = [folder for folder in described if any(folder.glob("*"))]
        if size <= 1 and (log := Path(f"{path}-wal")).exists() and log.stat().st_size:
            kept.append(log)
        if kept:
            raise damaged(path, f"it is {'empty' if path.exists() else 'missing'}, though {kept[0]} is not")
    return found


def _read(path: Path, newest: int, size: int) -> int:
    try:
        # Read-only: any other connection writes what a crash left in the log into the file as it closes.
        with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as connection:
            found: int = connection.execute("PRAGMA user_version").fetchone()[0]
            if found > newest:
                raise ConflictError(
                    f"{path} has format {found}, and this Greenroom reads up to {newest}. Upgrade Greenroom."
                )
            whole = size <= CHECKED_UP_TO_BYTES
            verdict = connection.execute("PRAGMA quick_check(1)").fetchone()[0] if whole else "ok"
    except sqlite3.DatabaseError as error:
        if is_full_disk(error):
            raise
        raise damaged(path, error) from None
    if verdict != "ok":
        raise damaged(path, verdict)
    return found
