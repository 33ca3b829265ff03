"""One stage of a run, on a leased base. The engine and its workers all train through this."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..common.errors import DoesNotFitError
from ..common.units import format_bytes
from ..data.rendering import Renderer
from ..integrations.atropos.preflight import address
from ..integrations.atropos.source import AtroposSource
from ..integrations.vllm.sampler import VLLMSampler
from ..models import runtime
from ..models.adapters import Adapter
from ..models.bases import Base
from ..models.loaded import AdapterRef, LoadedModel
from ..models.pool import ModelPool, Reservation
from ..rollouts.sampler import Sampler
from ..schema.names import TRAINING
from ..serving.backends.local import LocalBackend, stop_tokens
from ..serving.resolve import ResolvedModel, TrainingSnapshot
from ..store.files import Staging
from .checkpoints import Checkpointer, step_of
from .control import Control
from .eval_sampler import EvalSampler
from .explorer_source import ExplorerSource
from .metrics import MetricsLogger
from .ops.cuda.scorer import CUDAScorer
from .ops.select import Patch, PathChoice
from .process_group import ProcessGroup
from .rollout_context import RolloutContext
from .stage_spec import StageSpec
from .trainers.build import build_trainer
from .trainers.context import TrainerContext
from .trainers.job_memory import JobMemory
from .trainers.lora import attach_adapter
from .trainers.micro_batches import ByRows, ByTokens
from .trainers.mixin import TrainerMixin
from .trainers.snapshots import Snapshots


@dataclass(frozen=True)
class WorkerContext:
    """A process with the base loaded."""

    pool: ModelPool
    local_backend: LocalBackend
    staging: Staging
    base: Base
    renderer: Renderer
    loaded: LoadedModel
    control: Control
    process_group: ProcessGroup


@dataclass(frozen=True)
class StageRunner:
    worker: WorkerContext
    stage_spec: StageSpec
    logger: MetricsLogger
    checkpoints: Checkpointer
    rollout_context: RolloutContext | None
    on_start: Callable[[Snapshots], None] = lambda _: None
    patch: Patch = lambda *_: ()

    def train(self, start: Path | None, folder: Path, out: Path) -> bool:
        """From the adapter in `start`, working in `folder`. Returns whether it ended, with an adapter in `out`."""
        worker, run, weights = self.worker, self.stage_spec.run, self.worker.loaded.weights
        recipe, copy = self.stage_spec.stage_data.recipe, weights.unpacked_bytes
        size = self.stage_spec.micro_batch.job(self.stage_spec.footprint)(weights.dtype.itemsize)
        # Another machine's memory was not known when the run was laid out, so it is fitted once the trainer is built.
        label, at_first = f"Training {run.archetype} (run {run.run})", size + copy if recipe.trains_here else 0
        with worker.pool.reserve(worker.loaded, "job", label, at_first) as resize:
            unpacked = f", and {format_bytes(copy)} for unpacked weights" if copy else ""
            self.logger.log(f"Reserved {format_bytes(size)}{unpacked}. {' '.join(weights.notes)}")
            try:
                with worker.staging.folder() as scratch, runtime.TORCH_STATE_LOCK.turn(worker.control.task):
                    return self._train(start, folder, scratch, resize, out)
            finally:
                runtime.release_memory()

    def _train(self, start: Path | None, folder: Path, scratch: Path, resize: Reservation, out: Path) -> bool:
        worker, stage_data, logger = self.worker, self.stage_spec.stage_data, self.logger
        weights, answering, name = (
            worker.loaded.weights,
            worker.local_backend.in_training,
            self.stage_spec.run.archetype,
        )
        model = attach_adapter(weights, stage_data.recipe, start)
        snapshots = Snapshots(model, weights, worker.staging)
        eval_sampler = EvalSampler(self._sampler(), snapshots, worker.control)
        rollout_source = self._rollout_source(eval_sampler)
        memory = JobMemory(resize, worker.control, worker.process_group, logger.log)
        trainer_context = TrainerContext(
            worker.control,
            logger,
            self.checkpoints,
            worker.process_group,
            memory,
            eval_sampler,
            scratch,
            rollout_source,
        )
        trainer = build_trainer(model, weights, stage_data, trainer_context)
        self._choose_path(trainer)
        self._fit(trainer)
        if newest := self.checkpoints.newest(logger.damaged):
            logger.log(f"Resuming from step {logger.in_run(step_of(newest))}.")
        logger.start_after(step_of(newest) if newest else 0)

        def begin() -> None:
            answering[name] = partial(
                self._route, rollout_source.published if isinstance(rollout_source, AtroposSource) else snapshots.take
            )
            self.on_start(snapshots)
            logger.update(status="training", stage=self.stage_spec.number, device=worker.loaded.device)

        last = None
        try:
            if trainer.run(newest, folder, begin):
                with runtime.TORCH_STATE_LOCK.released():
                    last = self._route(snapshots.take)
        finally:
            # The last weights answer until the next stage or the version does. They hold nothing of the trainer.
            if last:
                answering[name] = lambda: last
            else:
                answering.pop(name, None)
        if last:
            logger.update(status="saving" if self.stage_spec.is_last else "training")
            trainer.write_result(out)
        return last is not None

    def _sampler(self) -> Sampler:
        """Who writes: the local engine, or vLLM."""
        worker, recipe = self.worker, self.stage_spec.stage_data.recipe
        engine = partial(worker.local_backend.engine, worker.loaded, worker.base, worker.control.task)
        local = Sampler(engine, worker.renderer, stop_tokens(worker.renderer, worker.loaded), worker.base.context)
        on_vllm = self.rollout_context and recipe.sync_method == "nccl"
        return VLLMSampler(local, recipe, worker.loaded.weights, worker.control) if on_vllm else local

    def _rollout_source(self, eval_sampler: EvalSampler) -> ExplorerSource | AtroposSource | None:
        """Who plays: Atropos, the explorer, or nobody."""
        worker, stage_data = self.worker, self.stage_spec.stage_data
        if stage_data.recipe.pulls:
            url = address(stage_data.recipe, worker.local_backend.settings())
            vocabulary = worker.loaded.weights.model.get_input_embeddings().num_embeddings
            return AtroposSource(url, self.stage_spec.run, stage_data, vocabulary, eval_sampler, self.logger)
        return (
            ExplorerSource(stage_data, self.rollout_context, worker.process_group, eval_sampler, self.logger)
            if self.rollout_context
            else None
        )

    def _route(self, take: Callable[[], tuple[int, Adapter]]) -> ResolvedModel:
        (step, adapter), run = take(), self.stage_spec.run
        snapshot = TrainingSnapshot(run.run, self.logger.in_run(step), adapter)
        return self.stage_spec.route(AdapterRef(run.archetype, TRAINING), snapshot)

    def _choose_path(self, trainer: TrainerMixin) -> None:
        (rows, plan), footprint = self.stage_spec.micro_batch, self.stage_spec.footprint
        scorer, state = PathChoice(trainer, self.worker.loaded.weights).choose(plan or footprint.plans()[0], self.patch)
        trainer.scorer = scorer
        if isinstance(scorer, CUDAScorer):
            trainer.batching = ByTokens(scorer, footprint)
        else:
            trainer.batching = ByRows(trainer.model, footprint, rows, fast=scorer is not None)
        self.logger.log(state)
        self.logger.update(fast_path=state)

    def _fit(self, trainer: TrainerMixin) -> None:
        """Reserve what the chosen path needs, which may not be what the plan expected."""
        weights, footprint, memory = (
            self.worker.loaded.weights,
            self.stage_spec.footprint,
            trainer.trainer_context.memory,
        )
        width, takes_turns = weights.dtype.itemsize, isinstance(trainer.batching, ByTokens) and footprint.takes_turns
        group = 0 if takes_turns else footprint.rollout_bytes(footprint.recipe.num_generations, width)
        while True:
            try:
                memory.hold(trainer.batching.bytes(width) + weights.unpacked_bytes, leaving=group)
                break
            except DoesNotFitError:
                trainer.economize(
                    f"{'The run' if trainer.scorer else 'The plain path'} needs more memory than there is"
                )
        if takes_turns:
            rollouts = footprint.recipe.step_batch // footprint.recipe.team
            memory.share_with_rollouts(footprint.at_rest(width), footprint.rollout_bytes(rollouts, width))
