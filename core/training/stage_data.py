"""What a stage learns from, and in which order."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..rollouts.selector import in_epochs
from ..rollouts.types import Prompt
from ..schema.recipe import Recipe
from .planning.answers import AnswerKind
from .planning.auto_config import rows_in_a_step


@dataclass(frozen=True)
class StageData:
    """One stage's work. The items are its method's."""

    recipe: Recipe
    steps: int
    training: Sequence[Any]
    validation: Sequence[Any]
    samples: Sequence[Prompt]
    is_continued: bool
    """The reference is then the adapter as it is at the start, and otherwise the bare base."""
    answers: AnswerKind = "open"
    questions: Sequence[Prompt] = ()
    """The held-out prompts, where their replies can be scored against their references."""
    longest_answer: int = 0
    """Of those references, in tokens."""


@dataclass(frozen=True)
class StepSampler:
    """Each step's items, as a trainer takes them."""

    stage_data: StageData
    steps_done: int

    def __len__(self) -> int:
        return self.stage_data.steps

    def __iter__(self) -> Iterator[list[Any]]:
        recipe = self.stage_data.recipe
        if recipe.pulls:
            return itertools.repeat([], self.stage_data.steps - self.steps_done)
        steps = in_epochs(self.stage_data.training, rows_in_a_step(recipe), recipe.seed, self.steps_done)
        return itertools.islice(steps, self.stage_data.steps - self.steps_done)
