"""File dialogs that remember their folder, dropped paths, and the notice for a written file."""

import re
from pathlib import Path

from PySide6.QtCore import QMimeData, QSettings
from PySide6.QtGui import QDropEvent
from PySide6.QtWidgets import QFileDialog, QWidget

from greenroom.core.common.units import plural
from greenroom.core.schema.chat import Written
from greenroom.core.schema.data import DOCUMENT_SUFFIXES, SUFFIXES

from .notices import Notice

DATA_FILES = f"Data ({' '.join(f'*{suffix}' for suffix in (*SUFFIXES, *DOCUMENT_SUFFIXES, '.gz'))})"
_DOCUMENTS = (*DOCUMENT_SUFFIXES, ".txt")
ARCHETYPE_FILES = "Archetypes (*.npc *.toml)"


def dropped_path(event: QDropEvent) -> Path | None:
    urls = event.mimeData().urls()
    return Path(urls[0].toLocalFile()) if len(urls) == 1 and urls[0].isLocalFile() else None


def local_paths(data: QMimeData) -> list[Path]:
    return [Path(url.toLocalFile()) for url in data.urls() if url.isLocalFile()]


def dropped_documents(event: QDropEvent) -> list[Path]:
    """Return the paths if several were dropped, with a document among them. The import names any that is not one."""
    paths = local_paths(event.mimeData())
    return paths if len(paths) > 1 and any(path.suffix.lower() in _DOCUMENTS for path in paths) else []


def holds_archetypes(path: Path) -> bool:
    return path.suffix.lower() in (".npc", ".toml")


def file_stem(title: str, otherwise: str) -> str:
    return re.sub(r"[^\w-]+", "-", title[:40]).strip("-") or otherwise


def tell_written(notice: Notice, noun: str, path: Path, made: Written) -> None:
    notice.report(f"Wrote {plural(made.rows, noun)} to {path}.", made.warnings)


class FileDialogs:
    """Opens file dialogs. Each method returns None if the user cancels."""

    def __init__(self, parent: QWidget, preferences: QSettings) -> None:
        self._parent, self._preferences = parent, preferences

    @property
    def _start(self) -> str:
        return str(self._preferences.value("data_folder", str(Path.home())))

    def _remember(self, path: str) -> Path | None:
        if path:
            self._preferences.setValue("data_folder", str(Path(path).parent))
        return Path(path) if path else None

    def file(self, title: str = "Choose a data file", kinds: str = DATA_FILES) -> Path | None:
        chosen, _ = QFileDialog.getOpenFileName(self._parent, title, self._start, f"{kinds};;All files (*)")
        return self._remember(chosen)

    def documents(self) -> list[Path] | None:
        kinds = f"Documents ({' '.join(f'*{suffix}' for suffix in _DOCUMENTS)});;All files (*)"
        return self.files("Choose documents", kinds)

    def files(self, title: str, kinds: str = "All files (*)") -> list[Path] | None:
        chosen, _ = QFileDialog.getOpenFileNames(self._parent, title, self._start, kinds)
        return list(map(Path, chosen)) if chosen and self._remember(chosen[0]) else None

    def folder(self, title: str = "Choose a folder of data files") -> Path | None:
        chosen = QFileDialog.getExistingDirectory(self._parent, title, self._start)
        return self._remember(chosen)

    def new_file(self, title: str, name: str) -> Path | None:
        suggested = Path(self._start, name)
        chosen, _ = QFileDialog.getSaveFileName(self._parent, title, str(suggested), f"*{suggested.suffix}")
        return self._remember(chosen)
