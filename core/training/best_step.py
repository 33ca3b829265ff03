"""Which evaluated step becomes a stage's result."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from .evaluation import Evaluation

BEST_WEIGHTS = "best.weights"
_STATE = "best.json"


@dataclass(frozen=True)
class Choice:
    step: int
    evaluation: Evaluation
    start: Evaluation | None
    """Of the weights that the stage began with."""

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

    def __init__(self, scratch: Path, steps: int, *, enabled: bool) -> None:
        self.weights = scratch / BEST_WEIGHTS
        self._steps, self._enabled = steps, enabled
        self._state = _State()

    def add(self, step: int, evaluation: Evaluation, save: Callable[[Path], None]) -> None:
        """Take a step's evaluation. `save` writes that step's weights to a file."""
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

    def choose(self) -> Choice:
        """Return the last step, unless an earlier one is shown to be better. That one's are then in `weights`."""
        state = self._state
        assert state.newest, "the last step is evaluated"
        is_earlier = state.best is not None and state.best[1].is_shown_better(state.newest[1])
        step, evaluation = state.best if state.best and is_earlier else state.newest
        return Choice(step, evaluation, state.start)

    def write(self, checkpoint: Path) -> None:
        (checkpoint / _STATE).write_bytes(TypeAdapter(_State).dump_json(self._state))
        if self._state.best:
            shutil.copyfile(self.weights, checkpoint / BEST_WEIGHTS)

    def read(self, checkpoint: Path) -> None:
        if (checkpoint / _STATE).exists():
            self._state = TypeAdapter(_State).validate_json((checkpoint / _STATE).read_bytes())
        if self._state.best:
            shutil.copyfile(checkpoint / BEST_WEIGHTS, self.weights)
