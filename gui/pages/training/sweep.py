"""The part of the form that turns a run into a sweep."""

from typing import Any

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.client import GreenroomError, Recipe
from greenroom.core.client.recipes import tried_values

from ...widgets.basics import Label, check_box, text_edit
from ...widgets.layout import column, frame

_ABOUT = "A line for each key, such as learning_rate = 3e-4, 1e-3. Left empty, five learning rates are tried."


class SweepFields(QWidget):
    edited = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.wanted = check_box("Sweep: try several settings, and keep the best")
        self._values = text_edit("Values to try", "lora_r = 8, 32", lines=2)
        self._more = frame(column(self._values, Label(_ABOUT, "small", wrap=True)))
        self._more.hide()
        self.wanted.toggled.connect(self._more.setVisible)
        self.wanted.toggled.connect(self.edited)
        self._values.textChanged.connect(self.edited)
        self.setLayout(column(self.wanted, self._more))

    @property
    def tries(self) -> dict[str, list[Any]]:
        lines = (line.partition("=") for line in self._values.toPlainText().splitlines() if line.strip())
        return tried_values((key.strip(), values) for key, _, values in lines)

    @property
    def obstacle(self) -> str | None:
        for key, values in self.tries.items() if self.wanted.isChecked() else ():
            if not values:
                return f"Write the values to try for {key} after an equals sign."
            try:
                Recipe.parse({key: values[0]} if key not in Recipe.model_fields else {})
            except GreenroomError as error:
                return str(error)
        return None
