"""Adding a suite, and setting the gate."""

from functools import partial
from typing import Any

from PySide6.QtWidgets import QWidget

from greenroom.core.client import Client, EnvironmentInfo, GatePolicy, RewardInfo
from greenroom.core.schema.evaluation import EPISODES, EXACT, LOSS, SuiteKeys
from greenroom.core.schema.judging import JUDGE

from ...context import Context
from ...theme import PAD
from ...widgets.basics import Choice, Label, line_edit
from ...widgets.data_picker import DataPicker
from ...widgets.dialog import Dialog
from ...widgets.environment_options import OptionFields
from ...widgets.form import FieldInput, captioned, side_by_side
from ...widgets.layout import Bounded, column, frame, row
from ...widgets.notices import JobStarter

_TALLEST_FORM = 440
_KINDS = [
    ("Exact match", EXACT),
    ("Loss", LOSS),
    ("A judge, in both orders", JUDGE),
    ("Episodes of an environment", EPISODES),
]
_TITLES = {
    "episodes": "Episodes",
    "seed": "Seed",
    "max_turns": "Maximum turns",
    "max_tokens": "Maximum reply tokens",
    "max_length": "Maximum total tokens",
    "reward_pattern": "Pattern",
    "reward_schema": "Schema",
    "reward_length": "Target length (tokens)",
}
_KEYS = {
    EXACT: [],
    LOSS: ["max_length"],
    EPISODES: ["episodes", "seed", "max_turns", "max_tokens", "max_length"],
    "regex": ["max_tokens", "reward_pattern"],
    "json_schema": ["max_tokens", "reward_schema"],
    "length": ["max_tokens", "reward_length"],
}


class SuiteDialog(Dialog):
    def __init__(self, context: Context, parent: QWidget) -> None:
        super().__init__(parent, "Add a suite", "Add", "plus")
        self.setMinimumWidth(720)
        self._context, self._archetype = context, ""
        self._environments: list[EnvironmentInfo] = []
        self._name, self._metric = line_edit("Suite's name"), Choice("Scored by", _KINDS)
        self._judge, self._environment = Choice("Judge"), Choice("Environment")
        self.data, self._options = DataPicker(context, title="Held-out data"), OptionFields()
        self._job = JobStarter(context.bridge, self.notice, self._enable)
        self._fields = {key: FieldInput(SuiteKeys, key, title) for key, title in _TITLES.items()}
        self._boxes = {key: frame(column(captioned(one.title, one), None)) for key, one in self._fields.items()}
        self._judging = frame(captioned("Judge", self._judge))
        self._playing = frame(column(captioned("Environment", self._environment), self._options))
        top = row((captioned("Scored by", self._metric), 1), (captioned("Name", self._name), 1), gap=PAD)
        keys = row(*((box, 1) for box in self._boxes.values()), gap=PAD)
        body = column(top, self._judging, self.data, self._playing, keys, gap=PAD)
        self.fill(Bounded(body, _TALLEST_FORM), None, self._job)
        for choice in (self._metric, self._environment, self._judge):
            choice.activated.connect(self._draw)
        for signal in (self.data.changed, *(field.edited for field in self._fields.values())):
            signal.connect(self._enable)
        self.rejected.connect(self._job.stop)

    def begin(self, archetype: str) -> None:
        store = self._context.store
        self._archetype = archetype
        self.title.setText(f"Add a suite to {archetype}")
        self._name.clear()
        self.notice.hide()
        self._judge.offer([("Choose who judges", None), *((one.name, one.name) for one in store.archetypes.value)])
        # Afresh, as plug-ins come and go with no event.
        self._context.bridge.call(
            lambda client: (client.rewards(), client.environments()),
            lambda found: self._listed(*found),
            self.notice.error,
            key=self,
        )
        self._draw()
        self.open()

    def _listed(self, rewards: list[RewardInfo], environments: list[EnvironmentInfo]) -> None:
        names = [one.name for one in rewards if not one.problem and one.name not in (EXACT, JUDGE)]
        self._metric.offer([*_KINDS, *((f"Reward: {name}", name) for name in names)])
        self._environments = [one for one in environments if not one.problem]
        self._environment.offer((one.name, one.name) for one in self._environments)
        self._draw()

    @property
    def _keys(self) -> list[str]:
        return _KEYS.get(self._metric.value, ["max_tokens"])

    def _draw(self) -> None:
        metric = self._metric.value
        self._judging.setVisible(metric == JUDGE)
        self._playing.setVisible(metric == EPISODES)
        self.data.setVisible(metric != EPISODES)
        for key, box in self._boxes.items():
            box.setVisible(key in self._keys)
        environment = self._environment.value or ""
        self._options.offer(next((one.options for one in self._environments if one.name == environment), []))
        self._name.setPlaceholderText((environment if metric == EPISODES else metric).replace("_", "-"))
        self._enable()

    def _enable(self) -> None:
        source = self._environment.value if self._metric.value == EPISODES else self.data.ready
        valid = all(self._fields[key].valid for key in self._keys)
        judged = self._metric.value != JUDGE or self._judge.value is not None
        self.submit.setEnabled(bool(source) and valid and judged and not self._job.busy)

    def proceed(self) -> None:
        archetype, metric, name = self._archetype, self._metric.value, self._name.text() or self._name.placeholderText()
        keys: dict[str, Any] = {"metric": metric} | {key: self._fields[key].value for key in self._keys}
        if metric == EPISODES:
            keys |= {"environment": self._environment.value, "environment_options": self._options.value}
        elif ready := self.data.ready:
            judge = self._judge.value if metric == JUDGE else None
            keys |= {"data": ready.dataset, "map": ready.columns, "judge_model": judge}
        add = partial(Client.add_suite, name=archetype, suite=name, **keys)
        self._job.start("Checking the suite", add, lambda _: self.accept())


