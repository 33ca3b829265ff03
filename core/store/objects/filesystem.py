"""An object store at any fsspec URL, such as s3://."""

import contextlib
import importlib
import posixpath
import threading
from collections.abc import Sequence
from pathlib import Path

import fsspec

from ...common.errors import InvalidInputError, UnavailableError, did_you_mean
from ...common.extras import missing_extra
from .base import Advance, copy_stream


class FsspecStore:
    def __init__(self, url: str) -> None:
        protocol, _, path = url.rpartition("::")[2].partition("://")
        self._is_s3 = protocol in ("s3", "s3a")
        if protocol not in (known := [*fsspec.available_protocols(), *fsspec.registry]):
            hint = did_you_mean(protocol, [*known, "vercel"]) or " Give a folder, s3://, vercel:// or an fsspec URL."
            raise InvalidInputError(f"No storage is known by the name {protocol[:40]!r}.{hint}")
        if self._is_s3 and not path.strip("/"):
            raise InvalidInputError("Name a bucket, as in s3://bucket/greenroom.")
        # The library may have been installed since the engine started.
        importlib.invalidate_caches()
        try:
            # fsspec would keep a connection for each thread that has asked, except to S3 and its kin.
            self._files, self._root = fsspec.url_to_fs(url, **({} if self._is_s3 else {"skip_instance_cache": True}))
        except ImportError as error:
            if self._is_s3:
                # Each s3fs goes with one fsspec.
                raise missing_extra("S3", "s3", f"s3fs=={fsspec.__version__}") from None
            raise UnavailableError(f"{protocol}:// needs a library in the engine's Python. {error}") from None
        # A listing reads its manifests from several threads, which one FTP or SFTP connection cannot serve.
        self._lock = contextlib.nullcontext() if self._files.async_impl else threading.Lock()

    def _path(self, key: str) -> str:
        return posixpath.join(self._root, key)

    def sizes(self, folder: str) -> dict[str, int]:
        # Other homes write there too.
        self._files.invalidate_cache()
        try:
            found = self._files.find(self._path(folder), detail=True)
        except FileNotFoundError:
            return {}
        start = self._path("").lstrip("/")
        return {path.lstrip("/").removeprefix(start): int(facts["size"] or 0) for path, facts in found.items()}

    def upload(self, source: Path, key: str, advance: Advance) -> None:
        # S3 has no folders, and s3fs would make a bucket out of a mistyped name.
        if not self._is_s3:
            self._files.makedirs(posixpath.dirname(self._path(key)), exist_ok=True)
        with source.open("rb") as file, self._files.open(self._path(key), "wb") as sink:
            copy_stream(file, sink, advance)

    def download(self, key: str, target: Path, advance: Advance) -> None:
        with self._lock, self._files.open(self._path(key), "rb") as file, target.open("wb") as sink:
            copy_stream(file, sink, advance)

    def remove(self, keys: Sequence[str]) -> None:
        for key in keys:
            with contextlib.suppress(FileNotFoundError):
                self._files.rm_file(self._path(key))

    def close(self) -> None:
        """Do nothing: fsspec closes a connection when its object is collected."""
