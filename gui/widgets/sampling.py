"""The sampling options, in two rows."""

from typing import Any

from PySide6.QtWidgets import QWidget

from greenroom.core.schema.chat import Sampling

from ..bridge.store import WindowState
from ..observe import watch
from .form import FieldInput, side_by_side
from .layout import Margin, column

_TITLES = {"temperature": "Temperature", "max_tokens": "Max tokens", "top_p": "Top p", "top_k": "Top k", "seed": "Seed"}
OF_AN_ARCHETYPE = {"thinking": "Thinking", "min_p": "Min p", "repetition_penalty": "Repetition penalty"}


class SamplingFields(QWidget):
    def __init__(self, store: WindowState, margin: Margin = 0, *, thinking: bool = True) -> None:
        """Leave out `thinking` where it has a control of its own."""
        super().__init__()
        self._store = store
        self._fields = {name: FieldInput(Sampling, name, title, unset="Random") for name, title in _TITLES.items()}
        # Left empty, none is sent, and each version answers at its own.
        self._fields["temperature"].set_placeholder("Automatic")
        own = {
            name: FieldInput(Sampling, name, title, unset="The archetype’s")
            for name, title in OF_AN_ARCHETYPE.items()
            if thinking or name != "thinking"
        }
        self.setLayout(column(side_by_side(*self._fields.values()), side_by_side(*own.values()), margin=margin))
        self._fields |= own
        watch(self, self._show_defaults, store.settings)

    @property
    def options(self) -> dict[str, Any]:
        return {name: field.value for name, field in self._fields.items()}

    @property
    def valid(self) -> bool:
        return all(field.valid for field in self._fields.values())

    def _show_defaults(self) -> None:
        if setting := self._store.setting("max_tokens"):
            self._fields["max_tokens"].set_placeholder(setting.value)
