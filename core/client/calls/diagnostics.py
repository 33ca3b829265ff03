"""The client's calls for logs and diagnostics, and their fallbacks on disk for an engine that is down."""

import contextlib
import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

from ...common.diagnostics import describe_process
from ...common.errors import GreenroomError
from ...common.home import Home
from ...common.logs import MOVED, LogName, LogTail, read_log, recent_lines
from ...schema.diagnostics import Diagnostics
from ...schema.settings import variables_in
from .base import Calls


class DiagnosticCalls(Calls):
    def log(self, name: LogName = "engine", *, lines: int = 200, after: str = "") -> LogTail:
        """Return the end of a log, unredacted. With an earlier result's `cursor` as `after`, only the new lines."""
        return self._transport.one(LogTail, "GET", f"/logs/{name}?{urlencode({'lines': lines, 'after': after})}")

    def diagnostics(self, *, checks: bool = True) -> Diagnostics:
        """Return a report with secrets removed. `checks` adds those of `doctor`, which take some seconds."""
        sections = self._transport.one(Diagnostics, "POST", f"/diagnostics?checks={checks}").sections
        # The engine has removed its own secrets.
        here = {"This machine": describe_process()} if self._transport.remote else {}
        return Diagnostics.without_secrets(here | sections, [])


def _log_path(home: Home, name: LogName) -> Path:
    """Find a log by where the last engine said it moved to, as the settings may be why no engine starts."""
    path = home.logs / f"{name}.log"
    if name == "engine" and (folder := "".join(read_log(path, 1).lines).partition(MOVED)[2]):
        return Path(folder, path.name)
    return path


def log_on_disk(home: Home, name: LogName, *, lines: int, after: str = "") -> LogTail:
    """Read a log from disk as `Client.log` does, with the same cursors."""
    return read_log(_log_path(home, name), lines, after)


def diagnostics_on_disk(home: Home, cause: str) -> Diagnostics:
    """Build a report without the engine, which did not answer because of `cause`."""
    settings = [f"{variable}={os.environ[variable]}" for variable in variables_in(os.environ).values()]
    try:
        settings += read_log(home.settings, 200).lines
    except GreenroomError as error:
        settings.append(str(error))
    sections = {
        "This machine": [*describe_process(), f"Home: {home.root}"],
        "Engine": cause.splitlines(),
        "Settings in this home": settings or ["All are at their defaults."],
    }
    return Diagnostics.without_secrets(sections | recent_lines(partial(_log_path, home)), _secrets_in(home))


def _secrets_in(home: Home) -> Iterator[str]:
    with contextlib.suppress(OSError):
        yield (home.root / "inference.key").read_text(encoding="utf-8", errors="replace")
    for path in home.root.glob("*.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            yield str(json.loads(path.read_text(encoding="utf-8"))["token"])
