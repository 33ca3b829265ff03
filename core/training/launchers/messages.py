"""The messages that pass between the engine and a stage's workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...schema.training import RunStatus
from ..protocols import StageSpec
from .liger import Liger

_NO_LIGER = Liger(is_tried=False)
Files = Mapping[str, bytes]
"""File contents, by their paths within a folder."""


def files_in(folder: Path, pattern: str) -> list[Path]:
    def is_hidden(file: Path) -> bool:
        return any(part.startswith(".") or part == "__pycache__" for part in file.relative_to(folder).parts)

    return [file for file in folder.glob(pattern) if file.is_file() and not is_hidden(file)]


def read_files(folder: Path, pattern: str = "*") -> dict[str, bytes]:
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files_in(folder, pattern)}


def write_files(files: Files, folder: Path) -> Path:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@dataclass(frozen=True)
class WorkerSpec:
    """All that a worker needs but the base."""

    stage: StageSpec
    settings: dict[str, Any]
    start: Files | None
    has_rewards: bool
    storage: str
    """The folder or URL of the stage's checkpoints."""
    plugins: Sequence[Files] = ()
    """The plug-in folders' contents, for workers on other machines."""
    scratch: Path | None = None
    buffer_folder: Path | None = None
    liger: Liger = _NO_LIGER


class WorkerCommand(NamedTuple):
    halt_as: RunStatus | None
    wants_weights: bool
