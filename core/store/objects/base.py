"""The protocol that every object store implements."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Protocol

from ...common.units import MB

Advance = Callable[[int], None]
"""Is called with the bytes of a file transferred so far, and raises to stop the transfer."""


class ObjectStore(Protocol):
    """Files under keys, which are paths below a root, with forward slashes. Only listed keys are read or removed."""

    def sizes(self, folder: str) -> dict[str, int]:
        """Return the size of every key below a folder. An empty folder name means the root."""

    def upload(self, source: Path, key: str, advance: Advance) -> None: ...

    def download(self, key: str, target: Path, advance: Advance) -> None: ...

    def remove(self, keys: Sequence[str]) -> None: ...

    def close(self) -> None: ...


def copy_stream(source: IO[bytes], sink: IO[bytes], advance: Advance) -> None:
    done = 0
    while chunk := source.read(MB):
        sink.write(chunk)
        advance(done := done + len(chunk))
