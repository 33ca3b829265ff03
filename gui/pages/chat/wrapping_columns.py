"""Widgets side by side in equal columns, which wrap where the window is too narrow for them all."""

from collections.abc import Sequence

from PySide6.QtCore import QSize
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QWidget

from ...theme import GAP
from ...widgets.layout import grid


class WrappingColumns(QWidget):
    def __init__(self, least_width: int, cells: Sequence[QWidget] = ()) -> None:
        super().__init__()
        self._least_width = least_width
        self._grid = grid()
        self._cells: Sequence[QWidget] = ()
        self.columns = 0
        self.setLayout(self._grid)
        self.set_cells(cells)

    def set_cells(self, cells: Sequence[QWidget]) -> None:
        for cell in self._cells:
            self._grid.removeWidget(cell)
        self._cells, self.columns = list(cells), 0
        self._arrange()

    def _arrange(self) -> None:
        count, room = len(self._cells), max((self.width() + GAP) // (self._least_width + GAP), 1)
        # Four become two and two, never three and one.
        rows = -(-count // room)
        columns = -(-count // rows) if count else 0
        if columns == self.columns:
            return
        self.columns = columns
        for place, cell in enumerate(self._cells):
            self._grid.removeWidget(cell)
            self._grid.addWidget(cell, *divmod(place, columns))
        for place in range(self._grid.columnCount()):
            self._grid.setColumnStretch(place, int(place < columns))

    def minimumSizeHint(self) -> QSize:
        # Or the columns of a wide window would keep it from narrowing.
        return QSize(0, super().minimumSizeHint().height())

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._arrange()
