"""Forms: captioned inputs, a section that folds away, and inputs generated from a schema's fields."""

import json
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import ValidationError
from PySide6.QtCore import Signal
from PySide6.QtWidgets import QButtonGroup, QCheckBox, QHBoxLayout, QLayout, QLineEdit, QVBoxLayout, QWidget

from greenroom.core.client import GreenroomError
from greenroom.core.common.records import Input

from ..theme import PAD, TIGHT
from .basics import Button, Choice, Label, Line, line_edit, set_tone
from .layout import column, frame, row


def captioned(caption: str, *inputs: QWidget | QLayout) -> QVBoxLayout:
    return column(Label(caption, "small"), *inputs, gap=TIGHT)


def side_by_side(*fields: "FieldInput") -> QHBoxLayout:
    """Lay fields out in a row, each under its title and level whichever shows an error."""
    return row(*((column(captioned(field.title, field), None, gap=0), 1) for field in fields), gap=PAD)


class Fold(QWidget):
    def __init__(self, title: str, content: QLayout) -> None:
        super().__init__()
        self._title, self._body = title, frame(content)
        self._button = Button(title, lambda: self.unfold(self._body.isHidden()), kind="fold")
        self.summary = Line(kind="small")
        self.setLayout(column(row(self._button, (self.summary, 1)), self._body))
        self.unfold(False)

    def unfold(self, unfolded: bool = True) -> None:
        self._body.setVisible(unfolded)
        self._button.relabel(self._title, "caret-down" if unfolded else "caret-right")


class OptionRow(QWidget):
    """A row of buttons, of which at most one is down."""

    changed = Signal()

    def __init__(self, titles: Mapping[Any, str]) -> None:
        super().__init__()
        self._group = QButtonGroup(self)
        self._buttons = {value: Button(title, self._picked, kind="option") for value, title in titles.items()}
        for button in self._buttons.values():
            button.setCheckable(True)
            self._group.addButton(button)
        self.setLayout(row(*self._buttons.values(), gap=TIGHT))

    @property
    def value(self) -> Any:
        return next((value for value, button in self._buttons.items() if button.isChecked()), None)

    def choose(self, chosen: Any) -> None:
        # An exclusive group never lets its last button up.
        self._group.setExclusive(False)
        for value, button in self._buttons.items():
            button.setChecked(value == chosen)
        self._group.setExclusive(True)

    def _picked(self) -> None:
        # Or the focus ring on another button would look like a second choice.
        if self.window().focusWidget() in self._buttons.values():
            self.focus()
        self.changed.emit()

    def focus(self) -> None:
        if button := self._group.checkedButton():
            button.setFocus()


def _members(annotation: Any) -> list[Any]:
    """Return the types that a field allows, with unions and constraints peeled off."""
    if get_origin(annotation) is Annotated:
        return _members(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [member for part in get_args(annotation) for member in _members(part)]
    return [annotation]


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(value)
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value).removesuffix(".0" if isinstance(value, float) else "")


class FieldInput(QWidget):
    """The input for one field of a schema, validated by it in place. Left empty, it means the default."""

    edited = Signal()
    """After every change by the user."""
    committed = Signal()
    """When the user has finished a change."""

    def __init__(self, schema: type[Input], name: str, title: str = "", *, unset: str = "Automatic") -> None:
        super().__init__()
        field = schema.model_fields[name]
        self._schema, self.name = schema, name
        self.verbatim = False
        """Whether what is typed is left for the engine to check."""
        self.title, self.description = title or field.title or name, field.description or ""
        self._default = None if field.is_required() else field.get_default(call_default_factory=True)
        members = _members(field.annotation)
        self._listed = any(get_origin(member) is list for member in members)
        options = [(str(value), value) for m in members if get_origin(m) is Literal for value in get_args(m)]
        self.editor: QCheckBox | Choice | QLineEdit
        if members == [bool]:
            self.editor = QCheckBox()
            self.editor.setAccessibleName(self.title)
            self.editor.clicked.connect(self._chosen)
        elif options or bool in members:
            none = [(unset, None)] if NoneType in members else []
            self.editor = Choice(self.title, [*none, *(options or [("On", True), ("Off", False)])])
            self.editor.activated.connect(self._chosen)
        else:
            self.editor = line_edit(self.title, _as_text(self._default) or unset)
            self.editor.textEdited.connect(self._typed)
            self.editor.editingFinished.connect(self.committed)
        self.editor.setAccessibleDescription(self.description)
        self._problem = Label(kind="small", tone="danger", wrap=True)
        self.setLayout(column(self.editor, self._problem, gap=TIGHT))
        self.set(self._default)

    def set(self, value: Any) -> None:
        if isinstance(self.editor, QCheckBox):
            self.editor.setChecked(bool(value))
        elif isinstance(self.editor, Choice):
            self.editor.choose(value)
        else:
            self.editor.setText("" if value == self._default else _as_text(value))
        self.complain("")

    def set_placeholder(self, value: Any) -> None:
        if isinstance(self.editor, QLineEdit):
            self.editor.setPlaceholderText(_as_text(value))

    @property
    def entered(self) -> str:
        """Return the value as text, or '' at the default."""
        value = self.value
        return "" if value == self._default else _as_text(value)

    @property
    def typing(self) -> bool:
        return isinstance(self.editor, QLineEdit) and self.editor.hasFocus() and self.editor.isModified()

    @property
    def problem(self) -> str:
        return self._problem.text()

    @property
    def value(self) -> Any:
        """Return the entered value, or the default while that is not valid."""
        return self._read()[0]

    @property
    def valid(self) -> bool:
        return not self._read()[1]

    def complain(self, problem: str) -> None:
        self._problem.say(problem)
        set_tone(self.editor, "danger" if problem else "")

    def _read(self) -> tuple[Any, str]:
        if isinstance(self.editor, QCheckBox):
            return self.editor.isChecked(), ""
        if isinstance(self.editor, Choice):
            return self.editor.value, ""
        text = self.editor.text().strip()
        if text in ("", _as_text(self._default)):
            return self._default, ""
        entered = [part.strip() for part in text.split(",") if part.strip()] if self._listed else text
        if self.verbatim:
            return entered, ""
        try:
            # By assignment, so that the schema's other required fields are not asked for.
            self._schema.model_rebuild()
            checked = self._schema.model_construct()
            self._schema.__pydantic_validator__.validate_assignment(checked, self.name, entered)
        except ValidationError as error:
            return self._default, f"{error.errors()[0]['msg'].split(', unable')[0].replace('Input should', 'Must')}."
        except GreenroomError as error:
            return self._default, str(error)
        return getattr(checked, self.name), ""

    def _typed(self) -> None:
        self.complain(self._read()[1])
        self.edited.emit()

    def _chosen(self) -> None:
        self.edited.emit()
        self.committed.emit()
