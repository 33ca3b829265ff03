"""The inputs of a recipe: its length up front, and the rest generated from `Recipe` and folded away."""

from collections.abc import Mapping
from typing import Any

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Recipe

from ...theme import PAD
from ...widgets.basics import Label
from ...widgets.form import FieldInput, Fold, captioned
from ...widgets.layout import column, frame, grid, row

_UP_FRONT = {"num_train_epochs": "Epochs", "max_steps": "Steps"}


class RecipeFields(QWidget):
    edited = Signal()

    def __init__(self, folded: QWidget) -> None:
        """`folded` heads the options that are folded away."""
        super().__init__()
        # There is one method so far, so nothing to choose. The rest keep the keys that recipe files and TRL use.
        names = [name for name in Recipe.model_fields if name != "method"]
        self._fields = {name: FieldInput(Recipe, name, _UP_FRONT.get(name, name)) for name in names}
        self._fields["max_steps"].set_placeholder("From the epochs")
        more = grid(PAD)
        for place, field in enumerate(field for name, field in self._fields.items() if name not in _UP_FRONT):
            cell = column(Label(field.title), field, Label(field.description, "small", wrap=True), None, gap=4)
            more.addWidget(frame(cell), *divmod(place, 2))
            more.setColumnStretch(place % 2, 1)
        for field in self._fields.values():
            field.edited.connect(self._edited)
        front = row(*((captioned(title, self._fields[name]), 1) for name, title in _UP_FRONT.items()), gap=PAD)
        for place in range(front.count()):
            if item := front.itemAt(place):
                item.setAlignment(Qt.AlignmentFlag.AlignTop)
        self.fold = Fold("More options", column(folded, more, gap=PAD))
        self.setLayout(column(front, self.fold))

    @property
    def values(self) -> dict[str, Any]:
        return {name: field.value for name, field in self._fields.items()}

    @property
    def invalid(self) -> list[str]:
        return [field.title for field in self._fields.values() if not field.valid]

    def set(self, values: Mapping[str, Any]) -> None:
        for name in self._fields.keys() & values.keys():
            self._fields[name].set(values[name])
        self._edited()

    def _edited(self) -> None:
        epochs = self._fields["num_train_epochs"]
        # Steps override the epochs.
        epochs.setEnabled(self._fields["max_steps"].value is None or not epochs.valid)
        self.edited.emit()
