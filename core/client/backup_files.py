"""Reads a backup archive, checking its manifest and checksums before anything in it is trusted."""

import contextlib
import hashlib
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..common.errors import ConflictError, DamagedError
from ..common.units import MB
from ..schema.backups import DATABASE, MANIFEST, BackupManifest, belongs_in_backup, newest_format
from .transport import ByteProgress

_LARGEST_MANIFEST = 256 * MB


class BackupFile:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self._name = name
        with self._reading():
            self._archive = zipfile.ZipFile(file)
            names = self._archive.namelist()
            if MANIFEST not in names or self._archive.getinfo(MANIFEST).file_size > _LARGEST_MANIFEST:
                raise self.damaged(f"it has no {MANIFEST}")
            self.manifest = BackupManifest.model_validate_json(self._archive.read(MANIFEST))
        names.remove(MANIFEST)
        if sorted(names) != sorted(self.manifest.sha256):
            raise self.damaged("its files are not those that it lists")
        self.bytes = sum(self._archive.getinfo(name).file_size for name in names)

    def damaged(self, why: str) -> DamagedError:
        return DamagedError(f"{self._name} is damaged, or is not a backup of Greenroom's: {why}. Use another copy.")

    def require_format(self, found: int) -> None:
        if found > newest_format():
            raise ConflictError(
                f"{self._name} has format {found}, and this Greenroom reads up to {newest_format()}. Upgrade Greenroom."
            )

    def require_restorable(self) -> None:
        # First, as a later release may keep more kinds of file.
        self.require_format(self.manifest.format)
        for name in self.manifest.sha256:
            if not belongs_in_backup(name):
                raise self.damaged(f"{name[:200]!r} is not a place in a home")
        if DATABASE not in self.manifest.sha256:
            raise self.damaged("it has no database")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        # RuntimeError is zipfile's for a password or an unknown compression.
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
            raise self.damaged(str(error).rstrip(".") or "it ends too soon") from None
        except ValueError:
            raise self.damaged("its list of files cannot be read") from None

    def _pieces(self, name: str, meter: ByteProgress) -> Iterator[bytes]:
        digest = hashlib.sha256()
        with self._reading(), self._archive.open(name) as member:
            while piece := member.read(MB):
                digest.update(piece)
                yield piece
                meter.add(len(piece))
        if digest.hexdigest() != self.manifest.sha256[name]:
            raise self.damaged(f"{name} does not match its checksum")

    def verify(self, meter: ByteProgress) -> None:
        for name in self.manifest.sha256:
            for _ in self._pieces(name, meter):
                pass

    def unpack(self, folder: Path, meter: ByteProgress) -> None:
        """Extract every member as a plain file, so that no link can lead out of the folder."""
        self.require_restorable()
        for name in self.manifest.sha256:
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.writelines(self._pieces(name, meter))
                file.flush()
                os.fsync(file.fileno())
