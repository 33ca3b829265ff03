"""A stage's tokenized data, and the order in which it is trained on."""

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
    """A stage's settled recipe and its items, whose type depends on the method."""

    recipe: Recipe
    steps: int
    training: Sequence[Any]
    validation: Sequence[Any]
    samples: Sequence[Prompt]
    is_continued: bool
    """Whether it starts from an adapter, which is then the reference. Otherwise the bare base is."""
    answers: AnswerKind = "open"
    questions: Sequence[Prompt] = ()
    """The held-out prompts, where their replies can be scored against their references."""
    longest_answer: int = 0
    """The longest of those references, in tokens."""


@dataclass(frozen=True)
class StepSampler:
    """Yields each step's items, in place of a data loader."""

    data: StageData
    steps_done: int

    def __len__(self) -> int:
        return self.data.steps

    def __iter__(self) -> Iterator[list[Any]]:
        recipe = self.data.recipe
        if recipe.pulls:
            return itertools.repeat([], self.data.steps - self.steps_done)
        steps = in_epochs(self.data.training, rows_in_a_step(recipe), recipe.seed, self.steps_done)
        return itertools.islice(steps, self.data.steps - self.steps_done)
