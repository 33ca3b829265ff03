"""The view of a dataset's rows. A table view, since a tree view lays out every row that it has."""

from PySide6.QtCore import QItemSelectionModel, QSize, Qt, Signal
from PySide6.QtGui import QKeyEvent, QPainter, QPaintEvent, QResizeEvent
from PySide6.QtWidgets import QHeaderView, QStyle, QStyledItemDelegate, QStyleOptionViewItem, QTableView

from greenroom.core.client import DataReport, Dataset, RowSummary

from ...bridge.calls import Bridge
from ...theme import theme
from ...widgets.table import Column, Index, paint_message
from .row_model import RowModel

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
