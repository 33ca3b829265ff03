"""A stage's context, and the protocols of what varies between runs: launchers, rollout sources and samplers.

`app.py` registers the implementations. It imports them as the engine starts, so their modules import torch lazily.
Rollout sources and sampler backends travel to workers in a `StageSpec`, so they must be picklable.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from ..common.operation import OperationContext
from ..data.rendering import Renderer
from ..models.bases import Base, BaseSpec
from ..models.loaded import AdapterRef
from ..models.pool import MemoryEstimate
from ..rollouts.aux_models import AuxModelClient
from ..rollouts.environments.base import Environment
from ..rollouts.judge import Judge
from ..rollouts.rewards.recipe_rewards import Rewards
from ..rollouts.sampler import Sampler
from ..rollouts.types import Experience
from ..schema.models import Fit
from ..schema.recipe import Recipe
from ..schema.training import Finding, Run
from ..serving.backends.local import LocalBackend
from ..serving.resolve import ResolvedModel, TrainingSnapshot
from ..store.store import Store
from .best_step import Evaluation
from .checkpoints import Checkpointer
from .control import Control
from .evaluator import EvalSampler
from .metrics import MetricsLogger
from .planning.auto_config import MicroBatchSize
from .planning.base import Planner, Prepared
from .planning.memory_estimate import StageMemory
from .planning.stage_plan import StagePlan
from .process_group import ProcessGroup
from .saved_steps import SavedSteps
from .services import TrainingServices
from .stage_data import StageData

if TYPE_CHECKING:
    from ..models.adapters import Adapter
    from ..models.loading import Weights


@dataclass(frozen=True)
class StageSpec:
    """One stage as plain data, so that it can be sent to a worker."""

    run: Run
    number: int
    data: StageData
    memory: StageMemory
    micro_batch: MicroBatchSize
    base: BaseSpec
    template: str
    chat_prompt: str
    rollout_source: type[RolloutSource] | None
    sampler_backend: SamplerBackend | None

    @property
    def recipe(self) -> Recipe:
        return self.data.recipe

    @property
    def steps_before(self) -> int:
        return self.run.stages[self.number - 1].first_step - 1

    @property
    def is_last(self) -> bool:
        return self.number == len(self.run.stages)

    def route(self, adapter: AdapterRef, snapshot: TrainingSnapshot) -> ResolvedModel:
        """Return the model that serves NAME@training."""
        return ResolvedModel(
            adapter, self.base, self.chat_prompt, self.template, snapshot=snapshot, closed=self.data.closed
        )


@dataclass(frozen=True, kw_only=True)
class StageContext:
    """A stage's dependencies, in the engine or in a worker. It holds no model, so it keeps none in memory."""

    spec: StageSpec
    store: Store
    local_backend: LocalBackend
    base: Base
    renderer: Renderer
    control: Control
    logger: MetricsLogger
    checkpoints: Checkpointer
    saved_steps: SavedSteps
    process_group: ProcessGroup = field(default_factory=ProcessGroup)
    start: Path | None
    """The adapter to start from."""
    folder: Path
    """Kept across a pause, unlike `scratch`."""
    scratch: Path
    out: Path
    """Where the finished adapter goes."""
    rewards: Rewards | None
    """None unless the explorer scores the stage's rollouts. The fields below are for the explorer too."""
    environment: Environment | None
    aux_client: AuxModelClient
    judge: Judge | None
    rollout_task: OperationContext
    """Stopping it ends the rollouts and their calls to other models."""
    buffer_folder: Path


Groups = list[list[Experience]]
TrainStage = Callable[["StageContext"], bool]
"""Trains a stage. Returns True with an adapter in `context.out`, or False if it was halted and saved a checkpoint."""


class Launcher(Protocol):
    """Trains stages in one kind of place. The recipe's `launcher` selects it."""

    in_engine: ClassVar[bool] = False
    """Whether it trains in the engine's process, on the base that serves chat."""
    manages_memory: ClassVar[bool] = False
    """Whether it chooses the micro-batch, checkpointing and optimizer itself, so that the planner does not."""
    has_adapters: ClassVar[bool] = True
    """Whether every stage ends in an adapter on this machine, and not the last alone."""

    def complete_recipe(self, services: TrainingServices, recipe: Recipe) -> Recipe:
        """Fill in the launcher's automatic keys. This comes before planning, as the steps may depend on them."""
        return recipe

    def fit(self, planner: Planner, working: MemoryEstimate) -> Fit:
        """Check whether a stage fits, given one worker's memory without the base's weights."""

    def preflight(self, planner: Planner, plans: Sequence[StagePlan]) -> Iterable[Finding]:
        """Check the run as a whole before it starts."""
        return ()

    def preflight_stage(self, planner: Planner, recipe: Recipe) -> Iterable[Finding]:
        """Check one stage's recipe before the run starts."""
        return ()

    def launch(self, run: Run, prepared: Prepared, control: Control) -> AbstractContextManager[TrainStage]:
        """Reserve this machine's memory for a run, and yield the function that trains each of its stages."""


class RolloutSource(Protocol):
    """Supplies a GRPO or distillation stage's groups. The trainer's thread calls it, holding `TORCH_STATE_LOCK`."""

    is_outside: bool
    """Whether another program samples, whose log-probabilities differ from the trainer's under the same weights."""

    def __init__(self, context: StageContext, eval_sampler: EvalSampler) -> None: ...

    @staticmethod
    def preflight(planner: Planner, plan: StagePlan) -> Iterable[Finding]:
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
    def plan_stage(planner: Planner, recipe: Recipe, first_step: int) -> StagePlan: ...


class SamplerBackend(Protocol):
    """Makes the `Sampler` that replaces the inference engine for rollouts. The recipe's `sync_method` selects it."""

    def preflight(self, planner: Planner, plan: StagePlan, tokens: int) -> Iterable[Finding]:
        """Check a stage before the run starts. `tokens` is the longest prompt plus its completion."""

    def open(self, context: StageContext, weights: Weights, local: Sampler) -> Sampler:
        """Return a sampler with the local one's renderer and limits. Call with `TORCH_STATE_LOCK` held."""


@dataclass(frozen=True)
class Implementations:
    """Those that `app.py` registers, by the recipe's `launcher`, `environment` and `sync_method`."""

    launchers: Mapping[str, Launcher]
    explorer: type[RolloutSource]
    external_sources: Mapping[str, type[ExternalSource]]
    sampler_backends: Mapping[str, SamplerBackend]

    def external_source(self, recipe: Recipe) -> type[ExternalSource] | None:
        """Return the source of a stage's groups, if they are sampled and scored outside Greenroom."""
        return self.external_sources[str(recipe.environment)] if recipe.pulls else None

    def rollouts_for(self, plan: StagePlan) -> tuple[type[RolloutSource] | None, SamplerBackend | None]:
        """Return what supplies a stage's groups, and what samples them in place of the inference engine."""
        if plan.rewards:
            return self.explorer, self.sampler_backends.get(plan.recipe.sync_method)
        return self.explorer if plan.teacher else self.external_source(plan.recipe), None
