"""The error for an optional dependency that is not installed."""

import importlib.metadata
import re
import shlex
import subprocess
import sys

from .errors import UnavailableError


def missing_extra(what: str, extra: str, *exact: str) -> UnavailableError:
    """Return an error that says how to install an extra. `exact` replaces its requirements with pinned ones."""
    declared = (line.partition(";") for line in importlib.metadata.requires("greenroom") or [])
    libraries = [library.strip() for library, _, marker in declared if re.search(rf"extra == .{extra}.$", marker)]
    # Greenroom is not on PyPI, so the command names the extra's libraries, and this process's own Python.
    words = [sys.executable, "-m", "pip", "install", *(exact or libraries or [extra])]
    command = subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
    return UnavailableError(f"{what} needs the {extra} extra. Install it with `{command}`, and try again.")
