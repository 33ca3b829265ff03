"""A stage's tokenized data, and the order in which it is trained on."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..rollouts.selector import in_epochs
from ..rollouts.types import Prompt
from ..schema.archetypes import ClosedOutput
from ..schema.recipe import Recipe
from .augmentation import Augmenter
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
    metric: str | None = None
    """What the held-out rows are scored by, as in `Run.metric`."""
    questions: Sequence[Prompt] = ()
    """The held-out prompts, where their replies can be scored against their references."""
    longest_answer: int = 0
    """The longest of those references, in tokens, with room for a model that thinks first."""
    closed: ClosedOutput | None = None
    """What the weights' replies are kept to, here as when they are served."""
    grammar: str | None = None
    """The same, as a Lark grammar."""
    pause_at: int | None = None
    """The step of this stage after which the run waits for its sweep."""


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
        steps = itertools.islice(steps, self.data.steps - self.steps_done)
        return self._varied(steps) if recipe.augment and recipe.method == "sft" else steps

    def _varied(self, steps: Iterator[list[Any]]) -> Iterator[list[Any]]:
        augmenter = Augmenter(self.data.training)
        for step, rows in enumerate(steps, start=self.steps_done):
            dice = random.Random(f"{self.data.recipe.seed}/augment/{step}")
            yield [augmenter.vary(row, dice) for row in rows]
