"""An archetype's automation settings, as a form."""

import tomllib
from typing import Any

from PySide6.QtWidgets import QWidget

from greenroom.core.client import AutomationSettings
from greenroom.core.client.recipes import inline_toml

from ....context import Context
from ....theme import GAP, PAD
from ....widgets.basics import Button, Choice, Label, check_box, text_edit
from ....widgets.form import FieldInput, Fold, captioned, side_by_side
from ....widgets.layout import column, frame, row
from ....widgets.notices import Notice
from ....wording import tooltip

_BY_HAND = ("enabled", "judge_model", "recipe")
_RULE = "Cycles begin only while the engine runs. For it to outlast this window, run `greenroom serve` first."


class AutomationForm(QWidget):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._shown: tuple[str, AutomationSettings] | None = None
        self._dirty = False
        keys = [key for key in AutomationSettings.model_fields if key not in _BY_HAND]
        self._fields = fields = {key: FieldInput(AutomationSettings, key, unset="None") for key in keys}
        self._on, self._judge = check_box("Run automatically"), Choice("Judge")
        self._recipe = text_edit("Recipe keys", "One a line, such as:\nlearning_rate = 2e-4")
        self._save, self.notice = Button("Save", self._submit, kind="primary"), Notice()
        self._rule = Label(_RULE, "small", wrap=True)
        for field in fields.values():
            field.setToolTip(tooltip(field.description))
            field.edited.connect(self._edited)
        self._on.clicked.connect(self._submit)
        self._judge.activated.connect(self._edited)
        self._recipe.textChanged.connect(self._edited)

        def line(*keys: str) -> QWidget:
            return frame(side_by_side(*(fields[key] for key in keys)))

        self._split = {"gradual": line("percent"), "test": line("callers")}
        more = column(
            line("min_trajectories", "min_groups", "min_quality"),
            line("min_reward", "min_gap"),
            line("continue_from", "max_examples"),
            captioned("Recipe keys", self._recipe),
        )
        judge = column(captioned("Judge", self._judge), None, gap=0)
        self.setLayout(
            column(
                row(Label("Automation", "heading"), None, self._on),
                row((line("interval_hours"), 1), (judge, 1), gap=PAD),
                line("method", "strategy"),
                *self._split.values(),
                Fold("More settings", more),
                self._rule,
                self.notice,
                row(None, self._save),
                gap=GAP,
            )
        )

    def draw(self, name: str, settings: AutomationSettings) -> None:
        """Fill in the form. Unsaved edits stay, unless another archetype is chosen."""
        judges = [one.name for one in self._context.store.archetypes.value]
        judges += {settings.judge_model or name} - {*judges}
        self._judge.offer([("No judge", None), *((judge, judge) for judge in judges)])
        same = self._shown is not None and self._shown[0] == name
        if (name, settings) == self._shown or (same and self._dirty):
            return
        self._shown = name, settings
        self._on.setChecked(settings.enabled)
        self._judge.choose(settings.judge_model)
        self._recipe.setPlainText("\n".join(f"{key} = {inline_toml(value)}" for key, value in settings.recipe.items()))
        for key, field in self._fields.items():
            field.set(getattr(settings, key))
        self.notice.hide()
        self._mark(dirty=False)

    def _edited(self) -> None:
        self._mark(dirty=True)

    def _mark(self, *, dirty: bool) -> None:
        self._dirty = dirty
        self._save.setVisible(dirty)
        self._rule.setVisible(self._on.isChecked())
        for strategy, line in self._split.items():
            line.setVisible(self._fields["strategy"].value == strategy)

    def _submit(self) -> None:
        if self._shown is None:
            return
        name = self._shown[0]
        changes: dict[str, Any] = {key: field.value for key, field in self._fields.items()}
        if wrong := [field.title for field in self._fields.values() if not field.valid]:
            self._refused(f"Correct {', '.join(wrong)} first.")
            return
        try:
            changes["recipe"] = tomllib.loads(self._recipe.toPlainText())
        except tomllib.TOMLDecodeError as error:
            self._refused(f"The recipe keys are not TOML: {error}. Write KEY = VALUE, with text in quotes.")
            return
        changes |= {"enabled": self._on.isChecked(), "judge_model": self._judge.value}

        def saved(settings: AutomationSettings) -> None:
            if self._shown and self._shown[0] == name:
                self._shown = None
                self.draw(name, settings)

        self._context.bridge.call(lambda client: client.configure_pipeline(name, **changes), saved, self._refused)

    def _refused(self, problem: str) -> None:
        self._on.setChecked(self._shown is not None and self._shown[1].enabled)
        self.notice.error(problem)
