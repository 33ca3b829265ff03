"""Reads the end of the engine's logs: for the API, and for a client while no engine runs."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal, get_args

from pydantic import Field

from .errors import InvalidInputError, UnavailableError
from .records import Record
from .units import MB

LogName = Literal["engine", "console", "console.previous"]
"""The engine's log, its process's stdout and stderr, and those of the previous process."""
MOST_LINES = 10_000
MOST_BYTES = 1 * MB
FOLLOW_SECONDS = 0.5
SKIPPED = "[Lines came faster than they were read, and some are left out.]"
MOVED = "The log goes on in "
"""Ends the home's engine.log when `log_folder` is set."""


class LogTail(Record):
    path: str = Field(description="The file's path on the engine's machine.")
    lines: list[str]
    cursor: str = Field(description="Pass it as `after` to get only the lines written since.")
    skipped: bool = Field(description="Whether earlier lines were omitted.")


def read_log(path: Path, lines: int, after: str = "") -> LogTail:
    """Return the last `lines` lines written since the cursor `after`. At most the file's last megabyte is read."""
    known, offset = _parse(after)
    try:
        identity, text, end, skipped = _read_on(path, known, offset)
        if after and identity != known:
            # The file was rotated, perhaps with lines that the reader has not had.
            rotated, rest, _, cut = _read_on(path.with_name(f"{path.name}.1"), known, offset)
            if rotated == known and not skipped:
                text, skipped = rest + text, cut
    except OSError as error:
        raise UnavailableError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    # A follower gets a line once it is whole.
    whole = text[: text.rfind(b"\n") + 1] if after else text
    found = [line.decode(errors="replace") for line in whole.splitlines()]
    cursor = f"{identity}-{max(end - (len(text) - len(whole)), 0)}"
    return LogTail(path=str(path), lines=found[-lines:], cursor=cursor, skipped=skipped or len(found) > lines)


def recent_lines(path_of: Callable[[LogName], Path]) -> dict[str, list[str]]:
    """Return the end of each log that has any lines, by its file's name."""
    found = {}
    for name in get_args(LogName):
        try:
            lines = read_log(path_of(name), 100 if name == "engine" else 40).lines
        except UnavailableError as error:
            lines = [str(error)]
        if lines:
            found[f"{name}.log"] = lines
    return found


def _parse(cursor: str) -> tuple[int, int]:
    try:
        identity, offset = map(int, (cursor or "0-0").split("-"))
    except ValueError:
        raise InvalidInputError("That is not a log cursor. Give `after` the cursor of an earlier answer.") from None
    return identity, offset


def _read_on(path: Path, known: int, offset: int) -> tuple[int, bytes, int, bool]:
    """Return the file's inode, its bytes after `offset`, where they end, and whether some were skipped."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return 0, b"", 0, False
    with file:
        facts = os.fstat(file.fileno())
        start = offset if facts.st_ino == known and offset <= facts.st_size else 0
        skipped = facts.st_size - start > MOST_BYTES
        file.seek(facts.st_size - MOST_BYTES if skipped else start)
        text = file.read(MOST_BYTES)
        return facts.st_ino, text.partition(b"\n")[2] if skipped else text, file.tell(), skipped
