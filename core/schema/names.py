"""Archetype names and `NAME@VERSION` targets."""

import re
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

from ..common.errors import InvalidInputError

BASE = "base"
"""The version that means no adapter."""
TRAINING = "training"
"""The version that means the newest weights of the running job."""

# Names become folder names, so Windows' device names are out too.
_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9][a-z0-9-]{0,63}")
_VERSION = re.compile(r"v?([0-9]+\.[0-9]+\.[0-9]+)")


def clean_name(text: str) -> str:
    name = text.strip().lower().replace("_", "-")
    if not _NAME.fullmatch(name):
        raise InvalidInputError(
            f"{text[:80]!r} cannot be an archetype's name. Use up to 64 letters (a-z), digits and hyphens, "
            "such as 'support-triage', but not a name that Windows reserves, such as 'con'."
        )
    return name


def clean_version(text: str) -> str:
    version = text.strip().lower()
    if version == BASE:
        return BASE
    if match := _VERSION.fullmatch(version):
        return f"v{match[1]}"
    raise InvalidInputError(f"{text[:80]!r} is not a version. Write one such as 'v1.0.0', or 'base' for no adapter.")


class Target(NamedTuple):
    """An archetype and, unless the live one is meant, a version."""

    name: str
    version: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Target":
        name, at, version = text.partition("@")
        if version.strip().lower() == TRAINING:
            return cls(clean_name(name), TRAINING)
        return cls(clean_name(name), clean_version(version) if at else None)


Name = Annotated[str, AfterValidator(clean_name)]
VersionName = Annotated[str, AfterValidator(clean_version)]
