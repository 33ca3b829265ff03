"""Opens the object store at a URL, and turns its library's errors into messages without secrets."""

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
_VERBOSE_LOGGERS = ("adlfs", "aiobotocore", "azure", "botocore", "fsspec", "gcsfs", "paramiko", "s3fs", "urllib3")


class CheckedStore:
    """An `ObjectStore` that raises only `GreenroomError`. A library's error might quote a secret into the log."""

    def __init__(self, url: str) -> None:
        self.url = url
        for name in _VERBOSE_LOGGERS:
            logging.getLogger(name).setLevel(logging.WARNING)
        with self._guard():
            self._objects = _open(url)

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
            return self._objects.sizes(folder)

    def upload(self, source: Path, key: str, advance: Advance) -> None:
        with self._guard():
            self._objects.upload(source, key, advance)

    def download(self, key: str, target: Path, advance: Advance) -> None:
        with self._guard():
            self._objects.download(key, target, advance)

    def remove(self, keys: Sequence[str]) -> None:
        with self._guard():
            self._objects.remove(keys)

    def close(self) -> None:
        with self._guard():
            self._objects.close()


def _open(url: str) -> ObjectStore:
    if folder := as_folder(url):
        return FolderStore(Path(folder))
    if url.startswith(SCHEME):
        return VercelBlobStore(url)
    from .filesystem import FsspecStore

    return FsspecStore(url)


def without_secrets(text: str) -> str:
    """Remove the environment's and fsspec's credentials, and any URL's query, from a text."""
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
