"""Inputs for an environment's options, made from what the engine lists."""

import json
from typing import Any

from PySide6.QtWidgets import QLineEdit, QWidget

from greenroom.core.schema.environments import EnvironmentOption

from ..theme import TIGHT
from .basics import Choice, Label, line_edit
from .form import Fold
from .layout import clear, column, frame

IN_VIEW = 3
"""The rest are folded away."""


class OptionFields(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self._options: list[EnvironmentOption] = []
        self._inputs: dict[str, Choice | QLineEdit] = {}
        self._column = column()
        self.setLayout(self._column)

    def offer(self, options: list[EnvironmentOption]) -> None:
        """Build inputs for these options. What was typed stays while they are the same."""
        if options == self._options:
            return
        self._options, self._inputs = options, {}
        clear(self._column)
        fields = [self._field(option) for option in options]
        for field in fields[:IN_VIEW]:
            self._column.addWidget(field)
        if fields[IN_VIEW:]:
            self._column.addWidget(Fold("More options", column(*fields[IN_VIEW:])))

    @property
    def value(self) -> dict[str, Any]:
        """Return the options that were filled in. The engine checks them."""
        values = {}
        for option in self._options:
            entry = self._inputs[option.name]
            if text := entry.value if isinstance(entry, Choice) else entry.text().strip():
                values[option.name] = _read(text, option.default)
        return values

    def _field(self, option: EnvironmentOption) -> QWidget:
        entry: Choice | QLineEdit
        if option.choices:
            entry = Choice(option.name, [(choice, choice) for choice in option.choices])
            entry.choose(option.default)
        else:
            entry = line_edit(option.name, "Required" if option.required else _as_text(option.default))
        entry.setAccessibleDescription(option.description)
        self._inputs[option.name] = entry
        hint = [Label(option.description, "small", wrap=True)] if option.description else []
        return frame(column(Label(option.name, wrap=True), entry, *hint, gap=TIGHT))


def _as_text(default: Any) -> str:
    if default in (None, {}):
        return ""
    return ", ".join(default) if isinstance(default, list) else str(default)


def _read(text: str, default: Any) -> Any:
    try:
        value = json.loads(text.lower() if isinstance(default, bool) else text, parse_constant=str)
    except ValueError:
        value = text
    if isinstance(default, list) and not isinstance(value, list):
        return [part.strip() for part in text.split(",") if part.strip()]
    return text if isinstance(default, str) and not isinstance(value, list | dict) else value
