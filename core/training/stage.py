"""Trains one stage on a loaded base. The engine and its workers all train through this."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from ..common.errors import DoesNotFitError
from ..common.units import format_bytes
from ..models import runtime
from ..models.adapters import Adapter, copied_bytes
from ..models.loaded import AdapterRef, LoadedModel
from ..models.memory.estimate import expert_lora_bytes
from ..models.pool import ModelPool, Reservation
from ..models.sharing import share_weights
from ..rollouts.sampler import Sampler
from ..schema.names import TRAINING
from ..serving.backends.local import stop_tokens
from ..serving.resolve import ResolvedModel, TrainingSnapshot
from .checkpoints import step_of
from .evaluator import EvalSampler
from .ops.cuda.scorer import CUDAScorer
from .ops.select import Patch, PathChoice
from .protocols import StageContext
from .trainers.build import build_trainer
from .trainers.checkpoint_migration import migrated
from .trainers.job_memory import JobMemory
from .trainers.lora import attach_adapter
from .trainers.micro_batches import ByRows, ByTokens
from .trainers.mixin import TrainerMixin
from .trainers.snapshots import Snapshots
from .trainers.teacher import LeasedTeacher, Teacher


@dataclass(frozen=True)
class StageRunner:
    context: StageContext
    pool: ModelPool
    loaded: LoadedModel
    on_start: Callable[[Snapshots], None] = lambda _: None
    patch: Patch = lambda *_: ()
    teacher: LeasedTeacher | None = None

    def train(self) -> bool:
        """Reserve the stage's memory and train it. Returns whether it finished, with an adapter in `context.out`."""
        spec, weights, width = self.context.spec, self.loaded.weights, self.loaded.weights.dtype.itemsize
        size, copy = spec.micro_batch.job(spec.memory)(width) + self._expert_lora_bytes, self._copied_bytes
        # Another machine's memory was not known when the run was planned, so it is fitted once the trainer is built.
        at_first = size + copy if spec.recipe.trains_here else 0
        label = f"Training {spec.run.archetype} (run {spec.run.run})"
        with self.pool.reserve(self.loaded, "job", label, at_first) as resize:
            unpacked = f", and {format_bytes(copy)} for unpacked weights" if copy else ""
            self.context.logger.log(f"Reserved {format_bytes(size)}{unpacked}. {' '.join(weights.notes)}")
            try:
                with runtime.TORCH_STATE_LOCK.held(self.context.control.task):
                    return self._train(resize)
            finally:
                runtime.release_memory()

    @cached_property
    def _checkpoint(self) -> Path | None:
        """The checkpoint to resume from."""
        newest = self.context.checkpoints.newest(self.context.logger.damaged)
        return newest and migrated(newest, self.loaded.weights.model, self.context.scratch)

    @property
    def _adapter(self) -> Path | None:
        """The adapter to build on. A resumed run keeps the layers that it began with, whatever its targets mean now."""
        return self.context.start or self._checkpoint

    @cached_property
    def _copied_bytes(self) -> int:
        return copied_bytes(self.loaded.weights, self._adapter)

    @cached_property
    def _expert_lora_bytes(self) -> int:
        return expert_lora_bytes(self._adapter)

    def _train(self, resize: Reservation) -> bool:
        context, spec, logger, weights = self.context, self.context.spec, self.context.logger, self.loaded.weights
        serve = partial(context.local_backend.serve_training, spec.run.archetype)
        # Made once, as a base that is packed for serving is copied to be unpacked.
        plain = replace(weights, model=share_weights(weights.model)) if self.teacher else weights
        teacher = self.teacher and Teacher(
            self.teacher, plain if self.teacher.loaded is self.loaded else self.teacher.loaded.weights
        )
        model = attach_adapter(plain, spec.recipe, self._adapter)
        snapshots = Snapshots(model, weights, context.store.staging)
        eval_sampler = EvalSampler(self._sampler(), snapshots, context.control)
        trainer = build_trainer(model, weights, context, eval_sampler, JobMemory(resize, context), teacher)
        self._choose_path(trainer)
        self._fit(trainer)
        if newest := self._checkpoint:
            logger.log(f"Resuming from step {logger.in_run(step_of(newest))}.")
        logger.start_after(step_of(newest) if newest else 0)

        def begin() -> None:
            serve(partial(self._route, trainer.rollout_source.published if trainer.rollout_source else snapshots.take))
            self.on_start(snapshots)
            logger.update(status="training", stage=spec.number, device=self.loaded.device)

        last = None
        try:
            if trainer.run(newest, begin):
                with runtime.TORCH_STATE_LOCK.released():
                    last = self._route(snapshots.take)
        finally:
            # The last weights answer until the next stage or the version does. They hold nothing of the trainer.
            serve((lambda: last) if last else None)
        if last:
            logger.update(status="saving" if spec.is_last else "training")
            trainer.write_result(context.out)
        return last is not None

    def _sampler(self) -> Sampler:
        context, loaded, backend = self.context, self.loaded, self.context.spec.sampler_backend
        engine = partial(context.local_backend.engine, loaded, context.base, context.control.task)
        local = Sampler(engine, context.renderer, stop_tokens(context.renderer, loaded), context.base.context)
        return backend.open(context, loaded.weights, local) if backend else local

    def _route(self, take: Callable[[], tuple[int, Adapter]]) -> ResolvedModel:
        (step, adapter), spec = take(), self.context.spec
        snapshot = TrainingSnapshot(spec.run.run, spec.steps_before + step, adapter)
        return spec.route(AdapterRef(spec.run.archetype, TRAINING), snapshot)

    def _choose_path(self, trainer: TrainerMixin) -> None:
        (rows, plan), memory = self.context.spec.micro_batch, self.context.spec.memory
        scorer, state = PathChoice(trainer, self.loaded.weights).choose(plan or memory.plans()[0], self.patch)
        trainer.scorer = scorer
        if isinstance(scorer, CUDAScorer):
            trainer.batching = ByTokens(scorer, memory)
        else:
            trainer.batching = ByRows(trainer.model, memory, rows, fast=scorer is not None)
        self.context.logger.log(state)
        self.context.logger.update(fast_path=state)

    def _fit(self, trainer: TrainerMixin) -> None:
        """Reserve what the chosen path needs, which may not be what the plan expected."""
        weights, memory = self.loaded.weights, self.context.spec.memory
        width, alternates = weights.dtype.itemsize, isinstance(trainer.batching, ByTokens) and memory.alternates
        group = 0 if alternates else memory.rollout_bytes(memory.recipe.group_size, width)
        fixed = self._copied_bytes + self._expert_lora_bytes
        subject = "The run" if trainer.scorer else "The plain path"
        while True:
            try:
                trainer.job_memory.hold(trainer.batching.bytes(width) + fixed, leaving=group)
                break
            except DoesNotFitError:
                trainer.reduce_memory(f"{subject} needs more memory than there is")
        if alternates:
            rollouts = memory.recipe.step_batch // memory.recipe.team
            trainer.job_memory.share_with_rollouts(memory.at_rest(width), memory.rollout_bytes(rollouts, width))
