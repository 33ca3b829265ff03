"""The inputs for the spending caps of a run or a generation job."""

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.schema.budget import BudgetKeys

from .form import FieldInput, side_by_side

_TITLES = {"cap_calls": "Calls", "cap_tokens": "Tokens", "cap_cost": "Cost ($)"}


class CapFields(QWidget):
    edited = Signal()

    def __init__(self) -> None:
        super().__init__()
        self._fields = [FieldInput(BudgetKeys, key, title, unset="No cap") for key, title in _TITLES.items()]
        for field in self._fields:
            field.edited.connect(self.edited)
        self.setLayout(side_by_side(*self._fields))

    def set(self, caps: BudgetKeys) -> None:
        for field in self._fields:
            field.set(getattr(caps, field.name))

    @property
    def valid(self) -> bool:
        return all(field.valid for field in self._fields)

    @property
    def values(self) -> dict[str, float | None]:
        return {field.name: field.value for field in self._fields}
