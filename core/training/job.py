"""One run, from its stored recipe to a new version."""

import importlib.metadata
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.index import conversation_of
from ..data.lengths import fit, render
from ..data.rendering import Example, Renderer
from ..models import advice, runtime
from ..models.bases import Base, BaseSpec, is_folder
from ..models.pool import Working
from ..models.residents import Stage
from ..schema.errors import InvalidInputError
from ..schema.events import Delta, Progress
from ..schema.task import Task
from ..schema.training import Run, RunStatus
from ..schema.units import format_bytes, plural
from . import checks
from .checkpoints import Checkpoints, step_of
from .checks import Tally
from .choices import Choices
from .progress import Recorder
from .selection import Side, select
from .workshop import Workshop

LIBRARIES = ("torch", "transformers", "trl", "peft", "bitsandbytes")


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
        if isinstance(progress, Progress) and (topic := progress.message.partition(" · ")[0]) != self._last_progress:
            self._last_progress = topic
            self._log(f"{topic}…")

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
            with pool.lease_base(
                prepared.base, self._in_all(prepared.base, prepared.working), self.task, label
            ) as stage:
                size, copy = prepared.working(stage.weights.dtype.itemsize), stage.weights.unpacked_bytes
                with pool.reserve(stage, "job", f"Training {self.run.archetype} ({label})", size + copy):
                    unpacked = f", and {format_bytes(copy)} for unpacked weights" if copy else ""
                    self._log(f"Reserved {format_bytes(size)}{unpacked}. {' '.join(stage.weights.notes)}")
                    finished = self._train(stage, prepared, adapter)
                    runtime.release_memory()
            if finished:
                self._publish(prepared, adapter)

    def _in_all(self, base: Base, working: Working) -> Working:
        return advice.with_unpacking(self._shop.pool, base.folder.shape, base.key.quantization, working)

    def _tokenize(self, side: Side, renderer: Renderer, limit: int) -> tuple[list[Example], Tally]:
        examples, lengths = [], []
        for length, whole in render(side.table, side.rows, renderer, self.run.system_prompt, self.task):
            lengths.append(length)
            examples += fit(whole, limit, length.is_text)
        return examples, Tally(lengths, len(lengths), limit)

    def _prepare(self) -> _Prepared:
        """The check before a run again, now on every row."""
        shop, run = self._shop, self.run
        spec = BaseSpec(run.base, run.quantization, run.revision, run.context_length)
        base = advice.obtain(shop.bases, shop.pool, spec, self.task)
        self.task.report("Reading the data")
        renderer, choices = shop.bases.renderer(base, checks.renderer_template(run.recipe)), Choices(run.recipe, [])
        chosen = select(shop.library, run.dataset, run.map, run.validation_dataset, choices, self.task)
        limit, table = min(run.recipe.max_length, base.context), chosen.training.table
        training, trained = self._tokenize(chosen.training, renderer, limit)
        validation, validated = self._tokenize(chosen.validation, renderer, limit)
        if not training:
            raise InvalidInputError(str(list(checks.token_findings(trained, base.context))[-1]))
        both = Tally([*trained.lengths, *validated.lengths], trained.rows + validated.rows, limit)
        steps = choices.schedule(base.folder.shape, len(training))
        working = choices.memory(
            base.folder.shape,
            both.longest,
            len(training),
            lambda working: advice.fit(shop.bases, shop.pool, run.archetype, spec, self._in_all(base, working)),
        )
        findings = [
            *chosen.findings,
            *checks.token_findings(both, base.context),
            *checks.model_findings(base, renderer, run.recipe, table.kind == "text"),
            *checks.recipe_findings(choices.recipe),
        ]
        rows, held_out = trained.usable_rows(), validated.usable_rows()
        self._log(f"{plural(rows, 'row')} to train on and {held_out:,} to validate: {steps:,} steps.")
        for line in (*choices.notes, *map(str, findings)):
            self._log(line)
        self._update(
            recipe=choices.recipe,
            revision=base.key.revision,
            total_steps=steps,
            train_rows=rows,
            validation_rows=held_out,
            skipped_rows=chosen.report.skipped_rows + both.rows - rows - held_out,
            findings=findings,
            warnings=checks.warnings_in(findings),
            libraries={name: importlib.metadata.version(name) for name in LIBRARIES},
        )
        return _Prepared(
            base, renderer, (training, validation), working, _chat_prompt(chosen.training, run.system_prompt)
        )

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
            self._update(status="training", device=stage.device, step=step_of(newest) if newest else 0)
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


def _chat_prompt(side: Side, default: str) -> str:
    """The system prompt that chat should send to the finished version: the data's own, if every row has the same."""
    if side.table.kind == "text":
        return default
    firsts = (conversation_of(content)[0] for content in side.table.contents([row.position for row in side.rows]))
    prompts: set[str] = {first["content"] if first["role"] == "system" else default for first in firsts}
    return prompts.pop() if len(prompts) == 1 else default
