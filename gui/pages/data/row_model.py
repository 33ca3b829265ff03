"""A dataset's rows as a table model that holds only the pages last looked at."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from PySide6.QtCore import QAbstractTableModel, QModelIndex, Qt, Signal

from greenroom.core.client import Client, RowPage, RowSummary
from greenroom.core.schema.data import RowState

from ...bridge.calls import Bridge
from ...bridge.data_inspection import MappedData
from ...widgets.table import Column, Index

PAGE_ROWS = 100
PAGES_KEPT = 40
_ROOT = QModelIndex()


@dataclass(frozen=True)
class RowFilter:
    data: MappedData
    search: str = ""
    state: RowState | None = None

    @property
    def view(self) -> object:
        """Return the part of the filter that an edit does not change."""
        dataset, columns = self.data
        return dataset.original or dataset.id, columns, self.search, self.state

    def fetch(self, client: Client, offset: int, limit: int) -> RowPage:
        dataset, columns = self.data
        return client.data_rows(dataset, map=columns, offset=offset, limit=limit, search=self.search, state=self.state)


class RowModel(QAbstractTableModel):
    """A paged table model. A row's place is its position among those that match, which is not its index."""

    arrived = Signal()
    failed = Signal(str)

    def __init__(self, bridge: Bridge, columns: Sequence[Column[RowSummary]]) -> None:
        super().__init__()
        self._bridge, self._columns = bridge, columns
        self.query: RowFilter | None = None
        self.total = 0
        self.counted = False
        """Whether `total` is this query's."""
        self.pages: dict[int, list[RowSummary]] = {}
        """The least recently wanted first."""
        self._outdated: dict[int, list[RowSummary]] = {}
        self._in_view = (0, 0)
        self._fetching = False

    def show(self, query: RowFilter | None) -> None:
        """Show a query's rows. After an edit the old rows stay until the new come, and the view keeps its place."""
        if query == self.query:
            return
        self._bridge.forget(self)
        before, self.query = self.query, query
        self.counted = self._fetching = False
        if query and before and query.view == before.view:
            self._outdated, self.pages = self.pages, {}
        else:
            self.beginResetModel()
            self.total, self.pages, self._outdated, self._in_view = 0, {}, {}, (0, 0)
            self.endResetModel()
        self.fetch()

    def look_at(self, first: int, last: int) -> None:
        self._in_view = (first, last)
        self.fetch()

    def record(self, place: int) -> RowSummary | None:
        number, offset = divmod(place, PAGE_ROWS)
        page = self.pages.get(number, self._outdated.get(number, []))
        return page[offset] if offset < len(page) else None

    def fetch(self) -> None:
        """Fetch the next missing page in view, one request at a time, so that pages dragged past are skipped."""
        if self._fetching or self.query is None:
            return
        first, last = (place // PAGE_ROWS for place in self._in_view)
        for number in (*range(first, last + 1), last + 1, first - 1):
            if number in self.pages:
                self.pages[number] = self.pages.pop(number)
            elif not self.counted or 0 <= number * PAGE_ROWS < self.total:
                self._fetching = True
                work = partial(self.query.fetch, offset=number * PAGE_ROWS, limit=PAGE_ROWS)
                self._bridge.call(work, partial(self._keep, number), self._give_up, key=self)
                return

    def _keep(self, number: int, page: RowPage) -> None:
        self.pages[number] = page.rows
        self._outdated = {old: rows for old, rows in self._outdated.items() if abs(old - number) == 1}
        if len(self.pages) > PAGES_KEPT:
            del self.pages[next(iter(self.pages))]
        self.counted = True
        self._resize(page.total)
        if page.rows:
            top = number * PAGE_ROWS
            self.dataChanged.emit(self.index(top, 0), self.index(top + len(page.rows) - 1, len(self._columns) - 1))
        self._fetching = False
        self.arrived.emit()
        self.fetch()

    def _give_up(self, message: str) -> None:
        self._fetching = False
        self.failed.emit(message)

    def _resize(self, total: int) -> None:
        if total > self.total:
            self.beginInsertRows(_ROOT, self.total, total - 1)
            self.total = total
            self.endInsertRows()
        elif total < self.total:
            self.beginRemoveRows(_ROOT, total, self.total - 1)
            self.total = total
            self.endRemoveRows()

    def rowCount(self, parent: Index = _ROOT) -> int:
        return 0 if parent.isValid() else self.total

    def columnCount(self, parent: Index = _ROOT) -> int:
        return len(self._columns)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        return self._columns[section].heading(role) if orientation == Qt.Orientation.Horizontal else None

    def data(self, index: Index, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        record = self.record(index.row())
        return None if record is None else self._columns[index.column()].cell(record, role)
