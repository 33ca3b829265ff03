"""The Dashboard."""

from functools import cached_property
from typing import TYPE_CHECKING

from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QTabWidget

from greenroom.core.client import Activity

from ...bridge.store import ACTIVITY_ROWS
from ...context import Context
from ...observe import watch
from ...theme import MARGIN, PAD, TIGHT
from ...widgets.basics import Label
from ...widgets.layout import centered, column, frame, grid, row, scrolling, stack
from ...widgets.notices import Empty
from ...widgets.table import Column, RecordTable
from ...wording import device_labels, moment
from ..page import Page
from .backends import Backends
from .device import DeviceCard
from .loaded import LoadedCard
from .work import WorkStrip

if TYPE_CHECKING:
    from .history import HistoryCard

_KINDS = {
    "load": ("arrow-circle-up", "accent"),
    "unload": ("eject", "muted"),
    "evict": ("eject", "warning"),
    "download": ("download-simple", "cache"),
    "archetype": ("users-three", "muted"),
    "run": ("graduation-cap", "job"),
    "benchmark": ("target", "adapter"),
    "deploy": ("rocket-launch", "accent"),
    "cycle": ("arrows-clockwise", "job"),
    "storage": ("archive", "muted"),
    "backend": ("hard-drives", "muted"),
    "warning": ("warning", "warning"),
}
_ACTIVITY: list[Column[Activity]] = [
    Column("", lambda a: moment(a.time), figure=lambda a: a.time, tone=lambda _: "muted"),
    Column("What happened", lambda a: a.message, icon=lambda a: _KINDS.get(a.kind, ("info", "muted")), wide=True),
]
_BACKENDS = "Other backends"
_PLOTS_AFTER_MS = 200
CARD_WIDTH = 400
# Beyond these a larger screen would only pull the readings away from their names.
CARD_HEIGHT, BOARD_WIDTH = 380, 1800


class DashboardPage(Page):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        store = context.store
        self.devices: dict[str, DeviceCard] = {}
        self.loaded, self.backends = LoadedCard(context), Backends(context)
        empty = "Loads, evictions, runs and deployments are listed here, each with its reason."
        self.activity = RecordTable("Activity", _ACTIVITY, lambda a: (a.time, a.message), empty)
        self.activity.setHeaderHidden(True)
        self.activity.setMinimumHeight(84)
        self._cut = Label(kind="small")
        self._tabs = QTabWidget()
        self._tabs.tabBar().setAccessibleName("Activity and backends")
        self._tabs.addTab(frame(column(self.activity, self._cut, gap=0, margin=(0, TIGHT, 0, 0))), "Activity")
        self._tabs.addTab(self.backends, _BACKENDS)
        below = frame(column(self._tabs, margin=(PAD, TIGHT, PAD, 8)), "card")
        self._top = grid(12)
        self._waiting = Empty("gauge", "No readings", "Memory and load appear here while the engine is running.")
        self.work = WorkStrip(context)
        board = column(self.work, (self._top, 5), (self.loaded, 4), (below, 3), gap=12, margin=MARGIN)
        self._board = scrolling(centered(board, BOARD_WIDTH))
        self._stack = stack(self._waiting, self._board)
        self.setLayout(row(self._stack))
        watch(self, self._draw, store.status, context.bridge.link)
        watch(self, self._draw_activity, store.activity)
        QTimer.singleShot(_PLOTS_AFTER_MS, self, lambda: self.history)

    def _draw_activity(self) -> None:
        entries = self.context.store.activity.value
        self.activity.set_rows(entries)
        self._cut.say(f"The newest {ACTIVITY_ROWS}." if len(entries) >= ACTIVITY_ROWS else None)

    @cached_property
    def history(self) -> "HistoryCard":
        """Build the history card once the window is on screen: importing the plots takes a third of a start."""
        from .history import HistoryCard

        card = HistoryCard(self.context.store)
        card.setMaximumHeight(CARD_HEIGHT)
        self._top.addWidget(card, 0, 1)
        return card

    def _draw(self) -> None:
        status = self.context.store.status.value
        if status:
            labels = device_labels(status.devices)
            if list(labels) != list(self.devices):
                self._arrange(labels)
            for device in status.devices:
                self.devices[device.id].set(device)
            down = sum(backend.state == "down" for backend in status.backends)
            title = f"{_BACKENDS} ({down} down)" if down else _BACKENDS
            if title != self._tabs.tabText(1):
                self._tabs.setTabText(1, title)
        coming = self.context.bridge.link.value.state in ("starting", "connected")
        self._waiting.title.setText("Starting up…" if coming else "No readings")
        self._stack.setCurrentWidget(self._board if status else self._waiting)

    def _arrange(self, labels: dict[str, str]) -> None:
        """Lay out the device cards two to a row, with the history in the next free place."""
        for old in self.devices.values():
            self._top.removeWidget(old)
            old.deleteLater()
        self._top.removeWidget(self.history)
        self.devices = {name: DeviceCard(label) for name, label in labels.items()}
        for place, card in enumerate(self.devices.values()):
            card.setMaximumHeight(CARD_HEIGHT)
            self._top.addWidget(card, *divmod(place, 2))
        lines, beside = divmod(len(labels), 2)
        self._top.addWidget(self.history, lines, beside, 1, 2 - beside)
        self._top.setColumnMinimumWidth(0, CARD_WIDTH)
        self._top.setColumnStretch(0, 1)
        self._top.setColumnStretch(1, 2 if len(labels) == 1 else 1)
