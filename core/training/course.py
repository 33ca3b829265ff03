"""What a stage learns from, and in which order."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..rollouts.experience import Prompt
from ..rollouts.selector import in_epochs
from ..schema.recipe import Recipe
from .answers import AnswerKind
from .choices import rows_in_a_step


@dataclass(frozen=True)
class Course:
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
class Order:
    """Each step's items, as a trainer takes them."""

    course: Course
    steps_done: int

    def __len__(self) -> int:
        return self.course.steps

    def __iter__(self) -> Iterator[list[Any]]:
        recipe = self.course.recipe
        if recipe.pulls:
            return itertools.repeat([], self.course.steps - self.steps_done)
        steps = in_epochs(self.course.training, rows_in_a_step(recipe), recipe.seed, self.steps_done)
        return itertools.islice(steps, self.course.steps - self.steps_done)
