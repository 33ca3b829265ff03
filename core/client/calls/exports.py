"""The client's calls that list, import and export versions."""

import contextlib
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from ...common.errors import ConflictError, GreenroomError, InvalidInputError
from ...common.home import user_path
from ...schema.archetypes import Version
from ...schema.exports import ExportedFile, ExportFormat, VersionExport
from ..files import StrPath, absolute_model, read_adapter
from ..transport import ByteProgress, Cancel, OnProgress
from .base import Calls, archetype_path


class ExportCalls(Calls):
    def versions(self, name: str) -> list[Version]:
        """List an archetype's versions, oldest first. `provenance` gives each one's parent, data and recipe."""
        return self._transport.many(Version, "GET", archetype_path(name, "versions"))

    def import_version(
        self, name: str, adapter: StrPath, *, on_progress: OnProgress | None = None, cancel: Cancel | None = None
    ) -> Version:
        """Add a PEFT LoRA's folder as the next version. It waits for a deploy, unless it is the first."""
        path = archetype_path(name)
        config, weights = read_adapter(adapter)
        # A mistyped name should not cost an upload.
        self._transport.call("GET", path)
        body = {"config": config, "weights": self._upload(weights, on_progress, cancel).id}
        return self._transport.one(Version, "POST", f"{path}/versions", body)

    def export(
        self,
        target: str,
        out: StrPath,
        *,
        format: ExportFormat = "adapter",
        base: StrPath | None = None,
        quantize: str | None = None,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> VersionExport:
        """Write `NAME[@VERSION]` into a new or empty folder: all of it, or nothing.

        `base` is the model to merge into, for a version whose own is stored quantized. With `quantize`, such as
        `q8_0`, the `gguf` format is the whole model and not the adapter.
        """
        folder = user_path(out).absolute()
        model = base and absolute_model(str(base), remote=self._transport.remote)
        body = {"target": target, "format": format, "base": model, "quantize": quantize}
        with _filling(folder) as partial:
            made = self._transport.long(VersionExport, "/exports", body, on_progress, cancel)
            try:
                self._fetch_files(made.files, partial, on_progress, cancel)
            except BaseException:
                # Or gigabytes would stay on the engine's disk until its next start.
                for file in made.files:
                    with contextlib.suppress(GreenroomError):
                        self._transport.call("DELETE", f"/exports/{file.id}")
                raise
        return made.model_copy(update={"out": str(folder)})

    def _fetch_files(
        self, files: list[ExportedFile], folder: Path, on_progress: OnProgress | None, cancel: Cancel | None
    ) -> None:
        meter = ByteProgress("Copying the files", sum(file.bytes for file in files), on_progress, cancel)
        for file in files:
            with (folder / file.name).open("xb") as sink, self._transport.getting(f"/exports/{file.id}") as response:
                for chunk in response.iter_bytes():
                    meter.add(sink.write(chunk))


@contextlib.contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder inside `folder`, and move its files up on success. A failure leaves nothing behind."""

    def require_empty() -> None:
        if folder.exists() and (not folder.is_dir() or any(path != partial for path in folder.iterdir())):
            raise ConflictError(f"{folder} is there already, and is not an empty folder. Choose a new one.")

    # Inside, not beside: the folder may be a mount point, or the working directory.
    partial, created = folder / f".greenroom-{secrets.token_hex(4)}", []
    try:
        require_empty()
        created = [path for path in (folder, *folder.parents) if not path.exists()]
        partial.mkdir(parents=True)
        yield partial
        require_empty()
        for file in list(partial.iterdir()):
            file.rename(folder / file.name)
    except OSError as error:
        raise InvalidInputError(f"Cannot write {folder}: {error.strerror}. Choose another place.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        # Only those that are still empty.
        for path in created:
            with contextlib.suppress(OSError):
                path.rmdir()
