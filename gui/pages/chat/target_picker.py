"""Picks the targets of a chat: an archetype and a version, and up to three more beside it."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.schema.chat import MOST_SIDES
from greenroom.core.schema.names import BASE

from ...bridge.store import WindowState
from ...widgets.archetype_choice import ArchetypeChoice, CurrentArchetype
from ...widgets.basics import Button, Line
from ...widgets.layout import column, row
from ...widgets.target_choice import TargetChoice
from ...wording import QUANTIZATIONS, joined, model_name
from .wrapping_columns import WrappingColumns


class TargetPicker(QWidget):
    """The bar over a conversation. `tools` go at its right."""

    changed = Signal()
    remarked = Signal(str, str)

    def __init__(self, store: WindowState, is_busy: Callable[[], bool], *tools: Button) -> None:
        """While it `is_busy` with a conversation, it keeps its archetype against one chosen on another page."""
        super().__init__()
        self._store, self._is_busy, self._tools = store, is_busy, tools
        self._all: list[TargetChoice] = []
        self._base, self._first, self._several = Line(kind="small"), row(), WrappingColumns(300)
        self._compare = Button("Compare", self._add_next, icon="columns", tip="Ask one more, side by side")
        self.setLayout(column(row(self._first, (self._base, 1), self._compare, *tools), self._several))
        self._add()
        self._arrange()

    @property
    def targets(self) -> list[str]:
        return [choice.target for choice in self._all]

    def select(self, targets: Sequence[str]) -> None:
        """Select these targets, skipping archetypes that no longer exist."""
        known = [target for target in targets if self._store.archetype(target.partition("@")[0])] or self.targets[:1]
        while len(self._all) > len(known):
            self._drop(self._all[-1])
        while len(self._all) < len(known):
            self._add()
        self._arrange()
        for choice, target in zip(self._all, known, strict=True):
            choice.select(target)

    def _add(self) -> TargetChoice:
        # The first side is the current archetype.
        who = ArchetypeChoice(self._store) if self._all else CurrentArchetype(self._store, self._is_busy)
        choice = TargetChoice(self._store, who)
        if isinstance(who, CurrentArchetype):
            who.followed.connect(choice.select)
        choice.changed.connect(self._draw)
        choice.remarked.connect(self.remarked)
        choice.dismiss.clicked.connect(partial(self._dismiss, choice))
        self._all.append(choice)
        return choice

    def _add_next(self) -> None:
        """Add the likeliest target to compare with: the live version, then the base, then another archetype."""
        archetypes = self._store.archetypes.value
        first = self._store.archetype(self._all[0].who.value)
        likely = [f"{first.name}@{BASE}"] if first and first.live_version != BASE else []
        if first and self._all[0].version.value not in ("", first.live_version):
            likely.insert(0, first.name)
        unasked = (target for target in (*likely, *(other.name for other in archetypes)) if target not in self.targets)
        target = next(unasked, self.targets[0])
        choice = self._add()
        self._arrange()
        choice.select(target)

    def _drop(self, choice: TargetChoice) -> None:
        self._all.remove(choice)
        choice.hide()
        choice.deleteLater()

    def _dismiss(self, choice: TargetChoice) -> None:
        self._drop(choice)
        self._arrange()
        self._draw()

    def _arrange(self) -> None:
        alone = len(self._all) == 1
        while self._first.takeAt(0):
            pass
        self._several.set_cells([] if alone else self._all)
        self._several.setVisible(not alone)
        if alone:
            self._first.addWidget(self._all[0])
        for place, choice in enumerate(self._all):
            choice.number(place, alone=alone)
            choice.setMinimumWidth(350 if alone else 0)
        # Or one that was added late would come last in the whole window.
        stops = [part for choice in self._all for part in (choice.who, choice.version, choice.dismiss)]
        for first, second in itertools.pairwise([*stops, self._compare, *self._tools]):
            QWidget.setTabOrder(first, second)

    def _draw(self) -> None:
        archetype = self._store.archetype(self._all[0].who.value)
        self._compare.setEnabled(archetype is not None and len(self._all) < MOST_SIDES)
        if len(self._all) > 1:
            self._base.setText(f"Each message goes to these {len(self._all)}, side by side")
        elif archetype and not archetype.runs_here:
            self._base.setText(", ".join(archetype.backends))
        elif archetype:
            self._base.setText(joined(model_name(archetype.base), QUANTIZATIONS[archetype.quantization]))
        else:
            self._base.clear()
        self.changed.emit()
