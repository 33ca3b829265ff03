"""GRPO's rewards: a list to tick, each with its weight and any setting of its own."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from PySide6.QtCore import Signal
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QMenu, QWidget

from greenroom.core.client import Recipe, RewardInfo
from greenroom.core.common.records import Input

from ..bridge.store import WindowState
from ..theme import TIGHT
from ..wording import tooltip
from .basics import Button, Label, Line, check_box, set_tone
from .form import FieldInput
from .layout import column, frame, row

NAME_WIDTH = 150
# Built-in reward -> the recipe's key that it reads, and what leaving that empty means.
_SETTINGS = {
    "regex": ("reward_pattern", "Each row's response"),
    "json_schema": ("reward_schema", "Each row's response, else any JSON"),
    "length": ("reward_length", "As few tokens as possible"),
    "judge": ("judge_model", "The archetype that judges"),
}
KEYS = ("rewards", "reward_weights", *(key for key, _ in _SETTINGS.values()))
_GONE = "No plug-in has this reward now."
_PLUGINS = "Your own are functions named reward_… in the home's plugins folder."


class _Weight(Input):
    weight: float = 1


class _Reward(QWidget):
    edited = Signal()

    def __init__(self, name: str, store: WindowState) -> None:
        super().__init__()
        self.box, self.about = check_box(name), Line(kind="small")
        self.box.setMinimumWidth(NAME_WIDTH)
        self.weight = FieldInput(_Weight, "weight", f"Weight of {name}")
        self.weight.setFixedWidth(76)
        self._weighing = frame(row(Label("Weight", "small"), self.weight))
        self.fields = [self.weight]
        self._more = frame(own := row(margin=(22, 0, 0, TIGHT)))
        if name in _SETTINGS:
            key, unset = _SETTINGS[name]
            self.fields.append(FieldInput(Recipe, key, unset=unset))
            own.addWidget(Label(key, "small", width=NAME_WIDTH - 22))
            own.addWidget(self.fields[-1], 1)
            if key == "judge_model":
                own.addWidget(self._archetype_menu(store))
        self.setLayout(column(row(self.box, (self.about, 1), self._weighing), self._more, gap=TIGHT))
        # So that ticking it does not move the list.
        self.about.setMinimumHeight(30)
        self.box.toggled.connect(self._toggled)
        for field in self.fields:
            field.edited.connect(self.edited)
        self._toggled()

    def _archetype_menu(self, store: WindowState) -> Button:
        """Return a menu of archetypes for the judge's input, in which a version can be typed too."""
        button, menu = Button("Choose the judge"), QMenu(self)

        def choose(name: str) -> None:
            self.fields[-1].set(name)
            self.edited.emit()

        def fill() -> None:
            menu.clear()
            for archetype in store.archetypes.value:
                menu.addAction(archetype.name, partial(choose, archetype.name))

        menu.aboutToShow.connect(fill)
        button.setMenu(menu)
        return button

    def _toggled(self) -> None:
        self._weighing.setVisible(self.box.isChecked())
        self._more.setVisible(self.box.isChecked() and len(self.fields) > 1)
        self.edited.emit()


class RewardList(QWidget):
    edited = Signal()

    def __init__(self, store: WindowState) -> None:
        super().__init__()
        self._store = store
        self._rows: dict[str, _Reward] = {}
        self._list = column(gap=0)
        again = Button("Look again", self._look_again, icon="arrow-clockwise", kind="quiet", tip="For new plug-ins")
        footer = row((Line(_PLUGINS, "small"), 1), again)
        self.setLayout(column(Label("Rewards", "small"), self._list, footer, gap=2))
        store.rewards.changed.connect(self._fill)
        self._fill()

    @property
    def _ticked(self) -> dict[str, _Reward]:
        return {name: reward for name, reward in self._rows.items() if reward.box.isChecked()}

    @property
    def fields(self) -> list[FieldInput]:
        """Return the fields of the ticked rewards."""
        return [field for reward in self._ticked.values() for field in reward.fields]

    @property
    def values(self) -> dict[str, Any]:
        weights = [reward.weight.value for reward in self._ticked.values()]
        settings = {field.name: field.value for field in self.fields if field.name in KEYS}
        return {"rewards": list(self._ticked), "reward_weights": weights if set(weights) - {1} else None, **settings}

    def set(self, recipe: Mapping[str, Any]) -> None:
        weights = dict(zip(recipe["rewards"], recipe["reward_weights"] or [], strict=False))
        for name in recipe["rewards"]:
            self._row(name)
        for name, reward in self._rows.items():
            reward.weight.set(weights.get(name, 1))
            for field in reward.fields[1:]:
                field.set(recipe[field.name])
            reward.box.setChecked(name in recipe["rewards"])
        self._fill()

    def showEvent(self, event: QShowEvent) -> None:
        if self._store.rewards.known and not event.spontaneous():
            self._store.rewards.refresh()

    def _look_again(self) -> None:
        self._store.rewards.refresh()
        # A mended plug-in changes the check too.
        self.edited.emit()

    def _row(self, name: str) -> _Reward:
        if name not in self._rows:
            self._rows[name] = _Reward(name, self._store)
            self._rows[name].edited.connect(self.edited)
            self._list.addWidget(self._rows[name])
        return self._rows[name]

    def _fill(self) -> None:
        known: dict[str, RewardInfo] = {info.name: info for info in self._store.rewards.value}
        for name in known:
            self._row(name)
        for name, reward in self._rows.items():
            info = known.get(name)
            source = f"plugins/{info.plugin}: " if info and info.plugin else ""
            problem = info.problem if info else _GONE
            reward.about.setText(problem or f"{source}{info and info.description}".removesuffix(": "))
            reward.box.setEnabled(not problem or reward.box.isChecked())
            reward.box.setToolTip(tooltip(reward.about.text()))
            set_tone(reward.about, "danger" if problem else "")
            reward.setVisible(info is not None or reward.box.isChecked())
