"""The sampling options, in one row."""

from typing import Any

from PySide6.QtWidgets import QWidget

from greenroom.core.schema.chat import Sampling

from ..bridge.store import WindowState
from ..observe import watch
from .form import FieldInput, captioned
from .layout import Margin, column, row

_TITLES = {"temperature": "Temperature", "max_tokens": "Max tokens", "top_p": "Top p", "top_k": "Top k", "seed": "Seed"}


class SamplingFields(QWidget):
    def __init__(self, store: WindowState, margin: Margin = 0) -> None:
        super().__init__()
        self._store = store
        self._fields = {name: FieldInput(Sampling, name, title, unset="Random") for name, title in _TITLES.items()}
        # Left empty, none is sent, and each version answers at its own.
        self._fields["temperature"].set_placeholder("Automatic")
        inputs = ((column(captioned(field.title, field), None), 1) for field in self._fields.values())
        self.setLayout(row(*inputs, margin=margin))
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
