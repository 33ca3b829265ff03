"""A recipe's schedule and stages: a supervised warm-up that the form can edit, or others kept as they came."""

from collections.abc import Mapping
from typing import Any

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QWidget

from greenroom.core.client import Recipe
from greenroom.core.schema.recipe import METHOD_KEYS, Method

from ...context import Context
from ...theme import GAP
from ...widgets.basics import Label, Line, check_box
from ...widgets.data_picker import DataPicker
from ...widgets.form import FieldInput, side_by_side
from ...widgets.layout import column, frame, row
from ...widgets.notices import Notice

TITLES = {"num_train_epochs": "epochs", "max_steps": "steps", "learning_rate": "learning rate"}


class Schedule(QWidget):
    edited = Signal()

    def __init__(self, prefix: str = "") -> None:
        super().__init__()
        self.fields = [FieldInput(Recipe, key, f"{prefix}{title}".capitalize()) for key, title in TITLES.items()]
        self._epochs, self._steps, _ = self.fields
        self._steps.set_placeholder("From the epochs")
        for field in self.fields:
            field.edited.connect(self._edited)
        self.setLayout(side_by_side(*self.fields))

    @property
    def values(self) -> dict[str, Any]:
        return {field.name: field.value for field in self.fields}

    def set(self, recipe: Mapping[str, Any]) -> None:
        for field in self.fields:
            field.set(recipe[field.name])
        self._edited()

    def _edited(self) -> None:
        # Steps override the epochs.
        self._epochs.setEnabled(self._steps.value is None or not self._epochs.valid)
        self.edited.emit()


_PURPOSE = "Imitate the responses first, so that there is something to improve on."
_IN_AN_ENVIRONMENT = "Imitate example episodes first. With no data, the environment gives demonstrations."


class Stages(QWidget):
    edited = Signal()

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._method: Method = "sft"
        self._given: list[dict[str, Any]] = []
        self._rest: dict[str, Any] = {}
        """Keys of the warm-up that have no input."""
        self._box = check_box("Warm up with SFT")
        self.data = DataPicker(context, title="Warm-up data", unset="The same data")
        self._schedule, self._also = Schedule("Warm-up "), Label(kind="small", wrap=True)
        self._purpose = Line(_PURPOSE, "small")
        self._offer = frame(row(self._box, (self._purpose, 1), gap=12))
        self._body = frame(column(self.data, self._schedule, self._also, margin=(22, 0, 0, 0)))
        self._kept = Notice(dismissable=False)
        self.setLayout(column(self._offer, self._body, self._kept, gap=GAP))
        for signal in (self._box.toggled, self.data.changed, self._schedule.edited):
            signal.connect(self._edited)
        self._edited()

    @property
    def applies(self) -> bool:
        return self._method != "sft" or bool(self._given)

    @property
    def _warming(self) -> bool:
        return self._box.isChecked() and self._method != "sft" and not self._given

    @property
    def value(self) -> list[dict[str, Any]]:
        if not self._warming:
            return self._given
        data = {"data": ready.dataset.id, "map": ready.columns} if (ready := self.data.ready) else {}
        return [{**self._rest, "method": "sft", **data, **self._schedule.values}, {"method": self._method}]

    @property
    def invalid(self) -> list[str]:
        return [field.title for field in self._schedule.fields if not field.valid] if self._warming else []

    @property
    def obstacle(self) -> str | None:
        return f"Warm-up data: {self.data.obstacle}" if self._warming and self.data.obstacle else None

    def tell_of_environment(self, played: bool) -> None:
        self._purpose.setText(_IN_AN_ENVIRONMENT if played else _PURPOSE)

    def lead_to(self, method: Method) -> None:
        if method != self._method:
            self._method, self._given = method, []
            self._edited()

    def set(self, recipe: Recipe) -> None:
        stages, self._method = recipe.in_stages(), recipe.method
        methods = [stage.recipe.method for stage in stages]
        warming = methods == ["sft", recipe.method] != ["sft", "sft"] and recipe.stages[1].keys() <= {"method"}
        self._given = [] if warming else recipe.stages
        self._schedule.set(dict(stages[0].recipe if warming else Recipe()))
        self.data.choose_id(*((stages[0].data, dict(stages[0].map or {})) if warming else (None,)))
        self._rest = _unedited(recipe.stages[0], self._schedule.values) if warming else {}
        self._box.setChecked(warming)
        order = " → ".join(methods).upper()
        self._kept.say(f"This recipe's stages ({order}) keep their own keys.", offer=("Drop them", self._drop))
        self._edited()

    def _drop(self) -> None:
        self._given = []
        self._edited()

    def _edited(self) -> None:
        self._offer.setVisible(not self._given)
        self._body.setVisible(self._warming)
        self._kept.setVisible(bool(self._given))
        rest = ", ".join(f"{key} {'automatic' if value is None else value}" for key, value in self._rest.items())
        self._also.say(rest and f"It also has its own {rest}.")
        self.edited.emit()


def _unedited(stage: Mapping[str, Any], edited: Mapping[str, Any]) -> dict[str, Any]:
    handled = {"method", "data", "map", *edited, *(k for k, readers in METHOD_KEYS.items() if "sft" not in readers)}
    return {key: value for key, value in stage.items() if key not in handled}
