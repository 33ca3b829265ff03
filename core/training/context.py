"""Everything that one stage needs: a picklable spec, and the context of the process that trains it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..common.operation import OperationContext
from ..data.rendering import Renderer
from ..models.bases import Base, BaseSpec
from ..models.loaded import AdapterRef
from ..rollouts.aux_models import AuxModelClient
from ..rollouts.environments.base import Environment
from ..rollouts.judge import Judge
from ..rollouts.rewards.recipe_rewards import Rewards
from ..schema.recipe import Recipe
from ..schema.training import Run
from ..serving.backends.local import LocalBackend
from ..serving.resolve import ResolvedModel, TrainingSnapshot
from ..store.store import Store
from .checkpoints import Checkpointer, Checkpoints
from .control import Control
from .metrics import MetricsLogger
from .planning.auto_config import MicroBatchSize
from .planning.memory_estimate import StageMemory
from .planning.preparation import Prepared
from .process_group import ProcessGroup
from .protocols import RolloutSource, SamplerBackend
from .stage_data import StageData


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
        return ResolvedModel(adapter, self.base, self.chat_prompt, self.template, snapshot=snapshot)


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
    process_group: ProcessGroup = field(default_factory=ProcessGroup)
    start: Path | None
    """The adapter to start from."""
    folder: Path
    """Kept across a pause, unlike `scratch`."""
    scratch: Path
    out: Path
    """Where the finished adapter goes."""
    rewards: Rewards | None
    """None unless the explorer makes the stage's rollouts. The fields below are for it too."""
    environment: Environment | None
    aux_client: AuxModelClient
    judge: Judge | None
    rollout_task: OperationContext
    """Stopping it ends the rollouts and their calls to other models."""
    buffer_folder: Path


@contextlib.contextmanager
def open_stage(
    run: Run, prepared: Prepared, control: Control, number: int, start: Path | None, folder: Path, out: Path
) -> Iterator[StageContext]:
    """Build a stage's context in the engine. A worker builds its own, with proxies for the engine's parts."""
    services, plan, data = prepared.planner.services, prepared.plans[number - 1], prepared.data[number - 1]
    base = prepared.planner.initial.spec._replace(revision=run.revision)
    prompting = prepared.renderer.template, prepared.chat_prompt
    rollouts = plan.rollout_source, plan.sampler_backend
    store, task = services.store, OperationContext()
    aux_client, judge = AuxModelClient(store, services.dispatcher, task, run.run), None
    if plan.rewards and (model := plan.recipe.judge):
        judge = Judge(store, aux_client, model, store.archetypes.get(run.archetype).rubric)
    buffers, buffer_name = store.settings.current.buffer_path, f"{run.unique_name}-{plan.summary.first_step}"
    with store.staging.folder() as scratch, contextlib.ExitStack() as closing:
        closing.callback(task.stop.set)
        yield StageContext(
            spec=StageSpec(run, number, data, plan.memory, plan.micro_batch, base, *prompting, *rollouts),
            store=store,
            local_backend=services.local_backend,
            base=prepared.base,
            renderer=prepared.renderer,
            control=control,
            logger=MetricsLogger(store.runs, run, number),
            checkpoints=Checkpoints.of_run(run.run, folder, plan.recipe.save_total_limit, store.staging),
            start=start,
            folder=folder,
            scratch=scratch,
            out=out,
            rewards=plan.rewards,
            environment=plan.environment,
            aux_client=aux_client,
            judge=judge,
            rollout_task=task,
            buffer_folder=Path(buffers, buffer_name) if buffers else folder / "buffer",
        )
