"""A sortable, filterable view of records, with at most one level of children."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from PySide6.QtCore import QAbstractItemModel, QModelIndex, QPersistentModelIndex, QPoint, QSize, Qt, Signal
from PySide6.QtGui import QPainter, QPaintEvent
from PySide6.QtWidgets import QHeaderView, QTreeView, QWidget

from ..theme import theme
from ..wording import tooltip

T = TypeVar("T")
Index = QModelIndex | QPersistentModelIndex
_ROOT = QModelIndex()
_Role = Qt.ItemDataRole


@dataclass(frozen=True)
class Column(Generic[T]):
    title: str
    text: Callable[[T], str]
    figure: Callable[[T], float | None] | None = None
    """Makes it a column of numbers: right-aligned, and sorted by this."""
    icon: Callable[[T], tuple[str, str | int] | None] | None = None
    tone: Callable[[T], str | None] | None = None
    tip: Callable[[T], str] | None = None
    wide: bool = False
    """Takes the room that the others leave."""

    def order(self, record: T) -> Any:
        return (self.figure(record) or 0) if self.figure else self.text(record).casefold()

    @property
    def alignment(self) -> Qt.AlignmentFlag:
        side = Qt.AlignmentFlag.AlignRight if self.figure else Qt.AlignmentFlag.AlignLeft
        return Qt.AlignmentFlag.AlignVCenter | side

    def heading(self, role: int) -> Any:
        if role == _Role.TextAlignmentRole:
            return self.alignment
        return self.title if role == _Role.DisplayRole else None

    def cell(self, record: T, role: int) -> Any:
        match role:
            case _Role.DisplayRole:
                return self.text(record)
            case _Role.ToolTipRole if self.tip or self.wide:
                return tooltip((self.tip or self.text)(record))
            case _Role.TextAlignmentRole:
                return self.alignment
            case _Role.FontRole if self.figure:
                return theme().font(figures=True)
            case _Role.DecorationRole if self.icon and (icon := self.icon(record)):
                return theme().icon(*icon)
            case _Role.ForegroundRole if self.tone and (tone := self.tone(record)):
                return theme().color(tone)
        return None


class _Model(QAbstractItemModel, Generic[T]):
    """A two-level item model. An index's internal id is its parent's row plus one, or 0 at the top."""

    def __init__(self, columns: Sequence[Column[T]]) -> None:
        super().__init__()
        self.columns = columns
        self.groups: list[tuple[T, Sequence[T]]] = []

    def record(self, index: Index) -> T:
        above = index.internalId()
        return self.groups[above - 1][1][index.row()] if above else self.groups[index.row()][0]

    def index(self, row: int, column: int, parent: Index = _ROOT) -> QModelIndex:
        return self.createIndex(row, column, parent.row() + 1) if 0 <= row < self.rowCount(parent) else QModelIndex()

    def parent(self, child: Index = _ROOT) -> Any:
        return self.createIndex(child.internalId() - 1, 0, 0) if child.internalId() else QModelIndex()

    def rowCount(self, parent: Index = _ROOT) -> int:
        if not parent.isValid():
            return len(self.groups)
        return 0 if parent.internalId() or parent.column() else len(self.groups[parent.row()][1])

    def columnCount(self, parent: Index = _ROOT) -> int:
        return len(self.columns)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = _Role.DisplayRole) -> Any:
        return self.columns[section].heading(role)

    def data(self, index: Index, role: int = _Role.DisplayRole) -> Any:
        return self.columns[index.column()].cell(self.record(index), role)


def paint_message(viewport: QWidget, text: str) -> None:
    """Paint a message in place of a view's rows."""
    with QPainter(viewport) as painter:
        painter.setPen(theme().color("muted"))
        flags = Qt.AlignmentFlag.AlignCenter | Qt.TextFlag.TextWordWrap
        painter.drawText(viewport.rect().adjusted(12, 0, -12, 0), flags, text)


