"""What a trainer is given."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...rollouts.rewards import Rewards
from ...schema.recipe import Recipe
from ..checkpoints import Checkpoints
from ..choices import rows_in_a_step
from ..control import Control
from ..items import Prompt
from ..progress import Recorder
from ..speaker import Speaker


@dataclass(frozen=True)
class Course:
    """One stage's work. The items are its method's."""

    recipe: Recipe
    steps: int
    training: Sequence[Any]
    validation: Sequence[Any]
    samples: Sequence[Prompt]
    rewards: Rewards | None
    is_continued: bool
    """The reference is then the adapter as it is at the start, and otherwise the bare base."""


@dataclass(frozen=True)
class Supervision:
    """How the engine watches and steers a trainer."""

    control: Control
    recorder: Recorder
    checkpoints: Checkpoints
    speaker: Speaker
    scratch: Path


@dataclass(frozen=True)
class Order:
    """Each step's items. They depend on the seed and the step alone, so a run can resume at any step."""

    course: Course
    steps_done: int

    def __len__(self) -> int:
        return self.course.steps

    def __iter__(self) -> Iterator[list[Any]]:
        items, size = self.course.training, rows_in_a_step(self.course.recipe)
        shuffled: list[Any] = []
        for step in range(self.steps_done, self.course.steps):
            epoch, place = divmod(step, math.ceil(len(items) / size))
            if place == 0 or not shuffled:
                shuffled = random.Random(f"{self.course.recipe.seed}/{epoch}").sample(items, len(items))
            yield shuffled[place * size : (place + 1) * size]
