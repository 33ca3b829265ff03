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
_CHECKPOINT = re.compile(r"run([0-9]{1,18})-step([0-9]{1,18})")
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


def checkpoint_name(run: int, step: int) -> str:
    """Return the name by which a run's checkpoint can be asked, in place of a version."""
    return f"run{run}-step{step}"


class Target(NamedTuple):
    """An archetype and, unless the live one is meant, a version."""

    name: str
    version: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Target":
        name, at, version = text.partition("@")
        if (word := version.strip().lower()) == TRAINING or _CHECKPOINT.fullmatch(word):
            return cls(clean_name(name), word)
        return cls(clean_name(name), clean_version(version) if at else None)

    @property
    def is_of_a_run(self) -> bool:
        """Tell whether it names a run's weights, which are no version."""
        return self.version == TRAINING or self.checkpoint is not None

    @property
    def checkpoint(self) -> tuple[int, int] | None:
        """Return the run and the step, if it names a checkpoint."""
        found = _CHECKPOINT.fullmatch(self.version or "")
        return found and (int(found[1]), int(found[2]))


Name = Annotated[str, AfterValidator(clean_name)]
VersionName = Annotated[str, AfterValidator(clean_version)]
