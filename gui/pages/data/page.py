"""The Data page."""

from pathlib import Path

from greenroom.core.client import Dataset
from greenroom.core.common.units import format_bytes, plural

from ...bridge.data_inspection import DataInspection, MappedData
from ...commands import ActionBinding, Command
from ...context import Context
from ...observe import watch
from ...widgets.basics import Button
from ...widgets.layout import column, row, stack
from ...widgets.notices import Empty
from ...widgets.sidebar_list import SidebarEntry, SidebarList
from ...wording import joined
from ..page import Page
from .detail import DatasetDetail
from .importer import Importer

_PURPOSE = (
    "Drop a file or a folder on the window to see exactly what would be learned from it. "
    "Greenroom reads CSV, TSV, JSON, JSON Lines, Excel, Parquet, Arrow and plain text, "
    "and cuts PDF, Word, HTML and Markdown documents into passages."
)


def _entry(dataset: Dataset) -> SidebarEntry:
    extent = f"{dataset.changed_rows:,} changed" if dataset.original else format_bytes(dataset.bytes)
    detail = joined(plural(dataset.records, "passage" if dataset.is_passages else "record"), extent, dataset.encoding)
    return SidebarEntry(dataset.name, detail, "accent" if dataset.original else "faint")


class DataPage(Page):
    """Opens a `Path` or a list of documents to import, a `Dataset`, `MappedData`, or "Audit" with one of those."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._last_listed: str | None = None
        self.inspection = DataInspection(context.bridge, context.store)
        self.sidebar_list = SidebarList("Datasets", _entry, lambda dataset: dataset.id, "Imported data is listed here.")
        self.sidebar_list.picked.connect(lambda: self.open(self.sidebar_list.selected))
        self.importer = Importer(context)
        self.importer.imported.connect(self.open)
        offers = (
            Button("Choose a file…", self.importer.choose_file, kind="primary"),
            Button("Choose a folder…", self.importer.choose_folder),
            Button("From the Hub…", self.importer.hub.open),
            Button("Use the sample", self.importer.add_sample),
        )
        self._empty = Empty("database", "Import your data", _PURPOSE, *offers)
        self.detail = DatasetDetail(context, self.inspection)
        self.detail.recode.connect(self.importer.recode)
        self._stack = stack(self._empty, self.detail)
        pane = self.sidebar_list.pane("Data", self.importer.button())
        self.setLayout(row(pane, (column(self.importer, (self._stack, 1), gap=0), 1), gap=0))
        ActionBinding(self, Command.IMPORT, self.importer.choose_file, "Import data…")
        watch(self, self._draw, self.inspection, context.store.datasets)

    def open(self, subject: object) -> None:
        match subject:
            case Path():
                self.importer.add(subject)
            case list():
                self.importer.add_documents(subject)
            # The listing may bring a new import, and have it opened, before the import itself answers.
            case Dataset() if subject != self.inspection.dataset:
                self.inspection.open(subject)
            case MappedData(dataset, columns):
                self.inspection.open(dataset, columns)
            case ("Audit", data):
                self.open(data)
                self.detail.show_audit()

    def _draw(self) -> None:
        datasets, shown = self.context.store.datasets.value, self.inspection.dataset
        if shown and any(dataset.id == shown.id for dataset in datasets):
            self._last_listed = shown.id
        # What is not listed may be on its way there, or be giving its place to an edit; else it was removed.
        elif (shown.id == self._last_listed and not self.detail.editing) if shown else datasets:
            self._last_listed = None
            self.inspection.open(next(iter(datasets), None))
        shown = self.inspection.dataset
        self.sidebar_list.set_rows(datasets)
        self.sidebar_list.select(shown.id if shown else None)
        self._stack.setCurrentWidget(self.detail if shown else self._empty)
