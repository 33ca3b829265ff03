"""Takes one run from its stored recipe to a new version: prepare, train each stage, publish."""

import contextlib
import importlib.metadata
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ..common.operation import OperationContext, OperationEvent, Progress
from ..common.units import plural
from ..rollouts.aux_models import AuxModelClient
from ..rollouts.environments.plugin_env import PluginEnvironment
from ..rollouts.judge import Judge
from ..schema.archetypes import Version
from ..schema.names import BASE
from ..schema.training import REGRESSED, Run, RunStatus
from ..serving.resolve import find_version
from ..store.tables.versions import BEFORE_REFIT, CONFIG, WEIGHTS
from .checkpoints import Checkpoints, is_whole, remove_all, seal
from .control import Control
from .findings import warnings_in
from .metrics import MetricsLogger
from .own_suite import SEEN_ROWS, OwnSuite
from .planning.aux_models import budget_of, local_routes
from .planning.base import Prepared
from .planning.preparation import prepare
from .planning.stage_plan import scored
from .protocols import Implementations, StageContext, StageSpec, TrainStage
from .publishing import add_version
from .saved_steps import SavedSteps, forget_old
from .services import TrainingServices

LIBRARIES = ("torch", "transformers", "trl", "peft", "bitsandbytes")
_KEPT = {
    "adapter_shape",
    "diverging",
    "overfitting",
    "flat_rewards",
    "cut_off",
    "out_of_memory",
    "damaged_checkpoint",
    "failed_episodes",
    "uncorrected",
    "lost_worker",
    "suite_rows",
    "suite_differs",
    SEEN_ROWS,
    REGRESSED,
}
"""Codes of the findings made while queueing or training, which checking the run again would not make."""
_UNITS = {"sft": "row", "dpo": "pair", "grpo": "prompt", "distill": "prompt"}


