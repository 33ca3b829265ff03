"""The list down the side of a page: a coloured dot, a title and a line of detail for each record."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

from PySide6.QtCore import QRect, QSize, Qt
from PySide6.QtGui import QPainter
from PySide6.QtWidgets import QFrame, QStyle, QStyledItemDelegate, QStyleOptionViewItem

from ..theme import MARGIN, theme
from .basics import Button, Label, line_edit
from .layout import column, frame, row
from .table import Column, Index, RecordTable

T = TypeVar("T")


class SidebarEntry(NamedTuple):
    title: str
    detail: str
    color: str | int
    tone: str = "muted"


class _Delegate(QStyledItemDelegate):
    def __init__(self, entry: Callable[[Index], SidebarEntry]) -> None:
        super().__init__()
        self._entry = entry

    def sizeHint(self, option: QStyleOptionViewItem, index: Index) -> QSize:
        return QSize(0, 50)

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: Index) -> None:
        entry, look, box = self._entry(index), theme(), option.rect.adjusted(1, 1, -1, -1)
        painter.save()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        if option.state & QStyle.StateFlag.State_Selected:
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(look.color("accent_soft" if option.state & QStyle.StateFlag.State_HasFocus else "hover"))
            painter.drawRoundedRect(box, 6, 6)
        look.icon("dot", entry.color).paint(painter, QRect(box.left() + 6, box.top() + 8, 16, 16))
        for text, size, token, top in ((entry.title, "body", "text", 7), (entry.detail, "small", entry.tone, 25)):
            line = QRect(box.left() + 27, box.top() + top, box.width() - 33, 18)
            painter.setFont(look.font(size))
            painter.setPen(look.color(token))
            shown = painter.fontMetrics().elidedText(" ".join(text.split()), Qt.TextElideMode.ElideRight, line.width())
            painter.drawText(line, Qt.AlignmentFlag.AlignVCenter, shown)
        painter.restore()


class SidebarList(RecordTable[T]):
    def __init__(self, name: str, entry: Callable[[T], SidebarEntry], key: Callable[[T], Hashable], empty: str) -> None:
        super().__init__(name, [Column(name, lambda record: "\n".join(entry(record)[:2]), wide=True)], key, empty)
        self.setProperty("kind", "list")
        self.setHeaderHidden(True)
        self._delegate = _Delegate(lambda index: entry(self.record(index)))
        self.setItemDelegate(self._delegate)

    def pane(self, title: str, *buttons: Button, corner: Button | None = None) -> QFrame:
        """Return a pane with this list under the page's title, its buttons and a filter."""
        search = line_edit(f"Filter {self.accessibleName().lower()}", "Filter")
        search.textChanged.connect(self.set_filter)
        heading = row(Label(title, "title"), None, corner, margin=(4, 0, 0, 0 if corner else 4))
        layout = column(heading, row(*buttons), search, (self, 1), margin=(12, MARGIN, 12, 12))
        pane = frame(layout, "pane")
        pane.setFixedWidth(240)
        return pane
