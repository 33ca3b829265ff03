"""The recipe keys that were left automatic, each settled with a reason."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ..models.pool import Working
from ..models.sizing import Shape
from ..schema.models import Fit
from ..schema.training import Recipe

MOST_VALIDATION_ROWS = 200
EVALUATIONS = 4


@dataclass
class Choices:
    """A recipe with nothing left automatic, and why."""

    recipe: Recipe
    notes: list[str]

    def decide(self, key: str, value: object, reason: str) -> None:
        if getattr(self.recipe, key) is None:
            self.recipe = self.recipe.model_copy(update={key: value})
            self.notes.append(reason)

    def hold_out(self, rows: int) -> int:
        """Returns how many."""
        automatic = min(0.1, MOST_VALIDATION_ROWS / rows)
        self.decide("validation_split", automatic, f"A tenth of the rows, at most {MOST_VALIDATION_ROWS}, is held out.")
        share = self.recipe.validation_split or 0
        return min(max(1, round(share * rows)), rows - 1) if share else 0

    def schedule(self, shape: Shape, examples: int) -> int:
        """Returns the number of steps."""
        small = shape.parameters < 1e9
        rate, size = (5e-4, "under") if small else (2e-4, "over")
        self.decide("learning_rate", rate, f"The learning rate is {rate:g}, for a model {size} a billion parameters.")
        recipe = self.recipe
        batches = math.ceil(examples / recipe.batch)
        steps = recipe.max_steps or math.ceil(
            recipe.num_train_epochs * math.ceil(batches / recipe.gradient_accumulation_steps)
        )
        every = max(10, math.ceil(steps / EVALUATIONS))
        self.decide("eval_steps", every, f"Validation runs every {every} steps, and at the end.")
        return steps

    def memory(self, shape: Shape, longest: int, examples: int, fit: Callable[[Working], Fit]) -> Working:
        """Gradient checkpointing costs about a third more time, so it is on only if the job would not fit without."""
        tokens = min(self.recipe.batch, examples) * longest

        def job(checkpointing: bool) -> Working:
            rank = self.recipe.lora_r
            return lambda width: shape.job_bytes(rank=rank, tokens=tokens, width=width, checkpointing=checkpointing)

        needed = self.recipe.gradient_checkpointing is None and not fit(job(False)).fits
        reason = "on, as the job would not fit without it" if needed else "off, as there is memory enough"
        self.decide("gradient_checkpointing", needed, f"Gradient checkpointing is {reason}.")
        return job(bool(self.recipe.gradient_checkpointing))
