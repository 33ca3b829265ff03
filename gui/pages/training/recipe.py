"""The inputs of a recipe. Only the keys that its method reads are shown, and sent."""

from functools import partial
from typing import Any

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QButtonGroup, QWidget

from greenroom.core.client import Recipe
from greenroom.core.client.recipe_file import plays
from greenroom.core.schema.atropos import ATROPOS
from greenroom.core.schema.budget import BudgetKeys
from greenroom.core.schema.data import Kind
from greenroom.core.schema.exploration import PLAYING_KEYS
from greenroom.core.schema.names import BASE
from greenroom.core.schema.recipe import LIVE, METHOD_KEYS, Method

from ...context import Context
from ...theme import PAD, TIGHT
from ...widgets import rewards
from ...widgets.archetype_choice import ArchetypeChoice
from ...widgets.basics import Button, Choice, Label
from ...widgets.form import captioned
from ...widgets.layout import column, frame, row
from . import environment
from .options import Options
from .stages import TITLES, Schedule, Stages
from .teacher import TeacherChoice

_METHODS: dict[Method, str] = {
    "sft": "Learns to imitate example replies.",
    "dpo": "Learns from chosen and rejected replies, or from scored ones.",
    "grpo": "Answers each prompt several times, and learns from the answers that the rewards favour.",
    "distill": "Answers each prompt, and is corrected by a teacher: a larger model, or a long system prompt.",
}
_FOR_DATA: dict[Kind, Method] = {"preference": "dpo", "scored": "dpo", "prompts": "grpo"}
_BY_METHOD = ("beta", "per_device_train_batch_size")
_FROM_VERSION = ("lora_r", "lora_alpha", "lora_target_modules", "template")
_IN_AN_ENVIRONMENT = ("num_tasks", "max_turns")
_OFFLINE = "With no reward ticked, it learns offline from the scores in this data."