class GateDialog(Dialog):
    def __init__(self, context: Context, parent: QWidget) -> None:
        super().__init__(parent, "Gate", "Save")
        self.setMinimumWidth(560)
        self._bridge, self._archetype = context.bridge, ""
        rules = [("Better than the live version", "better"), ("elizaOS: 95% of the best score", "elizaos")]
        self._preset, self._rule = Choice("Rule", rules), Label(wrap=True)
        titles = {"margin": "Margin", "confidence": "Confidence", "min_items": "Minimum items"}
        self._fields = {key: FieldInput(GatePolicy, key, title) for key, title in titles.items()}
        about = "The margin is in the suite's units: 0.02 is two points. Below 0 allows a loss."
        hint = Label(about, "small", wrap=True)
        self.fill(captioned("Rule", self._preset), side_by_side(*self._fields.values()), hint, self._rule)
        for signal in (self._preset.activated, *(field.edited for field in self._fields.values())):
            signal.connect(self._draw)

    def begin(self, archetype: str, policy: GatePolicy) -> None:
        self._archetype = archetype
        self.title.setText(f"The gate of {archetype}")
        self._preset.choose(policy.preset)
        for key, field in self._fields.items():
            field.set(getattr(policy, key))
        self.notice.hide()
        self._draw()
        self.open()

    @property
    def _policy(self) -> GatePolicy:
        return GatePolicy(preset=self._preset.value, **{key: field.value for key, field in self._fields.items()})

    def _draw(self) -> None:
        for key in ("margin", "confidence"):
            self._fields[key].setEnabled(self._preset.value != "elizaos")
        self._rule.setText(self._policy.rule)
        self.submit.setEnabled(all(field.valid for field in self._fields.values()))

    def proceed(self) -> None:
        archetype, keys = self._archetype, self._policy.model_dump()
        self._bridge.call(lambda c: c.edit_gate(archetype, **keys), lambda _: self.accept(), self.notice.error)
