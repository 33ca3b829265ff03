"""One run, from its stored recipe to a new version."""

import importlib.metadata
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.library import Library
from ..data.rendering import Example, Renderer
from ..models import advice, runtime
from ..models.bases import Base, Bases, BaseSpec, is_folder
from ..models.pool import Pool, Working
from ..models.residents import Stage
from ..schema.archetypes import Version
from ..schema.errors import InvalidInputError
from ..schema.events import Delta, Progress
from ..schema.task import Task
from ..schema.training import Run, RunStatus
from ..schema.units import format_bytes, plural
from ..serving.residency import Residency
from ..store.store import Store
from .checkpoints import Checkpoints, step_of
from .examples import system_prompt_of, tokenize
from .plan import Choices, warnings_for
from .progress import Recorder

LIBRARIES = ("torch", "transformers", "trl", "peft", "bitsandbytes")
SKIPS_LOGGED = 50


@dataclass(frozen=True)
class Workshop:
    """What jobs work with."""

    store: Store
    library: Library
    bases: Bases
    pool: Pool
    on_version: Callable[[Version], None]
    """Called inside the transaction that stores a new version."""
    residency: Residency


@dataclass(frozen=True)
class _Prepared:
    base: Base
    renderer: Renderer
    data: tuple[list[Example], list[Example]]
    working: Working
    chat_prompt: str


