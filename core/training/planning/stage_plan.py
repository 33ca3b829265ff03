"""The plan of one stage: its settled recipe, rows, memory and findings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...models.pool import MemoryEstimate
from ...rollouts.aux_models import CallEstimate
from ...rollouts.environments.base import Environment
from ...rollouts.rewards.recipe_rewards import Rewards
from ...schema.recipe import Recipe
from ...schema.training import Finding, RunStage
from .answers import AnswerKind
from .auto_config import MicroBatchSize, rows_in_a_step
from .checks import LengthStats
from .memory_estimate import StageMemory
from .selection import DataSelection
from .teacher import TeacherPlan

REFIT_REPEATS = 4
"""A refit is one pass over the training rows, with each held-out row mixed in so many times."""
_REFIT_RATE = 0.3


@dataclass(frozen=True, kw_only=True)
class StagePlan:
    recipe: Recipe
    """The recipe with nothing left automatic but, on the CUDA path, checkpointing."""
    summary: RunStage
    training: LengthStats
    validation: LengthStats
    memory: StageMemory
    micro_batch: MicroBatchSize
    findings: list[Finding]
    notes: list[str]
    chosen: DataSelection | None = None
    """None for a stage that learns from an `ExternalSource`."""
    rewards: Rewards | None = None
    """Set for a stage whose rollouts the explorer scores."""
    environment: Environment | None = None
    episode_calls: Sequence[Sequence[CallEstimate]] = ()
    """One episode's calls to auxiliary models, for each of a few tasks."""
    answers: AnswerKind = "open"
    teacher: TeacherPlan | None = None

    def refit(self) -> "StagePlan":
        """Return the stage that follows this one to learn its held-out rows too."""
        recipe, summary = self.recipe, self.summary
        rows = summary.train_rows + REFIT_REPEATS * summary.validation_rows
        steps = math.ceil(rows / rows_in_a_step(recipe))
        rate = _REFIT_RATE * (recipe.learning_rate or 0)
        keys = {"learning_rate": rate, "lr_scheduler_type": "linear", "warmup_steps": None, "eval_steps": None}
        place = {"first_step": summary.first_step + summary.steps, "steps": steps, "refit": True}
        size = {"train_rows": summary.train_rows + summary.validation_rows, "validation_rows": 0}
        return replace(
            self,
            recipe=recipe.model_copy(update=keys),
            summary=summary.model_copy(update=place | size),
            validation=replace(self.validation, lengths=[], rows=0),
            findings=[],
            notes=[],
        )

    @property
    def evaluations(self) -> int:
        """The number of evaluations, with that of the starting weights."""
        return 1 + math.ceil(self.summary.steps / (self.recipe.eval_steps or self.summary.steps))

    @property
    def has_replies(self) -> bool:
        return self.chosen is not None and self.chosen.training.table.kind != "text"

    @property
    def working(self) -> MemoryEstimate:
        return self.micro_batch.job(self.memory)

    @property
    def working_with_rollouts(self) -> MemoryEstimate:
        return self.micro_batch.job_with_rollouts(self.memory)


def scored(plans: Sequence[StagePlan]) -> list[StagePlan]:
    """Return the recipe's own stages, without a refit."""
    return [plan for plan in plans if not plan.summary.refit]
