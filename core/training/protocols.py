"""What varies between runs: where a stage is trained, where GRPO's groups come from, and what samples them.

`app.py` registers the implementations. It imports them as the engine starts, so their modules import torch lazily.
Rollout sources and sampler backends travel to workers in a `StageSpec`, so they must be picklable.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from ..rollouts.types import Experience
from .best_step import Evaluation

if TYPE_CHECKING:
    from ..models.adapters import Adapter
    from ..models.loading import Weights
    from ..models.pool import MemoryEstimate
    from ..rollouts.sampler import Sampler
    from ..schema.models import Fit
    from ..schema.recipe import Recipe
    from ..schema.training import Finding, Run
    from .context import StageContext
    from .control import Control
    from .evaluator import EvalSampler
    from .planning.planner import RunPlanner
    from .planning.preparation import Prepared
    from .planning.stage_plan import StagePlan
    from .services import TrainingServices

Groups = list[list[Experience]]
TrainStage = Callable[["StageContext"], bool]
"""Trains a stage. Returns True with an adapter in `context.out`, or False if it was halted and saved a checkpoint."""


class Launcher(Protocol):
    """Trains stages in one kind of place. The recipe's `launcher` selects it."""

    in_engine: ClassVar[bool] = False
    """Whether it trains in the engine's process, on the base that serves chat."""
    manages_memory: ClassVar[bool] = False
    """Whether it chooses the micro-batch, checkpointing and optimizer itself, so that the planner does not."""

    def complete_recipe(self, services: TrainingServices, recipe: Recipe) -> Recipe:
        """Fill in the launcher's automatic keys. This comes before planning, as the steps may depend on them."""
        return recipe

    def fit(self, planner: RunPlanner, working: MemoryEstimate) -> Fit:
        """Check whether a stage fits, given one worker's memory without the base's weights."""

    def preflight(self, planner: RunPlanner, plans: Sequence[StagePlan]) -> Iterable[Finding]:
        """Check the run as a whole before it starts."""
        return ()

    def preflight_stage(self, planner: RunPlanner, recipe: Recipe) -> Iterable[Finding]:
        """Check one stage's recipe before the run starts."""
        return ()

    def launch(self, run: Run, prepared: Prepared, control: Control) -> AbstractContextManager[TrainStage]:
        """Reserve this machine's memory for a run, and yield the function that trains each of its stages."""


class RolloutSource(Protocol):
    """Supplies a GRPO stage's scored groups. The trainer's thread calls it, holding `TORCH_STATE_LOCK`."""

    is_outside: bool
    """Whether another program samples, whose log-probabilities differ from the trainer's under the same weights."""

    def __init__(self, context: StageContext, eval_sampler: EvalSampler) -> None: ...

    @staticmethod
    def preflight(planner: RunPlanner, plan: StagePlan) -> Iterable[Finding]:
        """Check a stage before the run starts."""

    def running(self, steps_done: int) -> AbstractContextManager[None]:
        """Produce groups for as long as the context is open."""

    def begin(self, trainer_state: Any) -> None:
        """Receive transformers' `TrainerState`, before the first step."""
        return

    def take(self, step: int) -> tuple[Groups, dict[str, Any]]:
        """Wait for a step's groups. Returns them with the source's metrics."""

    def validate(self, step: int) -> Evaluation:
        """Roll out and score the held-out prompts, if the stage has any."""
        return Evaluation()

    def published(self) -> tuple[int, Adapter]:
        """Return the step and weights that serve NAME@training. For threads that do not hold the lock."""


class ExternalSource(RolloutSource, Protocol):
    """A rollout source with tasks of its own, whose stage has no dataset. The recipe's `environment` selects it."""

    title: ClassVar[str]

    @staticmethod
    def plan_stage(planner: RunPlanner, recipe: Recipe, first_step: int) -> StagePlan: ...


class SamplerBackend(Protocol):
    """Makes the `Sampler` that replaces the inference engine for rollouts. The recipe's `sync_method` selects it."""

    def preflight(self, planner: RunPlanner, plan: StagePlan, tokens: int) -> Iterable[Finding]:
        """Check a stage before the run starts. `tokens` is the longest prompt plus its completion."""

    def open(self, context: StageContext, weights: Weights, local: Sampler) -> Sampler:
        """Return a sampler with the local one's renderer and limits. Call with `TORCH_STATE_LOCK` held."""
