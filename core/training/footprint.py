"""A stage's memory, for a micro-batch of any size."""

import math
from dataclasses import dataclass

from ..models.pool import Working
from ..models.sizing import Shape
from ..schema.recipe import Recipe


@dataclass(frozen=True)
class Footprint:
    shape: Shape
    recipe: Recipe
    longest: int
    """Of the rows; for GRPO, of the prompts."""
    shared: int
    """The tokens that all rows open with."""
    completion: int
    """For GRPO: the most that follow a prompt."""

    def tokens(self, rows: int, fast: bool) -> int:
        recipe, shared = self.recipe, min(self.shared, self.longest) if fast else 0
        if recipe.method != "grpo":
            return shared + (2 if recipe.method == "dpo" else 1) * rows * (self.longest - shared)
        # A micro-batch may begin in the middle of a group.
        prompts = min(rows, math.ceil(rows / recipe.num_generations) + 1) if fast else rows
        return shared + prompts * (self.longest - shared) + rows * self.completion

    def job(self, rows: int, *, checkpointing: bool, fast: bool) -> Working:
        tokens, rank = self.tokens(rows, fast), self.recipe.lora_r
        return lambda width: self.shape.job_bytes(rank=rank, tokens=tokens, width=width, checkpointing=checkpointing)

    def with_rollouts(self, job: Working) -> Working:
        """The inference engine reserves their cache itself, and needs room for a group at least."""
        here = self.recipe.plays and self.recipe.sync_method != "nccl"
        tokens = self.recipe.num_generations * (self.longest + self.completion) if here else 0
        return lambda width: job(width) + self.shape.cache_bytes(tokens, width)
