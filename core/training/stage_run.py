"""One stage of a run, on a leased base. The engine and its workers all train through this."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..data.rendering import Renderer
from ..models import runtime
from ..models.adapters import Adapter
from ..models.bases import Base
from ..models.pool import Pool, Reservation
from ..models.residents import Role, Stage
from ..rollouts.policy import Voice
from ..schema.errors import DoesNotFitError
from ..schema.names import TRAINING
from ..schema.units import format_bytes
from ..serving.router import Router, stop_tokens
from ..serving.routes import Route, Snapshot
from ..store.files import Staging
from .assignment import Assignment
from .atropos.needs import address
from .atropos.pulling import Pulling
from .checkpoints import Keeper, step_of
from .company import Company
from .control import Control
from .crew import Crew
from .exploring import Exploring
from .fast.cuda.scorer import CUDAScorer
from .fast.select import Patch, PathChoice
from .job_memory import JobMemory
from .lora import attach_adapter
from .progress import Recorder
from .snapshots import Snapshots
from .speaker import Speaker
from .trainers.build import build_trainer
from .trainers.micro_batches import ByRows, ByTokens
from .trainers.steered import Steered
from .trainers.supervision import Supervision
from .vllm.voice import RemoteVoice


@dataclass(frozen=True)
class Site:
    """A process with the base loaded."""

    pool: Pool
    router: Router
    staging: Staging
    base: Base
    renderer: Renderer
    loaded: Stage
    control: Control
    crew: Crew


@dataclass(frozen=True)
class StageRun:
    site: Site
    assignment: Assignment
    recorder: Recorder
    checkpoints: Keeper
    company: Company | None
    on_start: Callable[[Snapshots], None] = lambda _: None
    patch: Patch = lambda *_: ()

    def train(self, start: Path | None, folder: Path, out: Path) -> bool:
        """From the adapter in `start`, working in `folder`. Returns whether it ended, with an adapter in `out`."""
        site, run, weights = self.site, self.assignment.run, self.site.loaded.weights
        recipe, copy = self.assignment.course.recipe, weights.unpacked_bytes
        size = self.assignment.micro_batch.job(self.assignment.footprint)(weights.dtype.itemsize)
        # Another machine's memory was not known when the run was laid out, so it is fitted once the trainer is built.
        label, at_first = f"Training {run.archetype} (run {run.run})", size + copy if recipe.trains_here else 0
        with site.pool.reserve(site.loaded, "job", label, at_first) as resize:
            unpacked = f", and {format_bytes(copy)} for unpacked weights" if copy else ""
            self.recorder.log(f"Reserved {format_bytes(size)}{unpacked}. {' '.join(weights.notes)}")
            try:
                with site.staging.folder() as scratch, runtime.GLOBALS.turn(site.control.task):
                    return self._train(start, folder, scratch, resize, out)
            finally:
                runtime.release_memory()

    def _train(self, start: Path | None, folder: Path, scratch: Path, resize: Reservation, out: Path) -> bool:
        site, course, recorder = self.site, self.assignment.course, self.recorder
        weights, answering, name = site.loaded.weights, site.router.in_training, self.assignment.run.archetype
        model = attach_adapter(weights, course.recipe, start)
        snapshots = Snapshots(model, weights, site.staging)
        speaker = Speaker(self._voice(), snapshots, site.control)
        exploring = self._exploring(speaker)
        memory = JobMemory(resize, site.control, site.crew, recorder.log)
        supervision = Supervision(
            site.control, recorder, self.checkpoints, site.crew, memory, speaker, scratch, exploring
        )
        trainer = build_trainer(model, weights, course, supervision)
        self._choose_path(trainer)
        self._fit(trainer)
        if newest := self.checkpoints.newest(recorder.damaged):
            recorder.log(f"Resuming from step {recorder.in_run(step_of(newest))}.")
        recorder.start_after(step_of(newest) if newest else 0)

        def begin() -> None:
            answering[name] = partial(
                self._route, exploring.published if isinstance(exploring, Pulling) else snapshots.take
            )
            self.on_start(snapshots)
            recorder.update(status="training", stage=self.assignment.number, device=site.loaded.device)

        last = None
        try:
            if trainer.run(newest, folder, begin):
                with runtime.GLOBALS.aside():
                    last = self._route(snapshots.take)
        finally:
            # The last weights answer until the next stage or the version does. They hold nothing of the trainer.
            if last:
                answering[name] = lambda: last
            else:
                answering.pop(name, None)
        if last:
            recorder.update(status="saving" if self.assignment.is_last else "training")
            trainer.write_result(out)
        return last is not None

    def _voice(self) -> Voice:
        """Who writes: the local engine, or vLLM."""
        site, recipe = self.site, self.assignment.course.recipe
        engine = partial(site.router.engine, site.loaded, site.base, site.control.task)
        local = Voice(engine, site.renderer, stop_tokens(site.renderer, site.loaded), site.base.context)
        on_vllm = self.company and recipe.sync_method == "nccl"
        return RemoteVoice(local, recipe, site.loaded.weights, site.control) if on_vllm else local

    def _exploring(self, speaker: Speaker) -> Exploring | Pulling | None:
        """Who plays: Atropos, the explorer, or nobody."""
        site, course = self.site, self.assignment.course
        if course.recipe.pulls:
            url = address(course.recipe, site.router.settings())
            vocabulary = site.loaded.weights.model.get_input_embeddings().num_embeddings
            return Pulling(url, self.assignment.run, course, vocabulary, speaker, self.recorder)
        return Exploring(course, self.company, site.crew, speaker, self.recorder) if self.company else None

    def _route(self, take: Callable[[], tuple[int, Adapter]]) -> Route:
        (step, adapter), run = take(), self.assignment.run
        snapshot = Snapshot(run.run, self.recorder.in_run(step), adapter)
        return self.assignment.route(Role(run.archetype, TRAINING), snapshot)

    def _choose_path(self, trainer: Steered) -> None:
        (rows, plan), footprint = self.assignment.micro_batch, self.assignment.footprint
        scorer, state = PathChoice(trainer, self.site.loaded.weights).choose(plan or footprint.plans()[0], self.patch)
        trainer.scorer = scorer
        if isinstance(scorer, CUDAScorer):
            trainer.batching = ByTokens(scorer, footprint)
        else:
            trainer.batching = ByRows(trainer.model, footprint, rows, fast=scorer is not None)
        self.recorder.log(state)
        self.recorder.update(fast_path=state)

    def _fit(self, trainer: Steered) -> None:
        """Reserve what the chosen path needs, which may not be what the plan expected."""
        weights, footprint, memory = self.site.loaded.weights, self.assignment.footprint, trainer.supervision.memory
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
