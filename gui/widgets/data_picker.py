"""Picks a dataset or imports one, and which of its columns plays which role."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtCore import Signal
from PySide6.QtGui import QDragEnterEvent, QDropEvent
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, Dataset
from greenroom.core.common.units import format_bytes

from ..bridge.calls import BackgroundCall
from ..bridge.data_inspection import DataInspection, MappedData
from ..context import Context
from ..observe import watch
from ..wording import joined
from .basics import Button, Choice
from .column_mapper import ColumnMapper
from .files import FileDialogs, dropped_documents, dropped_path, holds_archetypes
from .form import captioned
from .layout import column, row
from .notices import JobRow, Notice


class DatasetPicker(QWidget):
    """Picks or imports a dataset. `unset` is the label for picking none."""

    changed = Signal()

    def __init__(self, context: Context, title: str, unset: str, *extra: Button) -> None:
        super().__init__()
        self._context, self._unset = context, unset
        self.dataset: Dataset | None = None
        self._import: BackgroundCall | None = None
        self._recent = Choice(title)
        self._recent.activated.connect(lambda: self.choose_id(self._recent.value))
        self._job, self._notice = JobRow(), Notice()
        self._layout = column(
            captioned(title, row((self._recent, 1), self._browse_button(), *extra)), self._job, self._notice
        )
        self.setLayout(self._layout)
        self.setAcceptDrops(True)
        watch(self, self._offer, context.store.datasets)

    def _browse_button(self) -> Button:
        return Button("Choose a file…", self._browse, icon="folder-open")

    def _suits(self, dataset: Dataset) -> bool:
        return True

    @property
    def importing(self) -> bool:
        return self._job.busy

    def add_file(self, path: Path) -> None:
        self.add(path.name, lambda client, job: client.add_dataset(path, **job.hooks))

    def add_documents(self, paths: list[Path]) -> None:
        self.add("documents", lambda client, job: client.add_documents(paths, **job.hooks))

    def add(
        self, name: str, work: Callable[[Client, BackgroundCall], Dataset], columns: dict[str, str] | None = None
    ) -> None:
        # The earlier file must not be used by mistake while this one is on its way, or if it is refused.
        self.choose(None)
        arrived = partial(self.choose, columns=columns)
        self._import = self._context.bridge.start(f"Importing {name}", work, arrived, self._notice.error, key=self)
        self._job.follow(self._import)
        self._import.changed.connect(self._import_moved)
        self.changed.emit()

    def choose(self, dataset: Dataset | None, columns: dict[str, str] | None = None) -> None:
        self._context.bridge.abandon(self._import, self)
        self.dataset = dataset
        self._notice.hide()
        self._offer()
        self._chosen(columns)

    def choose_id(self, dataset: str | None, columns: dict[str, str] | None = None) -> None:
        listed = next((item for item in self._context.store.datasets.value if item.id == dataset), None)
        if dataset and not listed:
            # Removed or edited since, but kept for the run or benchmark that names it.
            self.add("the earlier data", lambda client, _: client.dataset(dataset), columns)
        else:
            self.choose(listed, columns)

    def _chosen(self, columns: dict[str, str] | None) -> None:
        self.changed.emit()

    def _import_moved(self) -> None:
        if not self.importing:
            self.changed.emit()

    def _offer(self) -> None:
        known = {
            item.id: item for item in (*self._context.store.datasets.value, self.dataset) if item and self._suits(item)
        }
        options = [(joined(item.label, format_bytes(item.bytes)), item.id) for item in known.values()]
        self._recent.offer([(self._unset, None), *options])
        self._recent.choose(self.dataset.id if self.dataset else None)

    def _browse(self) -> None:
        if path := FileDialogs(self, self._context.preferences).file():
            self.add_file(path)

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        path = dropped_path(event)
        event.setAccepted(not holds_archetypes(path) if path else bool(dropped_documents(event)))

    def dropEvent(self, event: QDropEvent) -> None:
        if path := dropped_path(event):
            self.add_file(path)
        elif documents := dropped_documents(event):
            self.add_documents(documents)


class DocumentPicker(DatasetPicker):
    """Picks documents that have been imported, or imports some. Plain text is cut into passages too."""

    def __init__(self, context: Context) -> None:
        super().__init__(context, "Documents to read", "Pick or drop PDF, Word, HTML, Markdown or text")

    def _browse_button(self) -> Button:
        sources = {"Files…": self._browse, "A folder…": self._browse_folder}
        return Button("Choose", icon="folder-open", tip="Documents, or a folder of them").with_menu(sources)

    def _browse(self) -> None:
        if paths := FileDialogs(self, self._context.preferences).documents():
            self.add_documents(paths)

    def _browse_folder(self) -> None:
        if path := FileDialogs(self, self._context.preferences).folder("Choose a folder of documents"):
            self.add_documents([path])

    def _suits(self, dataset: Dataset) -> bool:
        return dataset.is_passages

    def add_file(self, path: Path) -> None:
        self.add_documents([path])


class DataPicker(DatasetPicker):
    """Picks a dataset and its column map."""

    def __init__(
        self,
        context: Context,
        *extra: Button,
        title: str = "Data",
        unset: str = "Pick a dataset, or drop a file or folder here",
        prompts_suffice: bool = False,
    ) -> None:
        super().__init__(context, title, unset, *extra)
        self.inspection = DataInspection(context.bridge, context.store)
        self.inspection.changed.connect(self.changed)
        self._layout.addWidget(ColumnMapper(self.inspection, prompts_suffice=prompts_suffice))

    @property
    def ready(self) -> MappedData | None:
        return self.inspection.data if self.inspection.confirmed else None

    @property
    def obstacle(self) -> str | None:
        """Return why the picked data is not ready, if it is not."""
        if self.importing:
            return "Waiting for the import…"
        if self.ready or not self.dataset:
            return None
        if not (self.inspection.columns or self.inspection.confirmed):
            return "Choose the columns first."
        if self.inspection.problem:
            return "Choose other columns, or other data."
        return "Waiting for the data to be read…" if self.inspection.confirmed else "Confirm the columns first."

    def obstacle_to_prompts(self, noun: str) -> str | None:
        """Return the obstacle for work that needs only prompts. Inspection may have failed just for lack of replies."""
        if not self.dataset:
            return self.obstacle or f"Choose a file of {noun}."
        return None if self.inspection.confirmed and self.inspection.problem else self.obstacle

    def _chosen(self, columns: dict[str, str] | None) -> None:
        self.inspection.open(self.dataset, columns)
