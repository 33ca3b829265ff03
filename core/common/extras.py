"""The error for an optional dependency that is not installed."""

import importlib.metadata
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence

from .errors import UnavailableError


def _install_command(extra: str, exact: Sequence[str]) -> str:
    """Return a pip command for this Python. It names the extra's libraries, as Greenroom is not on PyPI."""
    declared = (line.partition(";") for line in importlib.metadata.requires("greenroom") or [])
    libraries = [library.strip() for library, _, marker in declared if re.search(rf"extra == .{extra}.$", marker)]
    command = [sys.executable, "-m", "pip", "install", *(exact or libraries or [extra])]
    return subprocess.list2cmdline(command) if sys.platform == "win32" else shlex.join(command)


def missing_extra(what: str, extra: str, *exact: str) -> UnavailableError:
    """Return an error that says how to install an extra. `exact` replaces its requirements with pinned ones."""
    return UnavailableError(
        f"{what} needs the {extra} extra. Install it with `{_install_command(extra, exact)}`, and try again."
    )