class RecipeFields(QWidget):
    edited = Signal()

    def __init__(self, context: Context, who: ArchetypeChoice, data: QWidget, validation: QWidget) -> None:
        """Lay out the recipe's inputs, with the run's other inputs among them."""
        super().__init__()
        self._store, self._who = context.store, who
        self.method: Method = "sft"
        self._decided = False
        """Whether the method is the user's choice. Until it is, it follows the data."""
        self._copied = False
        """Whether the keys are an earlier run's, with its automatic choices filled in."""
        self._kind: Kind | None = None
        self._buttons = {m: Button(m.upper(), partial(self._pick, m), kind="option", tip=_METHODS[m]) for m in _METHODS}
        group = QButtonGroup(self)
        for button in self._buttons.values():
            button.setCheckable(True)
            group.addButton(button)
        self._start, self._preset = Choice("Continue from"), Choice("Preset")
        self._about, self._inherited = Label(kind="small", wrap=True), Label(kind="small", wrap=True)
        self._schedule, self._rewards = Schedule(), rewards.RewardList(context.store)
        self.stages = Stages(context)
        self._environment, self._offline = environment.EnvironmentFields(context), Label(kind="small", wrap=True)
        self._teacher = TeacherChoice(context.store)
        self._teaching = frame(column(captioned("Teacher", self._teacher)))
        elsewhere = ("method", "teacher", "start_from", "stages", *TITLES, *rewards.KEYS, *environment.KEYS)
        self.options = Options(elsewhere, validation)

        whose = row((captioned("Archetype", who), 1), (captioned("Continue from", self._start), 1), gap=PAD)
        methods = captioned("Method", row(*self._buttons.values(), gap=TIGHT))
        how = row((methods, 1), (captioned("Preset", self._preset), 1), gap=PAD)
        heads = (column(whose, self._inherited, gap=TIGHT), column(how, self._about, gap=TIGHT))
        sources = (self._teaching, self._environment, data, self._offline, self._rewards)
        self.setLayout(column(*heads, *sources, self._schedule, self.stages, self.options, gap=PAD))

        for part in (self._schedule, self._rewards, self.options):
            part.edited.connect(self.edited)
        self.stages.edited.connect(self._arrange)
        self._environment.edited.connect(self._arrange)
        self._start.activated.connect(self._arrange)
        self._teacher.activated.connect(self._arrange)
        self._preset.activated.connect(self._apply_preset)
        who.currentIndexChanged.connect(lambda: self._offer_versions(None))
        self._store.archetypes.changed.connect(self._keep_start)
        self._store.presets.changed.connect(self._offer_presets)
        self._offer_presets()
        self._offer_versions(None)

    @property
    def values(self) -> dict[str, Any]:
        keys = {"method": self.method, "start_from": self._start.value, "stages": self.stages.value}
        keys |= self._schedule.values | {field.name: field.value for field in self.options.fields}
        keys |= {"teacher": self._teacher.value} if "distill" in self._methods else {}
        keys |= self._environment.values if self._offers_environment else {}
        return keys | self._rewards.values if self._offers_rewards else keys

    @property
    def _offers_rewards(self) -> bool:
        """Return whether rewards apply. Atropos gives its own scores, unless a stage has another environment."""
        pulls = self._environment.name == ATROPOS and not any("environment" in stage for stage in self.stages.value)
        return "grpo" in self._methods and not pulls

    @property
    def _offers_environment(self) -> bool:
        """Return whether an environment applies. SFT keeps one that is chosen, and learns from its demonstrations."""
        return "grpo" in self._methods or (self.method == "sft" and self._environment.name is not None)

    @property
    def plays(self) -> bool:
        return plays(self.values)

    @property
    def obstacle(self) -> str | None:
        """Return what must be done before the recipe can be checked."""
        rewarded = self._offers_rewards
        fields = (*(self._rewards.fields if rewarded else ()), *self._schedule.fields, *self.options.fields)
        if invalid := [*(field.title for field in fields if not field.valid), *self.stages.invalid]:
            return f"Correct {', '.join(invalid)} first."
        if "distill" in self._methods and not any(keys.get("teacher") for keys in (self.values, *self.stages.value)):
            return "Choose a teacher to learn from."
        # A stage's own data may be scored too, which only the engine's check knows.
        scored = self._kind == "scored" or any(s.get("data") and s.get("method") != "sft" for s in self.stages.value)
        ticked = any(keys.get("rewards") for keys in (self._rewards.values, *self.stages.value))
        if rewarded and not (ticked or scored or self.plays):
            return "Tick at least one reward for GRPO to learn from, or pick an environment."
        return (self._environment.obstacle if self._offers_environment else None) or self.stages.obstacle

    @property
    def _methods(self) -> set[str]:
        return {self.method, *(str(stage.get("method", self.method)).lower() for stage in self.stages.value)}

    def set(self, recipe: Recipe) -> None:
        self._preset.choose(None)
        self._rewards.set(dict(recipe))
        self._environment.set(dict(recipe))
        self._teacher.set(recipe.teacher)
        archetype = self._store.archetype(self._who.value)
        start = archetype.live_version if archetype and recipe.start_from == LIVE else recipe.start_from
        self._fill(recipe)
        self._copied = True
        self._offer_versions(None if start == BASE else start)

    def reset(self, start_from: str | None = None) -> None:
        """Return every key to its default, and let the method follow the data again."""
        self.set(Recipe(start_from=start_from))
        self._decided = self._copied = False
        self.refresh(self._kind)

    def refresh(self, kind: Kind | None) -> None:
        """Take the method that reads this kind of data, unless the user has chosen one."""
        self._kind = kind
        if kind and not self._decided and (method := _FOR_DATA.get(kind, "sft")) != self.method:
            self._switch_to(method)
        else:
            self._arrange()

    def _fill(self, recipe: Recipe) -> None:
        self.method, self._decided, self._copied = recipe.method, True, False
        self._schedule.set(dict(recipe))
        self.options.set(dict(recipe))
        self.stages.set(recipe)
        self._arrange()

    def _pick(self, method: Method) -> None:
        if method != self.method and self._preset.value:
            # One method's rates and lengths would harm another.
            self._preset.choose(None)
            self._fill(Recipe(method=method))
        elif method != self.method and self._copied:
            self._copied = False
            self._schedule.set(self._schedule.values | {"learning_rate": None})
            self.options.set(dict.fromkeys(_BY_METHOD))
        self._decided = True
        self._switch_to(method)

    def _switch_to(self, method: Method) -> None:
        self.method = method
        self.stages.lead_to(method)
        self._arrange()

    def _apply_preset(self) -> None:
        preset = self._preset.value
        recipe = Recipe.parse(preset.keys) if preset else Recipe(method=self.method)
        if recipe.rewards:
            self._rewards.set(dict(recipe))
        if recipe.environment:
            self._environment.set(dict(recipe))
        self._fill(recipe)

    def _offer_presets(self) -> None:
        self._preset.offer([("Defaults", None), *((preset.name, preset) for preset in self._store.presets.value)])

    def _keep_start(self) -> None:
        self._offer_versions(self._start.value)

    def _offer_versions(self, chosen: str | None) -> None:
        archetype = self._store.archetype(self._who.value)
        versions = reversed(archetype.versions) if archetype else ()
        titles = {v.version: f"{v.version} (live)" if v.live else v.version for v in versions}
        if chosen:
            # One that has gone stays chosen, so that the check says so and the base is not trained by mistake.
            titles.setdefault(chosen, chosen)
        self._start.offer([("The base model", None), *((title, version) for version, title in titles.items())])
        self._start.choose(chosen)
        self._arrange()

    def _arrange(self) -> None:
        methods, start, preset = self._methods, self._start.value, self._preset.value
        self._buttons[self.method].setChecked(True)
        self._about.setText(preset.description if preset else _METHODS[self.method])
        self._inherited.say(start and f"The adapter's rank, alpha, layers and template are those of {start}.")
        self._teaching.setVisible("distill" in methods)
        self._rewards.setVisible(self._offers_rewards)
        self._environment.setVisible(self._offers_environment)
        self._offline.say(_OFFLINE if "grpo" in methods and self._kind == "scored" and not self.plays else None)
        self.stages.tell_of_environment(self.plays and self._environment.name != ATROPOS)
        self.stages.setVisible(self.stages.applies)
        unread = [key for key, readers in METHOD_KEYS.items() if methods.isdisjoint(readers)]
        unread += [] if self._offers_rewards else BudgetKeys.model_fields
        unread += PLAYING_KEYS if "grpo" in methods and not self._offers_rewards else []
        unread += [] if self.plays else _IN_AN_ENVIRONMENT
        self.options.leave_out([*unread, *(_FROM_VERSION if start else ())])
        self.edited.emit()
