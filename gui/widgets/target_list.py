"""Ticks the archetypes, or their versions, that answer a batch."""

from collections.abc import Iterable

from PySide6.QtCore import QSignalBlocker, Qt, Signal
from PySide6.QtWidgets import QListWidget, QListWidgetItem, QWidget

from greenroom.core.schema.names import BASE

from ..bridge.store import WindowState
from ..observe import watch
from ..theme import TIGHT, theme
from ..wording import joined, live_label
from .basics import Button, Label, check_box
from .layout import column, row

_TARGET = Qt.ItemDataRole.UserRole


class TargetList(QWidget):
    changed = Signal()

    def __init__(self, store: WindowState) -> None:
        super().__init__()
        self._store = store
        self._ticked: set[str] = set()
        self.list = QListWidget()
        self.list.setAccessibleName("Who answers")
        self.list.setProperty("kind", "ticks")
        self.list.setFixedHeight(176)
        self.list.itemChanged.connect(self._tick)
        self._versions = check_box("Show every version")
        self._versions.toggled.connect(self._draw)
        everyone = Button("All", lambda: self.choose(found.name for found in store.archetypes.value), kind="quiet")
        none = Button("None", lambda: self.choose(()), kind="quiet")
        heading = row(Label("Who answers", "small"), None, self._versions, everyone, none)
        self.setLayout(column(heading, self.list, gap=TIGHT))
        watch(self, self._draw, store.archetypes, theme())

    @property
    def value(self) -> list[str]:
        """Return the ticked targets, in the order listed."""
        targets = (self.list.item(place).data(_TARGET) for place in range(self.list.count()))
        return [target for target in targets if target in self._ticked]

    def choose(self, targets: Iterable[str]) -> None:
        self._ticked = set(targets)
        self._draw()

    def _tick(self, item: QListWidgetItem) -> None:
        if item.checkState() == Qt.CheckState.Checked:
            self._ticked.add(item.data(_TARGET))
        else:
            self._ticked.discard(item.data(_TARGET))
        self.changed.emit()

    def _draw(self) -> None:
        position = self.list.verticalScrollBar().value()
        with QSignalBlocker(self.list):
            self.list.clear()
            for archetype in self._store.archetypes.value:
                self._add(joined(archetype.name, live_label(archetype.live_version)), archetype.name, archetype.color)
                for version in (*(version.version for version in reversed(archetype.versions)), BASE):
                    target = f"{archetype.name}@{version}"
                    if target in self._ticked or (self._versions.isChecked() and version != archetype.live_version):
                        self._add(target, target, archetype.color)
        self.list.verticalScrollBar().setValue(position)
        self.changed.emit()

    def _add(self, label: str, target: str, color: int) -> None:
        item = QListWidgetItem(theme().icon("dot", color), label, self.list)
        item.setData(_TARGET, target)
        item.setCheckState(Qt.CheckState.Checked if target in self._ticked else Qt.CheckState.Unchecked)
