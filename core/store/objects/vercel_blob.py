"""An object store on Vercel Blob. `vercel://PREFIX` is a folder in the store that the token opens."""

import importlib
import os
import posixpath
from collections.abc import Sequence
from pathlib import Path

from ...common.errors import UnavailableError
from ...common.extras import missing_extra
from ...common.units import MB
from .base import Advance

SCHEME = "vercel://"
_ONE_REQUEST = 5 * MB


class VercelBlobStore:
    def __init__(self, url: str) -> None:
        # Or the SDK reports each call to Vercel. It reads this when it is imported.
        os.environ.setdefault("VERCEL_TELEMETRY_DISABLED", "1")
        importlib.invalidate_caches()
        try:
            from vercel import blob
        except ImportError:
            raise missing_extra("Vercel Blob", "vercel") from None
        try:
            self._client = blob.BlobClient()
        except blob.BlobNoTokenProvidedError:
            raise UnavailableError(
                "Vercel Blob needs a private store's token. Set the variable BLOB_READ_WRITE_TOKEN, "
                "and restart the engine with `greenroom stop`."
            ) from None
        self._root = posixpath.join(url.removeprefix(SCHEME).strip("/"), "")
        self._urls: dict[str, str] = {}

    def sizes(self, folder: str) -> dict[str, int]:
        found = {}
        for blob in self._client.iter_objects(prefix=posixpath.join(self._root, folder, "") or None):
            key = blob.pathname.removeprefix(self._root)
            found[key], self._urls[key] = blob.size, blob.url
        return found

    def upload(self, source: Path, key: str, advance: Advance) -> None:
        in_parts = source.stat().st_size > _ONE_REQUEST
        with source.open("rb") as file:
            self._client.put(
                self._root + key,
                # When the SDK tries a single request again, it does not rewind a file.
                file if in_parts else file.read(),
                access="private",
                overwrite=True,
                multipart=in_parts,
                on_upload_progress=lambda event: advance(event.loaded),
            )

    def download(self, key: str, target: Path, advance: Advance) -> None:
        # Past the CDN, which goes on serving a blob that has been replaced.
        url = f"{self._urls[key]}?cache=0"
        self._client.download_file(url, target, access="private", progress=lambda done, _: advance(done))

    def remove(self, keys: Sequence[str]) -> None:
        if keys:
            self._client.delete([self._urls[key] for key in keys])

    def close(self) -> None:
        self._client.close()
