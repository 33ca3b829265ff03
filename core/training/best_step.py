"""Compares a stage's evaluations, and keeps the weights of the best step as its result, and tells when to stop."""

import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

if TYPE_CHECKING:
    from .stage_data import StageData

SIGNIFICANT = 1.645
"""Standard errors, for 95% one-sided. Three rows gained with none lost reach it."""
_LOSS_SHARE, _LEAST_LOSS = 0.02, 0.005
"""Losses this close are taken to be the same."""
_SCORES = ("eval_score", "eval_reward")


@dataclass(frozen=True)
class Evaluation:
    figures: dict[str, float] = field(default_factory=dict)
    """Metrics, by their names in `Metric`."""
    scores: list[float | None] = field(default_factory=list)
    """Each row's score or reward, where the task has one. Higher is better."""

    @property
    def score(self) -> float | None:
        return next((self.figures[name] for name in _SCORES if name in self.figures), None)

    @property
    def loss(self) -> float | None:
        return self.figures.get("eval_loss")

    @property
    def reported(self) -> float | None:
        """Return the score or, for a task that has none, the loss."""
        return self.loss if self.score is None else self.score

    @property
    def rank(self) -> tuple[float, float]:
        """Order evaluations by their score, and then by their loss."""
        return -math.inf if self.score is None else self.score, -(self.loss or 0)

    def is_shown_better(self, other: "Evaluation") -> bool:
        """Compare by the task's score, beyond noise; or by the loss, where the other has scored nothing.

        A classifier's loss often rises while its accuracy does, as it grows sure of its few mistakes.
        """
        gains = [a - b for a, b in zip(self.scores, other.scores, strict=False) if a is not None and b is not None]
        if sum(gains) > SIGNIFICANT * math.hypot(*gains):
            return True
        if any(other.scores) or self.loss is None or other.loss is None:
            return False
        # DPO's share of pairs in the right order.
        orders_fewer = self.figures.get("eval_accuracy", 0) < other.figures.get("eval_accuracy", 0)
        return other.loss - self.loss > max(_LOSS_SHARE * self.loss, _LEAST_LOSS) and not orders_fewer

    def describe(self) -> str:
        shown = {"loss": self.loss, "reward": self.figures.get("eval_reward")}
        parts = [f"{name} {value:.4f}" for name, value in shown.items() if value is not None]
        shares = {name: self.figures.get(f"eval_{name}") for name in ("accuracy", "score", "valid")}
        return ", ".join([*parts, *(f"{name} {value:.1%}" for name, value in shares.items() if value is not None)])


BEST_WEIGHTS = "best.weights"
_STATE = "best.json"


@dataclass(frozen=True)
class ChosenStep:
    step: int
    evaluation: Evaluation
    start: Evaluation | None
    """The evaluation of the weights that the stage began with."""
    is_last: bool
    """Whether it is the last step that was trained."""

    @property
    def is_worse_than_start(self) -> bool:
        return self.start is not None and self.start.is_shown_better(self.evaluation)


@dataclass
class _State:
    start: Evaluation | None = None
    best: tuple[int, Evaluation] | None = None
    newest: tuple[int, Evaluation] | None = None
    highest_score: float | None = None
    lowest_loss: float | None = None
    without_gain: int = 0
    """The evaluations since either of those two last changed."""


class BestStep:
    """Keeps the weights of the best evaluation so far. They go into every checkpoint, so a resumed run has them too."""

    def __init__(self, scratch: Path, data: "StageData") -> None:
        self.weights = scratch / BEST_WEIGHTS
        self._steps, self._enabled = data.steps, data.recipe.load_best_model_at_end
        self._patience = data.recipe.early_stopping_patience or math.inf
        self._state = _State()

    def add(self, step: int, evaluation: Evaluation, save: Callable[[Path], None]) -> None:
        """Record a step's evaluation. `save` writes that step's weights to a file."""
        state = self._state
        if not step:
            state.start = evaluation
            return
        is_best = state.best is None or evaluation.rank >= state.best[1].rank
        if self._enabled and evaluation.figures and is_best and step < self._steps:
            save(self.weights)
            state.best = step, evaluation
        state.newest = step, evaluation
        before = state.highest_score, state.lowest_loss
        state.highest_score = max((one for one in (before[0], evaluation.score) if one is not None), default=None)
        state.lowest_loss = min((one for one in (before[1], evaluation.loss) if one is not None), default=None)
        is_stale = evaluation.figures and before == (state.highest_score, state.lowest_loss)
        state.without_gain = state.without_gain + 1 if is_stale else 0

    @property
    def has_ended(self) -> bool:
        """Tell whether the last step has been evaluated, or so many have brought no gain that the stage stops early."""
        state = self._state
        return state.newest is not None and (state.newest[0] == self._steps or state.without_gain >= self._patience)

    def choose(self) -> ChosenStep:
        """Return the last step, unless an earlier one is shown to be better. That one's are then in `weights`."""
        state = self._state
        assert state.newest, "the last step is evaluated"
        best, last = state.best or state.newest, state.newest
        # Among many evaluations of a few rows, some score is high by luck. A loss that went on falling shows it.
        is_earlier = best[1].is_shown_better(last[1]) and (best[1].loss or 0) <= (last[1].loss or 0)
        step, evaluation = best if is_earlier else last
        return ChosenStep(step, evaluation, state.start, step == last[0])

    def write(self, checkpoint: Path) -> None:
        (checkpoint / _STATE).write_bytes(TypeAdapter(_State).dump_json(self._state))
        if self._state.best:
            shutil.copyfile(self.weights, checkpoint / BEST_WEIGHTS)

    def read(self, checkpoint: Path) -> None:
        if (checkpoint / _STATE).exists():
            self._state = TypeAdapter(_State).validate_json((checkpoint / _STATE).read_bytes())
        if self._state.best:
            shutil.copyfile(checkpoint / BEST_WEIGHTS, self.weights)