class Job:
    def __init__(self, services: TrainingServices, implementations: Implementations, run: Run) -> None:
        self._implementations = implementations
        self._services = services
        self._runs = services.store.runs
        self.run = run
        self.control = Control(OperationContext(self._log_progress), services.local_backend.priority)
        self.was_halted = False
        """Whether it was asked to halt, as against pausing by itself."""
        self._last_progress = ""

    def _log_progress(self, progress: OperationEvent) -> None:
        if isinstance(progress, Progress) and (topic := progress.message.partition(" · ")[0]) != self._last_progress:
            self._last_progress = topic
            self._log(f"{topic}…")

    def _log(self, text: str) -> None:
        self._runs.log(self.run.run, text)

    def _update(self, **changes: Any) -> None:
        self.run = self._runs.update(self.run.run, **changes)

    def halt(self, status: RunStatus) -> None:
        self.control.halt_as, self.was_halted = status, True
        # Before the first step, and after the version is made, there is nothing to save.
        if self._runs.get(self.run.run).status in ("preparing", "scoring"):
            self.control.task.stop.set()

    def cancel(self) -> None:
        self.control.halt_as = None
        self.control.task.stop.set()

    def work(self) -> None:
        """Run until completed, or until halted with a checkpoint saved. The memory is released either way."""
        services, task = self._services, self.control.task
        if self.run.version:
            # It was stopped while its version was being benchmarked.
            self._benchmark()
            return
        prepared = prepare(services, self._implementations, self.run, task)
        self._record(prepared)
        if (suite := OwnSuite.of(services, self.run, prepared, task)) and not self.run.step:
            MetricsLogger(self._runs, self.run, 1).warn(suite.findings())
            self._update(baselines=suite.baselines(task))
        try:
            with services.store.staging.folder() as adapter, contextlib.ExitStack() as consulted:
                for route in local_routes(services, sorted(prepared.planner.consulted)):
                    consulted.enter_context(
                        services.local_backend.acquire(route, services.local_backend.prepare(route, task)[0], 0, task)
                    )
                with self._implementations.launchers[self.run.recipe.launcher].launch(
                    self.run, prepared, self.control
                ) as train:
                    finished = self._train(prepared, train, adapter)
                if finished:
                    task.check()
                    self._publish(adapter, suite)
            if finished and self.run.status != "completed":
                self._benchmark()
        finally:
            services.local_backend.serve_training(self.run.archetype, None)

    def _record(self, prepared: Prepared) -> None:
        plans, own = prepared.plans, scored(prepared.plans)
        for number, plan in enumerate(plans, start=1):
            stage = plan.summary
            label = "Refit: " if stage.refit else f"Stage {number}: " if len(own) > 1 else ""
            rows = plural(stage.train_rows, "sequence" if plan.recipe.pulls else _UNITS[stage.method])
            self._log(f"{label}{rows} to train on and {stage.validation_rows:,} to validate: {stage.steps:,} steps.")
            for note in plan.notes:
                self._log(note)
        for finding in prepared.findings:
            self._log(str(finding))
        budget, concerns = budget_of(self._services.store, self.run.archetype, self.run.recipe, plans)
        last = own[-1]
        left_out = last.training.rows + last.validation.rows - last.summary.train_rows - last.summary.validation_rows
        kept = [found for found in self.run.findings if found.code in _KEPT and found not in prepared.findings]
        plugins = [plugin for plan in plans if plan.rewards for plugin in plan.rewards.plugins.values()]
        plugins += [plan.environment.plugin for plan in plans if isinstance(plan.environment, PluginEnvironment)]
        libraries = {name: importlib.metadata.version(name) for name in LIBRARIES}
        libraries |= {f"plugins/{plugin.file.name}": plugin.sha256[:12] for plugin in plugins}
        for name, version in self.run.libraries.items():
            if libraries.get(name, version) != version:
                self._log(f"{name} has changed since this run began: it was {version}, and is {libraries[name]}.")
        if closed := prepared.setup.sampling.closed:
            self._log(f"Every reply is {closed.summary}, so the version will be kept to that.")
        teachers = dict(self.run.teachers)
        for teacher in (plan.teacher for plan in plans if plan.teacher):
            assert teacher.base, "a job has its bases"
            label = teacher.route.role.label
            teachers[label] = teachers[label].model_copy(update={"revision": teacher.base.key.revision})
        self._runs.set_up(self.run.run, prepared.setup)
        self._update(
            recipe=prepared.planner.initial.recipe.settled([plan.recipe for plan in own]),
            metric=prepared.data[len(own) - 1].metric,
            revision=prepared.base.key.revision,
            teachers=teachers,
            stages=[plan.summary for plan in plans],
            total_steps=sum(plan.summary.steps for plan in plans),
            train_rows=last.summary.train_rows,
            validation_rows=last.summary.validation_rows,
            skipped_rows=last.chosen.report.skipped_rows + left_out if last.chosen else 0,
            budget=budget,
            findings=[*prepared.findings, *concerns, *kept],
            warnings=warnings_in([*prepared.findings, *concerns, *kept]),
            libraries=libraries,
        )

    def _train(self, prepared: Prepared, train_stage: TrainStage, adapter: Path) -> bool:
        def train(number: int, start: Path | None, folder: Path, out: Path) -> bool:
            with _open_stage(
                self._implementations, self.run, prepared, self.control, number, start, folder, out
            ) as context:
                return train_stage(context)

        start, last = prepared.planner.initial.adapter, len(prepared.plans)
        root, staging = self._runs.folder(self.run.run), self._services.store.staging
        for number, stage in enumerate(self.run.stages, start=1):
            result = root / f"stage-{number}" / "adapter"
            checkpoints = root if number == last else result.parent
            waits = self.run.pause_at is not None and self.run.pause_at < stage.first_step + stage.steps
            if number == last and not waits and not is_whole(result):
                if not train(number, start, checkpoints, adapter):
                    return False
                if stage.refit and start:
                    _copy_adapter(start, adapter / BEFORE_REFIT)
                return True
            if not is_whole(result):
                if moved := staging.trash(result, f"run-{self.run.run}-stage-{number}"):
                    self._log(f"The result of stage {number} is damaged, so it is made again. It is now in {moved}.")
                with staging.folder() as out:
                    if not train(number, start, checkpoints, out):
                        return False
                    seal(out, result)
                if not waits:
                    self._log(f"Stage {number} is done. Stage {number + 1} starts from its weights.")
            if waits:
                self._update(awaits_sweep=True)
                self.control.halt_as = self.control.halt_as or "paused"
                return False
            start = result
        _copy_adapter(result, adapter)
        return True

    def _publish(self, adapter: Path, suite: OwnSuite | None) -> None:
        store, run = self._services.store, self._runs.get(self.run.run)
        with self._services.model_manager.swap_on_change(run.archetype), store.database.transaction():
            version = add_version(store, run, adapter)
            if suite:
                suite.adopt()
            made = self._runs.update(run.run, status="scoring", version=version.version, eta_seconds=None)
            store.events.note("run", f"Run {run.run} made {made.made}.")
            if not self._services.releases.needs_benchmark(version) and not self._has_own_suite():
                made = self._complete(version, None)
        self.run = made

    def _has_own_suite(self) -> bool:
        return not self.run.automatic and self._services.store.suites.made_by_run(self.run.archetype) is not None

    def _benchmark(self) -> None:
        """Score the new version, and complete the run."""
        store, releases, name = self._services.store, self._services.releases, self.run.archetype
        self._update(status="scoring")
        version, objection = find_version(store.archetypes.get(name), self.run.version or BASE), None
        assert version, "the run has made one"
        if releases.needs_benchmark(version):
            objection = releases.why_below_base(version, self.control.task)
        elif self._has_own_suite():
            self._services.held_out.benchmark(version, self.control.task)
        with self._services.model_manager.swap_on_change(name), store.database.transaction():
            made = self._complete(version, objection)
        self.run = made

    def _complete(self, version: Version, objection: str | None) -> Run:
        """End the run, with its version live, held or waiting. Call inside a transaction."""
        held, run = self._services.releases.deploy_if_first(version, objection), self._runs.get(self.run.run)
        live = self._services.store.archetypes.get(run.archetype).live_version == version.version
        state = f"It is held. {held}" if held else "It is live." if live else "It waits for a deploy."
        self._log(" ".join(filter(None, [f"Made {run.made}.", state, run.result])))
        # Before anyone hears of the end.
        self._services.local_backend.serve_training(run.archetype, None)
        self._services.store.database.after_commit(partial(remove_all, self._runs.folder(run.run)))
        ended = self._runs.update(run.run, status="completed", held=held, finished_at=time.time())
        forget_old(self._services.store, run.archetype)
        return ended


def _copy_adapter(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for name in (CONFIG, WEIGHTS):
        shutil.copyfile(source / name, target / name)


@contextlib.contextmanager
def _open_stage(
    implementations: Implementations,
    run: Run,
    prepared: Prepared,
    control: Control,
    number: int,
    start: Path | None,
    folder: Path,
    out: Path,
) -> Iterator[StageContext]:
    """Build a stage's context in the engine. A worker builds its own, with proxies for the engine's parts."""
    services, plan, data = prepared.planner.services, prepared.plans[number - 1], prepared.data[number - 1]
    base = prepared.planner.initial.spec._replace(revision=run.revision)
    prompting = prepared.renderer.template, prepared.setup.system_prompt
    rollouts = implementations.rollouts_for(plan)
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
            saved_steps=SavedSteps(store, run.run, number, plan.recipe.save_total_limit),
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
