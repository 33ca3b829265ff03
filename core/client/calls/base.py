"""The base class of the client's calls: it holds the transport, and uploads and downloads files."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ...common.errors import CancelledError
from ...common.operation import Progress
from ...schema.chat import Written
from ...schema.data import Upload
from ...schema.names import clean_name
from ..files import StrPath, label, open_file, sink_for
from ..transport import Cancel, OnProgress, Transport


class Calls:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def _upload(self, path: StrPath, on_progress: OnProgress | None = None, cancel: Cancel | None = None) -> Upload:
        def chunks(file: BinaryIO) -> Iterator[bytes]:
            sent, size = 0, os.fstat(file.fileno()).st_size
            while chunk := file.read(1 << 20):
                if cancel and cancel.cancelled:
                    raise CancelledError("Cancelled.")
                if on_progress and sent:
                    on_progress(Progress(message=f"Copying {label(Path(path).name)}", done=sent, total=size))
                sent += len(chunk)
                yield chunk

        with open_file(path) as file:
            return Upload.model_validate(self._transport.call("POST", "/uploads", content=chunks(file)))

    def _write(
        self, path: str, body: Any, out: StrPath | BinaryIO, on_progress: OnProgress | None, cancel: Cancel | None
    ) -> Written:
        with sink_for(out) as sink:
            made = self._transport.long(Written, path, body, on_progress, cancel)
            self._transport.download(f"/exports/{made.id}", sink)
        return made


def archetype_path(name: str, *rest: str) -> str:
    return "/".join(["/archetypes", clean_name(name), *rest])
