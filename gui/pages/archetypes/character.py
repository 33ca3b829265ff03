"""The fields of an archetype that few need: traits, rubric and priority metrics."""

from typing import Any

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QWheelEvent
from PySide6.QtWidgets import QDoubleSpinBox, QWidget

from greenroom.core.client import Archetype, Rubric
from greenroom.core.schema.archetypes import TRAITS

from ...theme import PAD
from ...widgets.basics import line_edit, text_edit
from ...widgets.form import captioned
from ...widgets.layout import clear, column, frame, grid, row

# One step below the lowest value, where a spin box shows its special text.
_UNSET = -0.05


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


class _Trait(QDoubleSpinBox):
    def __init__(self, name: str, level: float | None) -> None:
        super().__init__(minimum=_UNSET, maximum=1, singleStep=0.05)
        self.setButtonSymbols(QDoubleSpinBox.ButtonSymbols.NoButtons)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.setSpecialValueText("unset")
        self.setAccessibleName(name)
        self.setValue(_UNSET if level is None else level)

    def wheelEvent(self, event: QWheelEvent) -> None:
        # The wheel scrolls the form.
        event.ignore()


class CharacterFields(QWidget):
    edited = Signal()

    def __init__(self) -> None:
        super().__init__()
        self._traits: dict[str, _Trait] = {}
        self._grid = grid()
        self._goal = line_edit("Rubric goal", "What a good reply achieves")
        self._goal.textEdited.connect(self.edited)
        self._bands = text_edit("Score bands", "One a line, best first", lines=4)
        self._weighed = text_edit("Rubric metrics", "One a line, most important first")
        self._priorities = text_edit("Priority metrics", "One a line")
        for edit in (self._bands, self._weighed, self._priorities):
            edit.textChanged.connect(self.edited)
        goal, bands, weighed, priorities = (
            captioned(edit.accessibleName(), edit)
            for edit in (self._goal, self._bands, self._weighed, self._priorities)
        )
        self.setLayout(column(self._grid, goal, bands, row(weighed, priorities), gap=PAD))

    def set(self, archetype: Archetype | None) -> None:
        traits, rubric = (archetype.traits, archetype.rubric) if archetype else ({}, Rubric())
        clear(self._grid)
        self._traits = {}
        for place, name in enumerate(dict.fromkeys([*TRAITS, *traits])):
            spin = self._traits[name] = _Trait(name, traits.get(name))
            spin.valueChanged.connect(self.edited)
            self._grid.addWidget(frame(captioned(f"{name.capitalize()} (0–1)", spin)), *divmod(place, len(TRAITS)))
        self._goal.setText(rubric.goal)
        self._bands.setPlainText("\n".join(rubric.bands))
        self._weighed.setPlainText("\n".join(rubric.metrics))
        self._priorities.setPlainText("\n".join(archetype.priority_metrics if archetype else []))

    @property
    def values(self) -> dict[str, Any]:
        bands, metrics = _lines(self._bands.toPlainText()), _lines(self._weighed.toPlainText())
        return {
            "traits": {name: spin.value() for name, spin in self._traits.items() if spin.value() >= 0},
            "rubric": Rubric(goal=self._goal.text(), bands=bands, metrics=metrics),
            "priority_metrics": _lines(self._priorities.toPlainText()),
        }
