"""Describes this process for a diagnostics report, and redacts secrets from the report."""

import contextlib
import importlib.metadata
import os
import platform
import re
from collections.abc import Callable, Iterable

from .home import user_path
from .version import VERSION

REMOVED = "[removed]"
# Anything shorter is no secret, and would be found inside ordinary words.
_SHORTEST_SECRET = 6
_SECRET_NAME = r"(?:key|token|secret|password|passwd|credentials?|signature)"
_SECRET_VARIABLE = re.compile(rf"{_SECRET_NAME}(?:_|$)", re.IGNORECASE)
# Each keeps its first group, and loses the rest.
_PATTERNS = (
    r"(://)[^\s/]+(?=@)",
    r"(://[^\s?#'\"]*[?#])[^\s'\"]+",
    r"(\b(?:Bearer|Authorization['\"]?: ['\"]?\w+) +)[\w.~+/=-]{8,}",
    rf"({_SECRET_NAME}(?:\s*=\s*|['\"]?:\s*)['\"])[^'\"]+",
    rf"({_SECRET_NAME}=|(?:[_-]key|secret|password): )[^\s'\"]+",
    r"()\b(?:sk-|gsk_|hf_|gr-|tml-|gh[opsu]_|vercel_blob_rw_)[\w-]{20,}",
)


def redactor(secrets: Iterable[str]) -> Callable[[str], str]:
    """Return a function that removes from a line these secrets, the environment's, look-alikes, and the home path."""
    in_environment = (value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name))
    # Each line of one apart, as the report is a list of lines. The longest first, as one may hold another.
    parts = {part.strip() for secret in (*secrets, *in_environment) for part in secret.splitlines()}
    known = sorted((part for part in parts if len(part) >= _SHORTEST_SECRET), key=len, reverse=True)
    folders = _own_folders()

    def redact(line: str) -> str:
        for secret in known:
            line = line.replace(secret, REMOVED)
        for pattern in _PATTERNS:
            line = re.sub(pattern, rf"\1{REMOVED}", line, flags=re.IGNORECASE)
        for folder in folders:
            line = re.sub(folder, "~", line)
        return line

    return redact


def _own_folders() -> list[str]:
    """Return patterns for the user's folder, as named and with links followed. JSON doubles Windows's separators."""
    folders = sorted({user_path("~"), user_path("~").resolve()}, key=lambda folder: -len(str(folder)))
    parts = (re.split(r"[\\/]", str(folder)) for folder in folders if folder.name)
    return [r"[\\/]{1,2}".join(map(re.escape, names)) + r"(?![\w-])" for names in parts]


def libraries() -> dict[str, str]:
    """Return the version of each installed dependency, without importing it."""
    found = {}
    for requirement in importlib.metadata.requires("greenroom") or []:
        if not re.search(r"extra == .dev.$", requirement):
            name = re.split(r"[^\w.-]", requirement)[0]
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                found[name] = importlib.metadata.version(name)
    return dict(sorted(found.items(), key=lambda item: item[0].lower()))


def describe_process() -> list[str]:
    return [
        f"Greenroom {VERSION}, Python {platform.python_version()}",
        f"{platform.platform()}, {os.cpu_count()} processors",
        ", ".join(f"{name} {version}" for name, version in libraries().items()),
    ]
