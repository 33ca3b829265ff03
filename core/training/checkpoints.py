"""A run's checkpoints. Each is renamed into place when whole, so any that is here can be resumed from."""

import shutil
from pathlib import Path

from ..store.files import put_in_place

PREFIX = "checkpoint-"


class Checkpoints:
    def __init__(self, folder: Path, kept: int) -> None:
        self._folder = folder
        self._kept = kept

    def _oldest_first(self) -> list[Path]:
        return sorted(self._folder.glob(f"{PREFIX}[0-9]*"), key=step_of)

    def newest(self) -> Path | None:
        return next(reversed(self._oldest_first()), None)

    def add(self, staged: Path) -> None:
        put_in_place(staged, self._folder / staged.name)
        for old in self._oldest_first()[: -self._kept]:
            # Renamed first, so that a crash cannot leave half of one under a checkpoint's name.
            shutil.rmtree(old.rename(staged.with_name(f"old-{old.name}")))


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix(PREFIX))
