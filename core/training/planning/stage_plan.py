"""The plan of one stage: its settled recipe, rows, memory and findings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...models.pool import MemoryEstimate
from ...rollouts.aux_models import CallEstimate
from ...rollouts.environments.base import Environment
from ...rollouts.rewards.recipe_rewards import Rewards
from ...schema.recipe import Recipe
from ...schema.training import Finding, RunStage
from .answers import AnswerKind
from .auto_config import MicroBatchSize
from .checks import LengthStats
from .memory_estimate import StageMemory
from .selection import DataSelection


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
    """Set for a stage whose rollouts the explorer makes."""
    environment: Environment | None = None
    episode_calls: Sequence[Sequence[CallEstimate]] = ()
    """One episode's calls to auxiliary models, for each of a few tasks."""
    answers: AnswerKind = "open"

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