class RecordTable(QTreeView, Generic[T]):
    picked = Signal()
    """The user moved the selection."""

    def __init__(self, name: str, columns: Sequence[Column[T]], key: Callable[[T], Hashable], empty: str = "") -> None:
        super().__init__()
        self.empty = empty
        self._key = key
        self._model = _Model(columns)
        self._model.setParent(self)
        self._groups: list[tuple[T, Sequence[T]]] = []
        self._filter = ""
        self._quiet = False
        self.setAccessibleName(name)
        self.setModel(self._model)
        self.setRootIsDecorated(False)
        self.setItemsExpandable(False)
        self.setIndentation(0)
        self.setUniformRowHeights(True)
        self.setAllColumnsShowFocus(True)
        header = self.header()
        header.setStretchLastSection(False)
        header.setSectionsMovable(False)
        header.setSectionsClickable(True)
        # Measure only the rows in view.
        header.setResizeContentsPrecision(0)
        header.setSortIndicator(-1, Qt.SortOrder.AscendingOrder)
        header.setSortIndicatorShown(True)
        header.setSortIndicatorClearable(True)
        header.sortIndicatorChanged.connect(self._arrange)
        for place, column in enumerate(columns):
            mode = QHeaderView.ResizeMode.Stretch if column.wide else QHeaderView.ResizeMode.ResizeToContents
            header.setSectionResizeMode(place, mode)
        self.selectionModel().selectionChanged.connect(self._selection_moved)

    def set_rows(self, rows: Sequence[T], children: Callable[[T], Sequence[T]] = lambda _: ()) -> None:
        self._groups = [(record, children(record)) for record in rows]
        self._arrange()

    def disable_sorting(self) -> None:
        """Keep the rows in the order given: sorting one page of many would mislead."""
        self.header().setSectionsClickable(False)
        self.header().setSortIndicatorShown(False)

    def fit_rows(self, count: int, extra: int = 4) -> None:
        self.setFixedHeight(self.header().sizeHint().height() + count * self.sizeHintForRow(0) + extra)

    def set_filter(self, text: str) -> None:
        self._filter = text.strip().casefold()
        self._arrange()

    @property
    def rows(self) -> list[T]:
        """Return the records as shown, from the top."""
        return [record for parent, children in self._model.groups for record in (parent, *children)]

    @property
    def selected(self) -> T | None:
        indexes = self.selectionModel().selectedRows()
        return self.record(indexes[0]) if indexes else None

    @property
    def selection(self) -> list[T]:
        """Return the selected records, from the top, for a table that allows several."""
        return list(map(self.record, sorted(self.selectionModel().selectedRows(), key=QModelIndex.row)))

    def record(self, index: Index) -> T:
        return self._model.record(index)

    def select(self, key: Hashable) -> None:
        """Select the row with this key, or none. It does not count as picked."""
        found = QModelIndex()
        for top, (parent, children) in enumerate(self._model.groups):
            for place, record in enumerate((parent, *children)):
                if self._key(record) == key:
                    found = self._model.index(top, 0)
                    found = self._model.index(place - 1, 0, found) if place else found
        self._quiet = True
        if not found.isValid():
            self.selectionModel().clear()
        elif not self.selectionModel().isSelected(found):
            self.setCurrentIndex(found)
        self._quiet = False

    def _selection_moved(self) -> None:
        if not self._quiet:
            self.picked.emit()

    def _arrange(self) -> None:
        model, groups, header = self._model, self._groups, self.header()
        if self._filter:
            groups = [g for g in groups if any(self._filter in c.text(g[0]).casefold() for c in model.columns)]
        if 0 <= header.sortIndicatorSection() < len(model.columns):
            order = model.columns[header.sortIndicatorSection()].order
            down = header.sortIndicatorOrder() == Qt.SortOrder.DescendingOrder
            groups = [(parent, sorted(children, key=order, reverse=down)) for parent, children in groups]
            groups.sort(key=lambda group: order(group[0]), reverse=down)
        if self._shape(groups) == self._shape(model.groups):
            # The same rows with new readings: the selection and the scroll position stay by themselves.
            model.groups = groups
            if groups:
                first, last = self._rows_in_view()
                model.dataChanged.emit(model.index(first, 0), model.index(last, len(model.columns) - 1))
            self.viewport().update()
            return
        selected, position = self.selected, self.verticalScrollBar().value()
        model.beginResetModel()
        model.groups = groups
        model.endResetModel()
        if any(children for _, children in groups):
            self.expandAll()
        if selected is not None:
            self.select(self._key(selected))
        self.verticalScrollBar().setValue(position)

    def _rows_in_view(self) -> tuple[int, int]:
        """Return the first and last visible top-level rows. Qt queries each row that is said to have changed."""
        top, bottom = (self.indexAt(QPoint(1, y)) for y in (0, self.viewport().height() - 1))
        first, last = (index.parent().row() if index.parent().isValid() else index.row() for index in (top, bottom))
        return max(first, 0), last if last >= 0 else len(self._model.groups) - 1

    def _shape(self, groups: list[tuple[T, Sequence[T]]]) -> list[list[Hashable]]:
        return [[self._key(record) for record in (parent, *children)] for parent, children in groups]

    def sizeHint(self) -> QSize:
        # Qt's own would make a page scroll for the sake of empty rows.
        return self.minimumSize()

    def paintEvent(self, event: QPaintEvent) -> None:
        super().paintEvent(event)
        if not self._model.groups:
            paint_message(self.viewport(), "Nothing matches." if self._groups else self.empty)
