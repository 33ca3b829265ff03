"""The ways to bring data in, and the imports under way."""

from collections.abc import Callable
from pathlib import Path

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, Dataset
from greenroom.core.client.calls.data import HUB_PREFIX

from ...bridge.calls import BackgroundCall
from ...context import Context
from ...theme import MARGIN
from ...widgets.basics import Button, Label, line_edit
from ...widgets.dialog import Dialog
from ...widgets.files import FileDialogs
from ...widgets.layout import column, frame
from ...widgets.notices import JobRow, Notice

_HUB_PAGES = "https://huggingface.co/datasets/"


class _HubDialog(Dialog):
    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent, "Import from the Hugging Face Hub", "Import")
        self._id = line_edit("Hub id", "owner/name")
        self._id.textChanged.connect(lambda: self.submit.setEnabled(bool(self.name)))
        self.submit.setEnabled(False)
        self.fill(self._id, Label("Add :CONFIG or @SPLIT to choose a part, as in openai/gsm8k:main@test.", "small"))

    @property
    def name(self) -> str:
        return self._id.text().strip().removeprefix(_HUB_PAGES).removeprefix(HUB_PREFIX)


class Importer(QWidget):
    """Imports data and shows the imports under way. It takes no room while there is nothing to show."""

    imported = Signal(object)

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._dialogs, self.hub = FileDialogs(self, context.preferences), _HubDialog(self)
        self.hub.accepted.connect(lambda: self.add(HUB_PREFIX + self.hub.name))
        self.notice = Notice()
        self.notice.setObjectName("banner")
        self._jobs = column(gap=0)
        self.setLayout(column(self.notice, self._jobs, gap=0))

    def button(self) -> Button:
        """Return the Import button, with its menu of sources."""
        sources = {
            "A file…": self.choose_file,
            "A folder…": self.choose_folder,
            "Documents…": self.choose_documents,
            "A folder of documents…": self.choose_document_folder,
            "From the Hub…": self.hub.open,
        }
        button = Button("Import", icon="plus", tip="A file (Ctrl+O), a folder, documents, a Hub dataset or the sample")
        return button.with_menu(sources | {"The sample": self.add_sample})

    def choose_file(self) -> None:
        if path := self._dialogs.file():
            self.add(path)

    def choose_folder(self) -> None:
        if path := self._dialogs.folder():
            self.add(path)

    def choose_documents(self) -> None:
        if paths := self._dialogs.documents():
            self.add_documents(paths)

    def choose_document_folder(self) -> None:
        if path := self._dialogs.folder("Choose a folder of documents"):
            self.add_documents([path])

    def add_documents(self, paths: list[Path]) -> None:
        self._start("documents", lambda client, job: client.add_documents(paths, **job.hooks))

    def add(self, source: Path | str) -> None:
        name = source.name if isinstance(source, Path) else source.removeprefix(HUB_PREFIX)
        self._start(name, lambda client, job: client.add_dataset(source, **job.hooks))

    def recode(self, dataset: Dataset, encoding: str) -> None:
        self._start(
            f"{dataset.name} as {encoding}", lambda c, job: c.add_dataset(dataset, encoding=encoding, **job.hooks)
        )

    def add_sample(self) -> None:
        self._start("the sample", lambda client, _: client.add_sample_dataset())

    def _start(self, name: str, work: Callable[[Client, BackgroundCall], Dataset]) -> None:
        self.notice.hide()
        job = self._context.bridge.start(f"Importing {name}", work, self.imported.emit, self.notice.error)
        progress = JobRow()
        holder = frame(column(progress, margin=(MARGIN, MARGIN, MARGIN, 0)))
        self._jobs.addWidget(holder)
        progress.follow(job)
        job.changed.connect(lambda: None if job.running else holder.deleteLater())
