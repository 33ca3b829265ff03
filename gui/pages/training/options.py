"""The recipe's less used keys, generated from `Recipe` and folded away."""

import tomllib
from collections.abc import Collection, Mapping
from typing import Any

from pydantic_core import to_jsonable_python
from PySide6.QtCore import Signal
from PySide6.QtWidgets import QLineEdit, QWidget

from greenroom.core.client import GreenroomError, Recipe
from greenroom.core.client.recipes import inline_toml
from greenroom.core.schema.budget import BudgetKeys
from greenroom.core.schema.exploration import VLLM_KEYS
from greenroom.core.schema.launching import LAUNCHER_KEYS

from ...theme import PAD, TIGHT
from ...widgets.basics import Label
from ...widgets.form import FieldInput, Fold
from ...widgets.layout import column, frame, grid, row
from ...wording import joined
from .option_names import SECTIONS


class TableInput(FieldInput):
    """An input for a TOML table, or a list of them, without its outer brackets."""

    def __init__(self, key: str, title: str, example: str) -> None:
        self._brackets = "[]" if Recipe.model_fields[key].default == [] else "{}"
        self._example = example
        super().__init__(Recipe, key, title, unset=f"such as {example}")

    @property
    def _line(self) -> QLineEdit:
        assert isinstance(self.editor, QLineEdit)
        return self.editor

    def set(self, value: Any) -> None:
        self._line.setText(inline_toml(to_jsonable_python(value))[1:-1] if value else "")
        self.complain("")

    @property
    def entered(self) -> str:
        return self._line.text().strip() if self.value else ""

    def _read(self) -> tuple[Any, str]:
        try:
            value = tomllib.loads(f"value = {self._line.text().join(self._brackets)}")["value"]
            Recipe.parse({self.name: value})
        except tomllib.TOMLDecodeError:
            return self._default, f"Write it as TOML, such as {self._example}."
        except GreenroomError as error:
            return self._default, str(error)
        return value, ""


def _input(key: str) -> FieldInput:
    if key == "reward_shaping":
        return TableInput(key, key, '{stats_key = "turns", op_type = "sub", weight = 0.01}')
    return FieldInput(Recipe, key, key, unset="No cap" if key in BudgetKeys.model_fields else "Automatic")


class Options(Fold):
    edited = Signal()

    def __init__(self, elsewhere: Collection[str], first: QWidget) -> None:
        """Lay out `first`, then every key that has no input `elsewhere`, with its name in recipe files."""
        self._grid = grid(PAD)
        super().__init__("More options", column(first, self._grid, gap=PAD))
        named = {key: title for keys in SECTIONS.values() for key, title in keys.items() if key not in elsewhere}
        self._fields = {key: _input(key) for key in named}
        self._headings = {title: Label(title, "heading") for title in SECTIONS}
        self._cells: dict[str, QWidget] = {}
        self._unused: Collection[str] = ()
        self.fields: list[FieldInput] = []
        """The fields in use."""
        for key, field in self._fields.items():
            about = Label(field.description, "small", wrap=True)
            self._cells[key] = frame(
                column(row(Label(named[key]), None, Label(key, "small")), field, about, None, gap=TIGHT)
            )
            self._grid.addWidget(self._cells[key], 0, 0)
            field.edited.connect(self._edited)
        for heading in self._headings.values():
            self._grid.addWidget(heading, 0, 0)
        for place in range(2):
            self._grid.setColumnStretch(place, 1)

    def leave_out(self, unused: Collection[str]) -> None:
        """Hide the `unused` keys, and those that the chosen launcher and sync method do not read."""
        self._unused, launcher = unused, self._fields["launcher"].value
        unused = {*unused, *(key for key, readers in LAUNCHER_KEYS.items() if launcher not in readers)}
        unused.update(() if self._fields["sync_method"].value == "nccl" else VLLM_KEYS)
        fields = [field for key, field in self._fields.items() if key not in unused]
        if fields != self.fields:
            self.fields = fields
            for key, cell in self._cells.items():
                self._grid.removeWidget(cell)
                cell.setVisible(key not in unused)
            self._place()
            self._summarize()

    def _place(self) -> None:
        line = 0
        for title, heading in self._headings.items():
            cells = [self._cells[field.name] for field in self.fields if field.name in SECTIONS[title]]
            self._grid.removeWidget(heading)
            heading.setVisible(bool(cells))
            self._grid.addWidget(heading, line, 0, 1, 2)
            line += 1
            for place, cell in enumerate(cells):
                self._grid.addWidget(cell, line + place // 2, place % 2)
            line += (len(cells) + 1) // 2

    def set(self, values: Mapping[str, Any]) -> None:
        for key in self._fields.keys() & values.keys():
            self._fields[key].set(values[key])
        self._edited()

    def _summarize(self) -> None:
        self.summary.setText(joined(*(f"{field.name} {field.entered}" for field in self.fields if field.entered)))

    def _edited(self) -> None:
        self.leave_out(self._unused)
        self._summarize()
        self.edited.emit()
