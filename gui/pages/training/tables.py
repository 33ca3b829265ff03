"""Inputs for recipe keys that hold tables, written as in a recipe file."""

import tomllib
from typing import Any

from pydantic_core import to_jsonable_python
from PySide6.QtWidgets import QLineEdit

from greenroom.core.client import GreenroomError, Recipe
from greenroom.core.client.recipes import inline_toml

from ...widgets.form import FieldInput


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
