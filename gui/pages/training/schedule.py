"""How long and how fast a run, or one of its stages, learns."""

from collections.abc import Mapping
from typing import Any

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Recipe

from ...widgets.form import FieldInput, side_by_side

TITLES = {"num_train_epochs": "epochs", "max_steps": "steps", "learning_rate": "learning rate"}


class Schedule(QWidget):
    edited = Signal()

    def __init__(self, prefix: str = "") -> None:
        super().__init__()
        self.fields = [FieldInput(Recipe, key, f"{prefix}{title}".capitalize()) for key, title in TITLES.items()]
        self._epochs, self._steps, _ = self.fields
        self._steps.set_placeholder("From the epochs")
        for field in self.fields:
            field.edited.connect(self._edited)
        self.setLayout(side_by_side(*self.fields))

    @property
    def values(self) -> dict[str, Any]:
        return {field.name: field.value for field in self.fields}

    def set(self, recipe: Mapping[str, Any]) -> None:
        for field in self.fields:
            field.set(recipe[field.name])
        self._edited()

    def _edited(self) -> None:
        # Steps override the epochs.
        self._epochs.setEnabled(self._steps.value is None or not self._epochs.valid)
        self.edited.emit()
