"""Writes and finds checkpoints. Each is renamed into place when whole, and checked against its hashes before use."""

import contextlib
import json
import shutil
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

from safetensors import SafetensorError, safe_open

from ..common.home import insist
from ..store.files import Staging, put_in_place, remove_tree, sha256_of

PREFIX = "checkpoint-"
MANIFEST = "sha256.json"
OnDamage = Callable[[int, str], None]
"""Called with a damaged checkpoint's step, and where it has been moved to."""


def seal(staged: Path, target: Path) -> None:
    digests = {file.name: sha256_of(file) for file in staged.iterdir() if file.is_file()}
    (staged / MANIFEST).write_text(json.dumps(digests, indent=2), encoding="utf-8")
    put_in_place(staged, target)


def is_whole(folder: Path) -> bool:
    try:
        digests = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        return bool(digests) and all(sha256_of(folder / name) == digest for name, digest in digests.items())
    except (OSError, ValueError, AttributeError):
        return False


def _is_sound_and_early(folder: Path) -> bool:
    """Check a checkpoint of the first release, which kept no hashes. Only those have PEFT's README."""
    if (folder / MANIFEST).exists() or not (folder / "README.md").exists():
        return False
    try:
        json.loads((folder / "trainer_state.json").read_bytes())
        for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth"):
            with zipfile.ZipFile(folder / name) as archive:
                if archive.testzip():
                    return False
        with safe_open(folder / "adapter_model.safetensors", framework="numpy"):
            return True
    except (OSError, ValueError, zipfile.BadZipFile, SafetensorError):
        return False


class Checkpointer(Protocol):
    def newest(self, on_damage: OnDamage) -> Path | None:
        """Return the newest whole checkpoint. Damaged later ones are set aside, as their steps will be saved again."""

    def add(self, staged: Path) -> None: ...


class Checkpoints:
    def __init__(self, folder: Path, kept: int, set_aside: Callable[[Path], object]) -> None:
        """Keep the last `kept` checkpoints in a folder. `set_aside` moves a damaged one away, and returns where to."""
        self._set_aside = set_aside
        self._folder = folder
        self._kept = kept

    @classmethod
    def of_run(cls, run: int, folder: Path, kept: int, staging: Staging) -> "Checkpoints":
        """Return a run's checkpoints, whose damaged ones go to the home's trash."""
        return cls(folder, kept, lambda damaged: staging.trash(damaged, f"run-{run}-{damaged.name}"))

    def _oldest_first(self) -> list[Path]:
        found = self._folder.glob(f"{PREFIX}*")
        return sorted((path for path in found if path.name.removeprefix(PREFIX).isdecimal()), key=step_of)

    def newest(self, on_damage: OnDamage) -> Path | None:
        for checkpoint in reversed(self._oldest_first()):
            if is_whole(checkpoint) or _is_sound_and_early(checkpoint):
                return checkpoint
            on_damage(step_of(checkpoint), str(self._set_aside(checkpoint)))
        return None

    def add(self, staged: Path) -> None:
        seal(staged, self._folder / staged.name)
        for old in self._oldest_first()[: -self._kept]:
            # Renamed first, so that a crash cannot leave half of one under a checkpoint's name.
            shutil.rmtree(going := self._folder / ".going", ignore_errors=True)
            insist(partial(old.rename, going))
            shutil.rmtree(going, ignore_errors=True)


def remove_all(folder: Path) -> None:
    """Delete what a run that has ended kept for resuming. Its workers' logs and its `SavedSteps` stay."""
    for pattern in (f"{PREFIX}*", f"stage-*/{PREFIX}*", "stage-*/adapter"):
        for path in list(folder.glob(pattern)):
            remove_tree(path, ignore_errors=True)
    for path in (*folder.glob("stage-*"), folder):
        with contextlib.suppress(OSError):
            path.rmdir()


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix(PREFIX))
