"""The environment that GRPO plays, if any, with an input for each of its options."""

import tomllib
from collections.abc import Mapping
from typing import Any

from PySide6.QtCore import Signal
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client
from greenroom.core.client.recipes import inline_toml
from greenroom.core.schema.atropos import atropos_info
from greenroom.core.schema.environments import EnvironmentInfo, EnvironmentOption

from ...bridge.store import Listing
from ...context import Context
from ...theme import PAD, TIGHT
from ...widgets.basics import Choice, Label, line_edit
from ...widgets.form import captioned
from ...widgets.layout import clear, column, frame, grid
from .options import TableInput

KEYS = ("environment", "environment_options")
_ACROSS = 3
_NONE = "None: answer each of the data's prompts once"
_NO_DATA = "It needs no data and no rewards: it makes its own tasks, and scores them."


class _Option(QWidget):
    edited = Signal()

    def __init__(self, option: EnvironmentOption, given: Any) -> None:
        super().__init__()
        self.option = option
        usual = "Required" if option.required else "None" if option.default is None else self._text(option.default)
        self._line = line_edit(option.name, usual)
        self._line.setText("" if given is None else self._text(given))
        self._line.textEdited.connect(self.edited)
        # One that is not among them stays, so that the check says what is wrong with it.
        others = [one for one in dict.fromkeys((*option.choices, self._line.text())) if one not in ("", option.default)]
        self._choice = Choice(option.name, [(usual, None), *((one, one) for one in others)])
        self._choice.choose(given)
        self._choice.activated.connect(self.edited)
        editor, about = self._choice if option.choices else self._line, Label(option.description, "small", wrap=True)
        self.setLayout(column(Label(option.name), editor, about, None, gap=TIGHT))

    def _text(self, value: Any) -> str:
        return value if isinstance(value, str) and self._parsed(value) == value else inline_toml(value)

    def _parsed(self, text: str) -> Any:
        """Parse a value as `--set` does, unless the option is known to be text."""
        try:
            return text if isinstance(self.option.default, str) else tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            return text

    @property
    def value(self) -> Any:
        """Return the entered value, or None for the default."""
        if self.option.choices:
            return self._choice.value
        return self._parsed(text) if (text := self._line.text().strip()) else None


class EnvironmentFields(QWidget):
    edited = Signal()

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._bridge = context.bridge
        self._listing = Listing[list[EnvironmentInfo]](context.bridge, Client.environments, [])
        self._known: dict[str, EnvironmentInfo] = {}
        self._options: list[_Option] = []
        self._choice, self._about = Choice("Environment", [(_NONE, None)]), Label(kind="small", wrap=True)
        self._rest = TableInput("environment_options", "Other options", 'rounds = 3, tone = "stern"')
        self._rest_row, self._grid = frame(captioned(self._rest.title, self._rest)), grid(PAD)
        for place in range(_ACROSS):
            self._grid.setColumnStretch(place, 1)
        self._body = frame(column(self._grid, self._rest_row, margin=(22, TIGHT, 0, 0)))
        self.setLayout(column(captioned("Environment", self._choice), self._about, self._body, gap=TIGHT))
        self._choice.activated.connect(lambda: self._show(self.name, {}))
        self._rest.edited.connect(self.edited)
        self._listing.changed.connect(self._listed)
        self._bridge.link.changed.connect(self._look)
        self._show(None, {})

    @property
    def name(self) -> str | None:
        name: str | None = self._choice.value
        return name

    @property
    def values(self) -> dict[str, Any]:
        given = {one.option.name: one.value for one in self._options if one.value is not None}
        return {"environment": self.name, "environment_options": self._rest.value | given}

    @property
    def obstacle(self) -> str | None:
        if missing := [one.option.name for one in self._options if one.option.required and one.value is None]:
            return f"Give the environment's {', '.join(missing)}."
        return None if self._rest.valid else f"Correct {self._rest.title} first."

    def set(self, recipe: Mapping[str, Any]) -> None:
        self._show(recipe["environment"], recipe["environment_options"])

    def showEvent(self, event: QShowEvent) -> None:
        if not event.spontaneous():
            self._look()

    def _look(self) -> None:
        if self.isVisible() and self._bridge.connected:
            self._listing.refresh()

    def _listed(self) -> None:
        if (known := {info.name: info for info in (*self._listing.value, atropos_info())}) != self._known:
            self._known = known
            self.set(self.values)

    def _show(self, name: str | None, given: Mapping[str, Any]) -> None:
        # One that has gone stays chosen, so that the check says so.
        names = dict.fromkeys((*self._known, *filter(None, [name])))
        self._choice.offer([(_NONE, None), *((one, one) for one in names)])
        self._choice.choose(name)
        info, rest = self._known.get(name or ""), {key: value for key, value in given.items() if value is not None}
        about, problem = (f"{info.description} {_NO_DATA}".strip(), info.problem) if info else (None, None)
        self._about.say(problem or about, "danger" if problem else "")
        clear(self._grid)
        self._options = [_Option(option, rest.pop(option.name, None)) for option in (info.options if info else ())]
        for place, option in enumerate(self._options):
            self._grid.addWidget(option, *divmod(place, _ACROSS))
            option.edited.connect(self.edited)
        self._rest.set(rest if name else {})
        self._rest_row.setVisible(bool(rest or not info or info.plugin))
        self._body.setVisible(name is not None)
        self.edited.emit()
