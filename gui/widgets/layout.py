"""Rows, columns and the frames that hold them."""

from typing import TypeVar

from PySide6.QtCore import QEvent, QObject, QSize, Qt
from PySide6.QtWidgets import (
    QBoxLayout,
    QDialog,
    QFrame,
    QGridLayout,
    QHBoxLayout,
    QLayout,
    QScrollArea,
    QScrollBar,
    QStackedWidget,
    QVBoxLayout,
    QWidget,
)

from ..theme import GAP, PAD

Box = TypeVar("Box", bound=QBoxLayout)
Item = QWidget | QLayout | tuple[QWidget | QLayout, int] | None
"""A widget or a layout, perhaps with its share of the spare room; None is a spring."""
Margin = int | tuple[int, int, int, int]

READING_WIDTH = 860


def _fill(box: Box, items: tuple[Item, ...], gap: int, margin: Margin) -> Box:
    box.setSpacing(gap)
    box.setContentsMargins(*((margin,) * 4 if isinstance(margin, int) else margin))
    for item in items:
        part, stretch = item if isinstance(item, tuple) else (item, 0)
        if part is None:
            box.addStretch(1)
        elif isinstance(part, QWidget):
            box.addWidget(part, stretch)
        else:
            box.addLayout(part, stretch)
    return box


def row(*items: Item, gap: int = GAP, margin: Margin = 0) -> QHBoxLayout:
    return _fill(QHBoxLayout(), items, gap, margin)


def column(*items: Item, gap: int = GAP, margin: Margin = 0) -> QVBoxLayout:
    return _fill(QVBoxLayout(), items, gap, margin)


def grid(gap: int = GAP) -> QGridLayout:
    layout = QGridLayout()
    layout.setSpacing(gap)
    layout.setContentsMargins(0, 0, 0, 0)
    return layout


def frame(layout: QLayout, kind: str = "plain") -> QFrame:
    widget = QFrame()
    widget.setProperty("kind", kind)
    widget.setLayout(layout)
    return widget


def stack(*widgets: QWidget) -> QStackedWidget:
    stacked = QStackedWidget()
    for widget in widgets:
        stacked.addWidget(widget)
    return stacked


class Card(QFrame):
    def __init__(self) -> None:
        super().__init__()
        self.setProperty("kind", "card")


def card(*items: Item, gap: int = GAP) -> QFrame:
    return frame(column(*items, gap=gap, margin=PAD), "card")


def centered(layout: QLayout, width: int = READING_WIDTH) -> QHBoxLayout:
    """Centre a layout at a limited width, which keeps lines short on a wide screen."""
    inner = frame(layout)
    inner.setMaximumWidth(width)
    return row(None, (inner, 1000), None, gap=0)


def scrolling(layout: QLayout) -> QScrollArea:
    area = QScrollArea(widgetResizable=True)
    area.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    area.setWidget(frame(layout))
    return area


class Bounded(QScrollArea):
    """A scroll area as tall as its content, up to `most` pixels."""

    def __init__(self, layout: QLayout, most: int) -> None:
        super().__init__(widgetResizable=True)
        self._layout, self._most = layout, most
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setWidget(frame(layout))

    def event(self, event: QEvent) -> bool:
        if event.type() in (QEvent.Type.Resize, QEvent.Type.LayoutRequest):
            layout = self._layout
            height = layout.heightForWidth(self.width()) if layout.hasHeightForWidth() else layout.sizeHint().height()
            self.setFixedHeight(min(height, self._most))
        return super().event(event)


class Fitted(QDialog):
    """A dialog as tall as its text needs at its minimum width. Qt would leave room to wrap at a narrower one."""

    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent)
        self.setMinimumWidth(480)

    def sizeHint(self) -> QSize:
        width = max(self.minimumWidth(), self.minimumSizeHint().width())
        return QSize(width, self.heightForWidth(width)) if self.hasHeightForWidth() else super().sizeHint()

    def event(self, event: QEvent) -> bool:
        # A window does not grow by itself for text that wraps.
        if event.type() == QEvent.Type.LayoutRequest and (height := self.heightForWidth(self.width())) > self.height():
            self.resize(self.width(), height)
        return super().event(event)


class Tail(QObject):
    """Keeps a view scrolled to its end as it grows, but leaves in peace a reader who has scrolled up."""

    def __init__(self, bar: QScrollBar) -> None:
        super().__init__(bar)
        self._bar = bar
        self.following = True
        bar.valueChanged.connect(self._scrolled)
        bar.rangeChanged.connect(self._grown)

    def _scrolled(self, position: int) -> None:
        self.following = position >= self._bar.maximum()

    def _grown(self) -> None:
        if self.following:
            self._bar.setValue(self._bar.maximum())


def clear(layout: QLayout) -> None:
    while item := layout.takeAt(0):
        if widget := item.widget():
            widget.hide()
            widget.deleteLater()
