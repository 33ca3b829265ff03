"""What every place can do."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Protocol

from ...common.units import MB

Advance = Callable[[int], None]
"""Hears how many bytes of a file have gone, and raises to stop the transfer."""


class ObjectStore(Protocol):
    """A key is a path below the place's root, with forward slashes. Only listed keys are read or removed."""

    def sizes(self, folder: str) -> dict[str, int]:
        """Of every key below the folder, which is empty for the root."""

    def upload(self, source: Path, key: str, advance: Advance) -> None: ...

    def download(self, key: str, target: Path, advance: Advance) -> None: ...

    def remove(self, keys: Sequence[str]) -> None: ...

    def close(self) -> None: ...


def pour(source: IO[bytes], sink: IO[bytes], advance: Advance) -> None:
    done = 0
    while chunk := source.read(MB):
        sink.write(chunk)
        advance(done := done + len(chunk))
