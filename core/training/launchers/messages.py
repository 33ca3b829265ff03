"""What passes between the engine and a stage's workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...schema.training import RunStatus
from .liger import Liger

if TYPE_CHECKING:
    from ..stage_spec import StageSpec

Files = Mapping[str, bytes]
"""By their paths within a folder."""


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

    stage_spec: "StageSpec"
    settings: dict[str, Any]
    start: Files | None
    plays: bool
    plugins: Sequence[Files]
    """Folder by folder, for workers on other machines."""
    storage: str
    """The folder or URL of the stage's checkpoints."""
    scratch: Path | None
    buffer_folder: Path | None
    liger: Liger


class WorkerCommand(NamedTuple):
    halt_as: RunStatus | None
    wants_weights: bool
