"""Picks a data file, and which of its columns plays which role."""

from collections.abc import Callable
from pathlib import Path

from PySide6.QtCore import Signal
from PySide6.QtGui import QDragEnterEvent, QDropEvent
from PySide6.QtWidgets import QFileDialog, QWidget

from greenroom.core.client import Client, Dataset
from greenroom.core.schema.data import ROLES
from greenroom.core.schema.units import format_bytes

from ..context import Context
from ..observe import watch
from ..wording import joined
from .basics import Button, Choice, Label
from .form import captioned
from .layout import column, frame, row
from .notices import Notice


def dropped_file(event: QDropEvent) -> Path | None:
    urls = event.mimeData().urls()
    return Path(urls[0].toLocalFile()) if len(urls) == 1 and urls[0].isLocalFile() else None


class DataPicker(QWidget):
    changed = Signal()

    def __init__(self, context: Context, *extra: Button) -> None:
        super().__init__()
        self._context = context
        self.dataset: Dataset | None = None
        self._recent = Choice("Data file")
        self._recent.activated.connect(self._pick_recent)
        self._roles = {role: Choice(f"{role.capitalize()} column") for role in ROLES}
        for choice in self._roles.values():
            choice.activated.connect(self.changed)
        self._mapping = frame(row(*(captioned(choice.accessibleName(), choice) for choice in self._roles.values())))
        self._reading, self._notice = Label(kind="small"), Notice()
        browse = Button("Choose a file…", self._browse, icon="folder-open")
        source = captioned("Data", row((self._recent, 1), browse, *extra))
        self.setLayout(column(source, self._reading, self._notice, self._mapping))
        self._reading.hide()
        self._mapping.hide()
        self.setAcceptDrops(True)
        watch(self, self._offer, context.store.datasets)

    @property
    def columns(self) -> dict[str, str]:
        return {role: choice.value for role, choice in self._roles.items() if choice.value is not None}

    def add_file(self, path: Path) -> None:
        self.add(path.name, lambda client: client.add_dataset(path))

    def add(self, name: str, work: Callable[[Client], Dataset]) -> None:
        # The earlier file must not be used by mistake while this one is on its way, or if it is refused.
        self.choose(None)
        self._reading.say(f"Reading {name}…")
        self._context.bridge.call(work, self.choose, self._refused, key=self)

    def choose(self, dataset: Dataset | None, columns: dict[str, str] | None = None) -> None:
        self._context.bridge.forget(self)
        self.dataset = dataset
        self._reading.hide()
        self._notice.hide()
        self._mapping.setVisible(dataset is not None)
        if dataset:
            for role, choice in self._roles.items():
                choice.offer([("none", None), *((name, name) for name in dataset.columns)])
                choice.choose((columns or dataset.guess).get(role))
        self._offer()
        self.changed.emit()

    def choose_id(self, dataset: str | None, columns: dict[str, str] | None = None) -> None:
        self.choose(next((item for item in self._context.store.datasets.value if item.id == dataset), None), columns)

    def _refused(self, message: str) -> None:
        self._reading.hide()
        self._notice.error(message)

    def _offer(self) -> None:
        known = {item.id: item for item in (*self._context.store.datasets.value, self.dataset) if item}
        prompt = "Pick a recent file, or drop one here" if known else "Drop a CSV or JSONL file here"
        options = [(joined(item.name, format_bytes(item.bytes)), item.id) for item in known.values()]
        self._recent.offer([(prompt, None), *options])
        self._recent.choose(self.dataset.id if self.dataset else None)

    def _pick_recent(self) -> None:
        self.choose_id(self._recent.value)

    def _browse(self) -> None:
        preferences = self._context.preferences
        folder = str(preferences.value("data_folder", str(Path.home())))
        kinds = "Data (*.csv *.jsonl);;All files (*)"
        path, _ = QFileDialog.getOpenFileName(self, "Choose a data file", folder, kinds)
        if path:
            preferences.setValue("data_folder", str(Path(path).parent))
            self.add_file(Path(path))

    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        event.setAccepted(dropped_file(event) is not None)

    def dropEvent(self, event: QDropEvent) -> None:
        if path := dropped_file(event):
            self.add_file(path)
