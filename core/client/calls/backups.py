"""The client's call for a backup."""

import os

from ...common.errors import ConflictError
from ...common.home import user_path
from ...schema.backups import SIZE_HEADER, Backup
from ..backup_files import BackupFile
from ..files import StrPath, writing
from ..transport import ByteProgress, Cancel, OnProgress
from .base import Calls


class BackupCalls(Calls):
    def backup(
        self,
        out: StrPath,
        *,
        overwrite: bool = False,
        on_progress: OnProgress | None = None,
        cancel: Cancel | None = None,
    ) -> Backup:
        """Save the engine's home as one file on this machine, without tokens or keys. `restore` puts it back."""
        path = user_path(out).absolute()
        if os.path.isdir(path):  # noqa: PTH112 - never raises
            raise ConflictError(f"{path} is a folder. Name a file, such as {path / 'greenroom-backup.zip'}.")
        if os.path.lexists(path) and not overwrite:
            raise ConflictError(f"{path} is there already. Choose another name, or say to overwrite it.")
        with writing(path, private=True) as file:
            with self._transport.getting("/backup") as response:
                meter = ByteProgress("Copying the home", int(response.headers[SIZE_HEADER]), on_progress, cancel)
                for chunk in response.iter_bytes():
                    meter.add(file.write(chunk))
            size = file.tell()
            file.flush()
            os.fsync(file.fileno())
            # Before it takes the place of an earlier backup.
            made = BackupFile(file, "What the engine sent")
            made.verify(ByteProgress("Checking the backup", made.bytes, on_progress, cancel))
            if not made.manifest.whole and os.path.lexists(path):
                raise ConflictError(
                    f"{path} may hold what the home has lost, so it is not overwritten. Choose another name. "
                    f"{made.manifest.warnings[-1]}"
                )
        return Backup(**dict(made.manifest), path=str(path), bytes=size)
