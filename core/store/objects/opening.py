"""From a URL to its place, with its library's failures made fit to show."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...common.errors import GreenroomError, UnavailableError
from ...schema.storage import as_folder
from .base import Advance, ObjectStore
from .folder import FolderStore
from .vercel_blob import SCHEME, VercelBlobStore

_SECRET = re.compile(r"key|secret|token|passw|credential|connection_string", re.IGNORECASE)
_SHORTEST_SECRET = 4
# At the debug level these log their options and their signed headers.
_TALKATIVE = ("adlfs", "aiobotocore", "azure", "botocore", "fsspec", "gcsfs", "paramiko", "s3fs", "urllib3")


class CheckedStore:
    """A `ObjectStore` that raises only `GreenroomError`: a library's own would be logged, with whatever it quotes."""

    def __init__(self, url: str) -> None:
        self.url = url
        for name in _TALKATIVE:
            logging.getLogger(name).setLevel(logging.WARNING)
        with self._guard():
            self._place = _open(url)

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except GreenroomError:
            raise
        except Exception as error:
            cause = without_secrets(f"{type(error).__name__}: {error}")[:400].rstrip(".")
            fix = (
                "Check that the folder can be written, and that its disk and the home's have room."
                if as_folder(self.url)
                else "Check the URL, the network and the credentials. The engine reads its environment once: "
                "after changing that, run `greenroom stop`."
            )
            raise UnavailableError(f"The storage at {self.url} failed ({cause}). {fix}") from None

    def sizes(self, folder: str) -> dict[str, int]:
        with self._guard():
            return self._place.sizes(folder)

    def upload(self, source: Path, key: str, advance: Advance) -> None:
        with self._guard():
            self._place.upload(source, key, advance)

    def download(self, key: str, target: Path, advance: Advance) -> None:
        with self._guard():
            self._place.download(key, target, advance)

    def remove(self, keys: Sequence[str]) -> None:
        with self._guard():
            self._place.remove(keys)

    def close(self) -> None:
        with self._guard():
            self._place.close()


def _open(url: str) -> ObjectStore:
    if folder := as_folder(url):
        return FolderStore(Path(folder))
    if url.startswith(SCHEME):
        return VercelBlobStore(url)
    from .filesystem import FsspecStore

    return FsspecStore(url)


def without_secrets(text: str) -> str:
    """Less the credentials of the environment and of fsspec's configuration, and any URL's query."""
    configured = getattr(sys.modules.get("fsspec.config"), "conf", {})
    for secret in sorted({*_secrets(os.environ), *_secrets(configured)}, key=len, reverse=True):
        text = text.replace(secret, "***")
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text)


def _secrets(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif _SECRET.search(name) and len(str(value).strip()) >= _SHORTEST_SECRET:
            yield str(value).strip()
