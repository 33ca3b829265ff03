"""One stage of a run, on a leased base."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..models import runtime
from ..models.bases import is_folder
from ..models.pool import Reservation
from ..models.residents import Role, Stage
from ..rollouts.policy import Voice
from ..schema.errors import DoesNotFitError
from ..schema.names import TRAINING
from ..schema.training import Run
from ..schema.units import format_bytes
from ..serving.router import stop_tokens
from ..serving.routes import Route, Snapshot
from .checkpoints import Checkpoints, step_of
from .control import Control
from .exploring import Exploring
from .lora import attach_adapter, save_adapter
from .preparation import Prepared, ReadyStage
from .progress import Recorder
from .selection import warning
from .snapshots import Snapshots
from .speaker import Speaker
from .trainers.build import build_trainer, take_fast_path
from .trainers.course import Course, Supervision
from .trainers.steered import Steered
from .workshop import Workshop


@dataclass(frozen=True)
class StageRun:
    shop: Workshop
    run: Run
    prepared: Prepared
    number: int
    loaded: Stage
    control: Control
    update: Callable[..., None]

    @property
    def _ready(self) -> ReadyStage:
        return self.prepared.stages[self.number - 1]

    def train(self, start: Path | None, folder: Path, out: Path) -> bool:
        """From the adapter in `start`, with checkpoints in `folder`. Returns whether it ended, with one in `out`."""
        run, weights, layout = self.run, self.loaded.weights, self._ready.layout
        recorder = Recorder(self.shop.store.runs, run, self.number)
        size, copy = layout.working(weights.dtype.itemsize), weights.unpacked_bytes
        with self.shop.pool.reserve(
            self.loaded, "job", f"Training {run.archetype} (run {run.run})", size + copy
        ) as resize:
            unpacked = f", and {format_bytes(copy)} for unpacked weights" if copy else ""
            recorder.log(f"Reserved {format_bytes(size)}{unpacked}. {' '.join(weights.notes)}")
            try:
                with self.shop.store.staging.folder() as scratch, runtime.GLOBALS.turn(self.control.task):
                    return self._train(start, folder, recorder, scratch, resize, out)
            finally:
                runtime.release_memory()

    def _train(
        self,
        start: Path | None,
        folder: Path,
        recorder: Recorder,
        scratch: Path,
        resize: Reservation,
        out: Path,
    ) -> bool:
        ready, weights, router, prepared = self._ready, self.loaded.weights, self.shop.router, self.prepared
        layout, run = ready.layout, self.run
        checkpoints = Checkpoints(folder, layout.recipe.save_total_limit)
        model = attach_adapter(weights, layout.recipe, start)
        snapshots = Snapshots(model, weights, self.shop.store.staging)
        batcher, stops = (
            partial(router.batcher, self.loaded, prepared.base),
            stop_tokens(prepared.renderer, self.loaded),
        )
        speaker = Speaker(Voice(batcher, prepared.renderer, stops, prepared.base.context), snapshots, self.control)
        exploring = Exploring(self.shop, run, layout, speaker, recorder) if layout.rewards else None
        items = ready.training, ready.validation, ready.samples
        course = Course(layout.recipe, layout.summary.steps, *items, is_continued=start is not None)
        trainer = build_trainer(
            model, weights, course, Supervision(self.control, recorder, checkpoints, speaker, scratch, exploring)
        )
        trainer.micro_batch = layout.micro_batch
        self._choose_path(trainer, resize)
        if newest := checkpoints.newest(partial(self._set_aside, recorder)):
            recorder.log(f"Resuming from step {recorder.in_run(step_of(newest))}.")
        recorder.start_after(step_of(newest) if newest else 0)

        def begin() -> None:
            router.in_training[run.archetype] = partial(self._route, snapshots, recorder)
            self.update(status="training", stage=self.number, device=self.loaded.device)

        try:
            finished = trainer.run(newest, folder, begin)
            if finished:
                # Until the next stage or the version answers.
                with runtime.GLOBALS.aside():
                    last = self._route(snapshots, recorder)
                router.in_training[run.archetype] = lambda: last
        except BaseException:
            router.in_training.pop(run.archetype, None)
            raise
        if finished:
            self.update(status="saving" if self.number == len(prepared.stages) else "training")
            save_adapter(model, out, run.base, None if is_folder(run.base) else run.revision)
        else:
            router.in_training.pop(run.archetype, None)
        return finished

    def _route(self, snapshots: Snapshots, recorder: Recorder) -> Route:
        step, adapter = snapshots.take()
        spec = self.prepared.origin.spec._replace(revision=self.run.revision)
        snapshot = Snapshot(self.run.run, recorder.in_run(step), adapter)
        role = Role(self.run.archetype, TRAINING)
        return Route(role, spec, self.prepared.chat_prompt, self.prepared.renderer.template, snapshot=snapshot)

    def _choose_path(self, trainer: Steered, resize: Reservation) -> None:
        layout, weights = self._ready.layout, self.loaded.weights
        reason = take_fast_path(trainer, layout.recipe)
        state = f"The fast path is off, as {reason}." if reason else "The fast path is on, and matched the plain one."
        trainer.supervision.recorder.log(state)
        self.update(fast_path=state)
        while reason:
            checkpointing = bool(layout.recipe.gradient_checkpointing or trainer.model.is_activation_checkpointing)
            plain = layout.footprint.job(trainer.micro_batch, checkpointing=checkpointing, fast=False)
            try:
                return resize(plain(weights.dtype.itemsize) + weights.unpacked_bytes)
            except DoesNotFitError:
                trainer.economize("The plain path needs more memory than there is")
        return None

    def _set_aside(self, recorder: Recorder, checkpoint: Path) -> None:
        moved = self.shop.store.staging.trash(checkpoint, f"run-{self.run.run}-{checkpoint.name}")
        message = (
            f"The checkpoint of step {recorder.in_run(step_of(checkpoint))} is damaged, so its steps are done again."
        )
        recorder.restate(warning("damaged_checkpoint", message, f"It has been moved to {moved}."))
