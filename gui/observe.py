"""Values that say when they change, and widgets that redraw from them only while in view."""

import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from PySide6.QtCore import QEvent, QObject, QTimer, Signal
from PySide6.QtWidgets import QWidget

T = TypeVar("T")


class Observable(QObject):
    changed = Signal()


class Value(Observable, Generic[T]):
    def __init__(self, value: T) -> None:
        super().__init__()
        self.value = value

    def set(self, value: T) -> None:
        self.value = value
        self.changed.emit()


class _Watcher(QObject):
    def __init__(self, widget: QWidget, draw: Callable[[], object], pause_ms: int, rest: int) -> None:
        super().__init__(widget)
        self._widget, self._draw, self._stale = widget, draw, True
        self._pause_ms, self._rest = pause_ms, rest
        self._timer = debounce(self, pause_ms, self._catch_up)
        widget.installEventFilter(self)

    def invalidate(self) -> None:
        self._stale = True
        if self._widget.isVisible() and not self._widget.window().isMinimized() and not self._timer.isActive():
            self._timer.start()

    def hurry(self) -> None:
        self.invalidate()
        if self._timer.isActive():
            self._timer.start(0)

    def _catch_up(self) -> None:
        if self._stale:
            self._stale, began = False, time.thread_time()
            self._draw()
            self._timer.setInterval(max(self._pause_ms, round((time.thread_time() - began) * 1000 * self._rest)))

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Show:
            self._catch_up()
        return False


def watch(
    widget: QWidget,
    draw: Callable[[], object],
    *sources: Observable,
    pause_ms: int = 0,
    rest: int = 0,
    at_once: Iterable[Observable] = (),
) -> None:
    """Call `draw` when `widget` is shown and after `sources` change. Changes within `pause_ms` share one call.

    The pause is also at least `rest` times as long as the last call took. Sources in `at_once` cut it short.
    """
    watcher = _Watcher(widget, draw, pause_ms, rest)
    for source in sources:
        source.changed.connect(watcher.invalidate)
    for source in at_once:
        source.changed.connect(watcher.hurry)


def debounce(owner: QObject, delay_ms: int, action: Callable[[], object]) -> QTimer:
    """Return a timer that calls `action` once, `delay_ms` after it was last started."""
    timer = QTimer(owner, singleShot=True, interval=delay_ms)
    timer.timeout.connect(action)
    return timer