class Job:
    def __init__(self, workshop: Workshop, run: Run) -> None:
        self._shop = workshop
        self._runs = workshop.store.runs
        self.run = run
        self.task = Task(self._log_progress)
        self.halt_as: RunStatus | None = None
        """The status to take after a checkpoint, once asked to stop in a way that can be resumed."""
        self._last_progress = ""

    def _log_progress(self, progress: Progress | Delta) -> None:
        if isinstance(progress, Progress) and progress.message != self._last_progress:
            self._last_progress = progress.message
            self._log(f"{progress.message}…")

    def _log(self, text: str) -> None:
        self._runs.log(self.run.run, text)

    def _update(self, **changes: Any) -> None:
        self.run = self._runs.update(self.run.run, **changes)

    def halt(self, status: RunStatus) -> None:
        self.halt_as = status
        # Before the first step there is nothing to save.
        if self.run.status == "preparing":
            self.task.stop.set()

    def cancel(self) -> None:
        self.halt_as = None
        self.task.stop.set()

    def work(self) -> None:
        """Returns with the run completed, or with a checkpoint if it was halted; its memory is free either way."""
        prepared = self._prepare()
        pool, label = self._shop.pool, f"run {self.run.run}"
        with self._shop.store.staging.folder() as adapter:
            with pool.lease_base(prepared.base, prepared.working, self.task, label) as stage:
                weights = stage.weights
                size = prepared.working(weights.dtype.itemsize)
                with (
                    pool.reserve(stage, "job", f"Training {self.run.archetype} ({label})", size),
                    pool.reserve(stage, "job", f"The unpacked weights for {label}", weights.unpacked_bytes),
                ):
                    self._log(f"Reserved {format_bytes(size + weights.unpacked_bytes)}. {' '.join(weights.notes)}")
                    del weights
                    finished = self._train(stage, prepared, adapter)
                    runtime.release_memory()
            if finished:
                self._publish(prepared, adapter)

    def _prepare(self) -> _Prepared:
        shop, run = self._shop, self.run
        spec = BaseSpec(run.base, run.quantization, run.revision, run.context_length)
        base = advice.obtain(shop.bases, shop.pool, spec, self.task)
        self.task.report("Reading the data")
        renderer, choices = shop.bases.renderer(base), Choices(run.recipe, [])
        rows, report = shop.library.read(run.dataset, run.map)
        max_length = min(run.recipe.max_length, base.context)
        training, validation = (
            tokenize(side, renderer, run.system_prompt, max_length, self.task) for side in choices.hold_out(rows)
        )
        if not training.examples:
            first = training.skipped[0]
            raise InvalidInputError(
                f"No row can be trained on. Row {first.row} was skipped because {first.reason}. "
                "Raise max_length, or correct the data."
            )
        report.skipped = sorted([*report.skipped, *training.skipped, *validation.skipped], key=lambda skip: skip.row)
        steps = choices.schedule(base.folder.shape, len(training.examples))
        working = choices.memory(
            base.folder.shape,
            max(len(example.input_ids) for example in (*training.examples, *validation.examples)),
            len(training.examples),
            lambda working: advice.fit(shop.bases, shop.pool, run.archetype, spec, working),
        )
        warnings = warnings_for(choices.recipe, report, validation.rows)
        if cut := training.cut_rows + validation.cut_rows:
            warnings.append(f"{plural(cut, 'row')} cut at {max_length:,} tokens. Raise max_length to keep their ends.")
        self._log(f"{plural(training.rows, 'row')} to train on and {validation.rows:,} to validate: {steps:,} steps.")
        for line in (*choices.notes, *warnings):
            self._log(line)
        for skip in report.skipped[1:SKIPS_LOGGED]:
            self._log(f"Row {skip.row} was skipped because {skip.reason}.")
        self._update(
            recipe=choices.recipe,
            revision=base.key.revision,
            total_steps=steps,
            train_rows=training.rows,
            validation_rows=validation.rows,
            skipped_rows=len(report.skipped),
            warnings=warnings,
            libraries={name: importlib.metadata.version(name) for name in LIBRARIES},
        )
        data = (training.examples, validation.examples)
        return _Prepared(base, renderer, data, working, system_prompt_of(rows, run.system_prompt))

    def _train(self, stage: Stage, prepared: _Prepared, adapter: Path) -> bool:
        with runtime.importing():
            from .lora import attach_adapter, save_adapter
            from .sft import Supervision, build_trainer

        run = self.run
        checkpoints = Checkpoints(self._runs.folder(run.run), run.recipe.save_total_limit)
        recorder = Recorder(self._runs, run.run, run.total_steps)
        with self._shop.store.staging.folder() as scratch, runtime.GLOBALS.turn(self.task):
            supervision = Supervision(self.task, lambda: self.halt_as is not None, recorder, checkpoints, scratch)
            model = attach_adapter(stage.weights, run.recipe)
            trainer = build_trainer(
                model,
                stage.weights,
                prepared.renderer.tokenizer,
                run.recipe,
                run.total_steps,
                prepared.data,
                supervision,
            )
            if newest := checkpoints.newest():
                self._log(f"Resuming from step {step_of(newest)}.")
            self._update(status="training", step=step_of(newest) if newest else 0)
            trainer.train(resume_from_checkpoint=str(newest) if newest else None)
            if trainer.state.global_step < run.total_steps:
                return False
            self._update(status="saving")
            save_adapter(model, adapter, run.base, None if is_folder(run.base) else run.revision)
        return True

    def _publish(self, prepared: _Prepared, adapter: Path) -> None:
        store, run = self._shop.store, self.run
        with self._shop.residency.following(run.archetype), store.database.transaction():
            version = store.versions.add(
                run.archetype,
                adapter,
                store.settings.current.training_model_id_prefix,
                base=run.base,
                revision=run.revision,
                quantization=run.quantization,
                template=prepared.renderer.template,
                system_prompt=prepared.chat_prompt,
                run=run.run,
            )
            store.feed.note("run", f"Run {run.run} made {run.archetype}@{version.version}.")
            self._shop.on_version(version)
            live = store.archetypes.get(run.archetype).live_version == version.version
            state = "It is live, and not benchmarked." if live else "It waits for a deploy."
            self._log(f"Made {run.archetype}@{version.version}. {state}")
            self._update(status="completed", version=version.version, eta_seconds=None, finished_at=time.time())
