"""Estimates a stage's memory, for a micro-batch of any size."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ...common.units import MB
from ...models.memory.dims import ModelDims
from ...models.pool import MemoryEstimate
from ...schema.recipe import Recipe
from .step_plan import SPREAD, StepPlan, adapter_bytes, step_plans

_CHAT_TOKENS, _ENGINE_BYTES = 4096, 512 * MB
"""A chat beside the run needs a KV cache, and the CUDA runner its graphs."""
_DIVERGENCE_COLUMNS, _DIVERGENCE_ROWS = 32768, 1536
"""TRL compares so many of the vocabulary at once, in float32 tiles with about this many rows between them."""


class TeacherSize(NamedTuple):
    shape: ModelDims
    extra: int
    """The tokens by which its prompts are longer than the student's."""

    def pass_bytes(self, tokens: int, rows: int, fast: bool, width: int) -> int:
        """Return what it takes to read a micro-batch of the student's, a layer at a time, and compare with it."""
        shape, read = self.shape, tokens + self.extra * (1 if fast else rows)
        layer = width * (read * (8 * shape.hidden + 3 * shape.intermediate) + 4 * rows * self.extra * shape.kv_width)
        return layer + 4 * min(shape.vocabulary, _DIVERGENCE_COLUMNS) * (_DIVERGENCE_ROWS + shape.hidden)


@dataclass(frozen=True)
class StageMemory:
    shape: ModelDims
    recipe: Recipe
    longest: int
    """The longest row's tokens; for GRPO and distillation, the longest prompt's."""
    shared: int
    """The length of the prefix that all rows share."""
    completion: int
    """The longest completion, where there are any."""
    mean: float = 0
    """The mean of the same lengths as `longest`."""
    teacher: TeacherSize | None = None

    def tokens(self, rows: int, fast: bool) -> int:
        recipe, shared = self.recipe, min(self.shared, self.longest) if fast else 0
        if not recipe.reads_prompts:
            return shared + (2 if recipe.method == "dpo" else 1) * rows * (self.longest - shared)
        # A micro-batch may begin in the middle of a group.
        prompts = min(rows, math.ceil(rows / recipe.group_size) + 1) if fast else rows
        return shared + prompts * (self.longest - shared) + rows * self.completion

    def job(self, rows: int, *, checkpointing: bool, fast: bool) -> MemoryEstimate:
        tokens, rank = self.tokens(rows, fast), self.recipe.lora_r

        def size(width: int) -> int:
            teaching = self.teacher.pass_bytes(tokens, rows, fast, width) if self.teacher else 0
            return teaching + self.shape.job_bytes(rank=rank, tokens=tokens, width=width, checkpointing=checkpointing)

        return size

    def plans(self) -> list[StepPlan]:
        """Return the CUDA path's ways to run a step, from the fastest to the smallest."""
        recipe, rows = self.recipe, self.recipe.batch * self.recipe.gradient_accumulation_steps
        typical = math.ceil(self.shared + SPREAD * max(0, self.mean - self.shared))
        usual = replace(self, longest=min(self.longest, typical)).tokens(rows, fast=True)
        sizes = self.shape.layers, self.tokens(1, fast=True), usual, self.tokens(rows, fast=False)
        # Graphs would keep the memory that rollouts need.
        return list(step_plans(*sizes, checkpointing=recipe.gradient_checkpointing, graphs=not self._plays_here))

    def planned_job(self, plan: StepPlan) -> MemoryEstimate:
        return lambda width: self.at_rest(width) + plan.activation_bytes(self.shape, self.recipe.lora_r, width)

    def at_rest(self, width: int) -> int:
        """Return what the CUDA path keeps between steps."""
        return adapter_bytes(self.shape, self.recipe.lora_r, width)

    def chat_bytes(self, width: int) -> int:
        return self.shape.sequence_bytes(_CHAT_TOKENS, width) + _ENGINE_BYTES

    @property
    def _plays_here(self) -> bool:
        return self.recipe.plays and (self.teacher is not None or self.recipe.sync_method != "nccl")

    @property
    def alternates(self) -> bool:
        """Whether rollouts are sampled only while the trainer waits for them."""
        recipe = self.recipe
        return self._plays_here and not recipe.pulls and recipe.sync_style == "fixed" and not recipe.scheduled_lag

    def rollout_bytes(self, rollouts: int, width: int) -> int:
        own = self.shape.sequence_bytes(self.longest + self.completion, width, rollouts)
        return own + self.shape.cache_bytes(self.teacher.extra if self.teacher else 0, width) if self._plays_here else 0

    def with_rollouts(self, job: MemoryEstimate, *, on_cuda_path: bool = False) -> MemoryEstimate:
        """Add room for a group's KV cache, which the inference engine reserves itself."""
        group = partial(self.rollout_bytes, self.recipe.group_size)
        if on_cuda_path and self.alternates:
            return lambda width: max(job(width), self.at_rest(width) + group(width))
        return lambda width: job(width) + group(width)
