"""The table of a dataset's rows, and its paged model. A tree view would lay out every row that it has."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from PySide6.QtCore import QAbstractTableModel, QItemSelectionModel, QModelIndex, QSize, Qt, Signal
from PySide6.QtGui import QKeyEvent, QPainter, QPaintEvent, QResizeEvent
from PySide6.QtWidgets import QHeaderView, QStyle, QStyledItemDelegate, QStyleOptionViewItem, QTableView

from greenroom.core.client import Client, DataReport, Dataset, RowPage, RowSummary
from greenroom.core.schema.data import RowState

from ...bridge.calls import Bridge
from ...bridge.data_inspection import MappedData
from ...theme import theme
from ...widgets.table import Column, Index, paint_message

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


ROW_HEIGHT = 26
_INSET = 9
_TONES = {"edited": "accent", "excluded": "muted", "skipped": "warning"}
_ROW, _STATE, _PROMPT, _REPLY, _REWARD = range(5)


def _state(row: RowSummary) -> str:
    return row.state if row.state != "usable" else "held out" if row.held_out else ""


def _reply(row: RowSummary) -> str:
    return row.reason or "" if row.state == "skipped" else row.reply


_COLUMNS: list[Column[RowSummary]] = [
    Column("Row", lambda r: f"{r.row:,}", figure=lambda r: r.row, tone=lambda _: "muted"),
    Column("State", _state, tone=lambda r: _TONES.get(r.state)),
    Column("Prompt or text", lambda r: r.prompt, tone=lambda r: "muted" if r.reason else None, wide=True),
    Column("Reply, or why skipped", _reply, tone=lambda r: _TONES[r.state] if r.reason else None, wide=True),
    Column("Reward", lambda r: "" if r.reward is None else f"{r.reward:.4g}", figure=lambda r: r.reward),
]


class _Delegate(QStyledItemDelegate):
    """Paints a cell with one model call, where Qt's own delegate would ask for seven roles."""

    def __init__(self, model: RowModel) -> None:
        super().__init__(model)
        self._model = model
        self._fonts = (theme().font(), theme().font(figures=True))

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: Index) -> None:
        record, column, look = self._model.record(index.row()), _COLUMNS[index.column()], theme()
        state, box = option.state, option.rect
        if state & QStyle.StateFlag.State_Selected:
            painter.fillRect(box, look.color("accent_soft" if state & QStyle.StateFlag.State_Active else "track"))
        if record is None:
            painter.fillRect(box.adjusted(_INSET, 10, -_INSET, -10), look.color("track"))
        elif text := column.text(record):
            box = box.adjusted(_INSET, 0, -_INSET, 0)
            painter.setFont(self._fonts[column.figure is not None])
            painter.setPen(look.color((column.tone and column.tone(record)) or "text"))
            shown = painter.fontMetrics().elidedText(text, Qt.TextElideMode.ElideRight, box.width())
            painter.drawText(box, column.alignment | Qt.TextFlag.TextSingleLine, shown)


class RowTable(QTableView):
    opened = Signal()
    """A double click, or Return."""
    struck = Signal()
    """The Delete key."""

    def __init__(self, bridge: Bridge) -> None:
        super().__init__()
        self.rows = RowModel(bridge, _COLUMNS)
        self.rows.setParent(self)
        self.setModel(self.rows)
        self.setItemDelegate(_Delegate(self.rows))
        self.setAccessibleName("Rows")
        self.setSelectionBehavior(QTableView.SelectionBehavior.SelectRows)
        self.setShowGrid(False)
        self.setTabKeyNavigation(False)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setMinimumHeight(4 * ROW_HEIGHT)
        side, header = self.verticalHeader(), self.horizontalHeader()
        side.hide()
        side.setMinimumSectionSize(ROW_HEIGHT)
        side.setDefaultSectionSize(ROW_HEIGHT)
        header.setSectionsClickable(False)
        # A header that shares the selection walks all of it on every paint.
        header.setSelectionModel(QItemSelectionModel(self.rows, self))
        for place, column in enumerate(_COLUMNS):
            mode = QHeaderView.ResizeMode.Stretch if column.wide else QHeaderView.ResizeMode.Fixed
            header.setSectionResizeMode(place, mode)
        self.doubleClicked.connect(self.opened)
        self.verticalScrollBar().valueChanged.connect(self._look)
        self.rows.arrived.connect(self.viewport().update)
        self.rows.modelReset.connect(self.scrollToTop)

    def fit_to(self, dataset: Dataset, report: DataReport) -> None:
        """Fix the column widths for a dataset. Measuring the cells would make them jump as pages come."""
        for place, widest in ((_ROW, f"{max(dataset.records, 999):,}0"), (_STATE, "excluded "), (_REWARD, "-0.00000")):
            self.setColumnWidth(place, self.fontMetrics().horizontalAdvance(widest.replace("1", "0")) + 2 * _INSET)
        self.setColumnHidden(_STATE, not (report.skipped_rows or report.held_out_rows or dataset.original))
        self.setColumnHidden(_REPLY, report.kind in ("text", "prompts") and not report.skipped_rows)
        self.setColumnHidden(_REWARD, report.kind != "scored")

    @property
    def selection(self) -> list[range]:
        """Return the selected places as ranges: there may be a million."""
        parts = self.selectionModel().selection()
        return [range(parts.at(at).top(), parts.at(at).bottom() + 1) for at in range(parts.count())]

    def _look(self) -> None:
        first = max(self.rowAt(0), 0)
        self.rows.look_at(first, first + self.viewport().height() // ROW_HEIGHT)

    def sizeHint(self) -> QSize:
        return self.minimumSize()

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._look()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter, Qt.Key.Key_F2):
            self.opened.emit()
        elif event.key() in (Qt.Key.Key_Delete, Qt.Key.Key_Backspace):
            self.struck.emit()
        elif event.key() in (Qt.Key.Key_Home, Qt.Key.Key_End) and not event.modifiers():
            self.selectRow(0 if event.key() == Qt.Key.Key_Home else self.rows.total - 1)
        else:
            super().keyPressEvent(event)

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if self.rows.query is None:
            paint_message(self.viewport(), "The rows appear here once the data has been read.")
        elif not self.rows.total:
            paint_message(self.viewport(), "Nothing matches." if self.rows.counted else "Looking…")
