"""The confusion matrix: a row for each expected label, and a column for each label that was given."""

from collections import Counter
from typing import Any

from PySide6.QtCore import QAbstractTableModel, QModelIndex, Qt, Signal
from PySide6.QtGui import QColor
from PySide6.QtWidgets import QHeaderView, QTableView

from greenroom.core.client import ErrorReport
from greenroom.core.common.units import plural

from ...theme import theme
from ...widgets.table import Index
from ...wording import one_line, shortened, tooltip

_Role = Qt.ItemDataRole
_ROOT = QModelIndex()
_NAMED_COLUMNS = 9
"""With more labels than this, the columns go by number."""
_NO_LABEL = "(no label)"


class _Model(QAbstractTableModel):
    def __init__(self) -> None:
        super().__init__()
        self.labels: list[str] = []
        self.columns: list[str | None] = []
        """None stands for every reply that is none of the labels."""
        self.counts = Counter[tuple[str, str | None]]()
        self._totals: dict[str, int] = {}

    def set(self, report: ErrorReport | None) -> None:
        self.beginResetModel()
        self._totals = {one.label: one.n for one in report.labels} if report else {}
        self.labels, self.counts = list(self._totals), Counter()
        wrong = Counter[str]()
        # A label that no item has gets a column too, if the version was kept to real labels.
        is_closed = bool(report and report.wrong and report.wrong[0].confidence is not None)
        for one in report.confusions if report and self.labels else ():
            self.counts[one.expected, one.got if is_closed or one.got in self._totals else None] += one.count
            wrong[one.expected] += one.count
        self.counts.update({(label, label): total - wrong[label] for label, total in self._totals.items()})
        self.columns = list(dict.fromkeys([*self.labels, *(got for _, got in self.counts)]))
        self.endResetModel()

    def pair(self, index: Index) -> tuple[str, str | None]:
        return self.labels[index.row()], self.columns[index.column()]

    def rowCount(self, parent: Index = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.labels)

    def columnCount(self, parent: Index = _ROOT) -> int:
        return 0 if parent.isValid() else len(self.columns)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = _Role.DisplayRole) -> Any:
        is_row, by_number = orientation == Qt.Orientation.Vertical, len(self.columns) > _NAMED_COLUMNS
        label = (self.labels if is_row else self.columns)[section]
        name = _NO_LABEL if label is None else one_line(label)
        if role == _Role.ToolTipRole:
            return tooltip(name)
        if role != _Role.DisplayRole:
            return None
        if is_row:
            return f"{section + 1}  " * by_number + shortened(name, 32)
        return ("?" if label is None else str(section + 1)) if by_number else shortened(name, 14)

    def data(self, index: Index, role: int = _Role.DisplayRole) -> Any:
        expected, got = pair = self.pair(index)
        count = self.counts[pair]
        match role:
            case _Role.DisplayRole:
                return f"{count:,}" if count else ""
            case _Role.TextAlignmentRole:
                return Qt.AlignmentFlag.AlignCenter
            case _Role.ToolTipRole | _Role.AccessibleTextRole:
                said = f"{plural(count, 'item')}: expected {expected}, got {_NO_LABEL if got is None else got}"
                return tooltip(said) if role == _Role.ToolTipRole else said
            case _Role.BackgroundRole if count:
                color = QColor(theme().color("accent" if expected == got else "danger"))
                color.setAlphaF(0.15 + 0.45 * count / self._totals[expected])
                return color
        return None


class ConfusionMatrix(QTableView):
    opened = Signal(str, object)
    """A cell's expected label, and the one given or None for no label."""

    def __init__(self) -> None:
        super().__init__()
        self.matrix = _Model()
        self.matrix.setParent(self)
        self.setModel(self.matrix)
        self.setAccessibleName("Confusion matrix")
        self.setAccessibleDescription("Rows are expected labels, and columns are given ones. Enter opens a cell.")
        self.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        self.setTabKeyNavigation(False)
        self.horizontalHeader().setMinimumSectionSize(34)
        self.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
        self.verticalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        self.clicked.connect(self._open)
        self.activated.connect(self._open)

    def _open(self, index: QModelIndex) -> None:
        if self.matrix.counts[pair := self.matrix.pair(index)]:
            self.opened.emit(*pair)
