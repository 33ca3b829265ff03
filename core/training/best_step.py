"""Compares a stage's evaluations, and keeps the weights of the best step as its result."""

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
        shares = {"accuracy": self.figures.get("eval_accuracy"), "score": self.figures.get("eval_score")}
        return ", ".join([*parts, *(f"{name} {value:.1%}" for name, value in shares.items() if value is not None)])


BEST_WEIGHTS = "best.weights"
_STATE = "best.json"


@dataclass(frozen=True)
class ChosenStep:
    step: int
    evaluation: Evaluation
    start: Evaluation | None
    """The evaluation of the weights that the stage began with."""

    @property
    def is_worse_than_start(self) -> bool:
        return self.start is not None and self.start.is_shown_better(self.evaluation)


@dataclass
class _State:
    start: Evaluation | None = None
    best: tuple[int, Evaluation] | None = None
    newest: tuple[int, Evaluation] | None = None


class BestStep:
    """Keeps the weights of the best evaluation so far. They go into every checkpoint, so a resumed run has them too."""

    def __init__(self, scratch: Path, data: "StageData") -> None:
        self.weights = scratch / BEST_WEIGHTS
        self._steps, self._enabled = data.steps, data.recipe.load_best_model_at_end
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

    @property
    def has_ended(self) -> bool:
        return self._state.newest is not None and self._state.newest[0] == self._steps

    def choose(self) -> ChosenStep:
        """Return the last step, unless an earlier one is shown to be better. That one's are then in `weights`."""
        state = self._state
        assert state.newest, "the last step is evaluated"
        is_earlier = state.best is not None and state.best[1].is_shown_better(state.newest[1])
        step, evaluation = state.best if state.best and is_earlier else state.newest
        return ChosenStep(step, evaluation, state.start)

    def write(self, checkpoint: Path) -> None:
        (checkpoint / _STATE).write_bytes(TypeAdapter(_State).dump_json(self._state))
        if self._state.best:
            shutil.copyfile(self.weights, checkpoint / BEST_WEIGHTS)

    def read(self, checkpoint: Path) -> None:
        if (checkpoint / _STATE).exists():
            self._state = TypeAdapter(_State).validate_json((checkpoint / _STATE).read_bytes())
        if self._state.best:
            shutil.copyfile(checkpoint / BEST_WEIGHTS, self.weights)
