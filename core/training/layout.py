"""One stage of a run, as it has been worked out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..models.pool import Working
from ..rollouts.consulting import Demand
from ..rollouts.environments.protocol import Environment
from ..rollouts.rewards import Rewards
from ..schema.recipe import Recipe
from ..schema.training import Finding, RunStage
from .answers import AnswerKind
from .checks import Tally
from .choices import MicroBatchSize
from .footprint import Footprint
from .selection import Selection


@dataclass(frozen=True, kw_only=True)
class Layout:
    recipe: Recipe
    """With nothing left automatic but, on the CUDA path, checkpointing."""
    summary: RunStage
    training: Tally
    validation: Tally
    footprint: Footprint
    micro_batch: MicroBatchSize
    findings: list[Finding]
    notes: list[str]
    chosen: Selection | None = None
    """None for a stage that learns from Atropos."""
    rewards: Rewards | None = None
    """For a stage that plays."""
    environment: Environment | None = None
    episode_demands: Sequence[Sequence[Demand]] = ()
    """For each of a few tasks, what one episode asks of other models."""
    answers: AnswerKind = "open"

    @property
    def evaluations(self) -> int:
        """Count them, with that of the starting weights."""
        return 1 + math.ceil(self.summary.steps / (self.recipe.eval_steps or self.summary.steps))

    @property
    def has_replies(self) -> bool:
        return self.chosen is not None and self.chosen.training.table.kind != "text"

    @property
    def working(self) -> Working:
        return self.micro_batch.job(self.footprint)

    @property
    def working_with_rollouts(self) -> Working:
        return self.micro_batch.job_with_rollouts(self.footprint)
