"""The steps of a cycle. Any of them may be taken again after a crash, and then repeats no effect."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...common.errors import ConflictError
from ...common.operation import OperationContext
from ...common.units import plural
from ...schema.archetypes import DeployRequest
from ...schema.automation import AutomationSettings, Cycle, CycleStatus, Readiness
from ...schema.budget import CapReachedError
from ...schema.evaluation import format_score
from ...schema.judging import JudgeRequest
from ...schema.names import BASE
from ...schema.training import RESUMABLE_STATUSES, Run, TrainRequest
from ...schema.trajectories import count_trajectories
from ...training.queue import JobQueue
from ...training.services import TrainingServices
from ..evaluation.gate import Gate
from ..releases.service import Releases
from ..trajectories.judging import JudgingRun
from ..trajectories.outcomes import back_fill_kept
from .readiness import QUALITY_SAMPLE, assess, held_out_prompts, suite_condition
from .training_plan import choose_data, choose_passes, choose_start

_RELEASE_KEYS = {"strategy", "percent", "callers"}


class RunPausedError(Exception):
    """The cycle's run is paused. The cycle waits, without a thread, until it is resumed or cancelled."""


@dataclass(frozen=True)
class StepOutcome:
    reason: str
    skipped: bool = False
    ends: CycleStatus | None = None
    warnings: Sequence[str] = ()
    learned: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the cycle, stored with the step."""


class Steps:
    def __init__(self, training_services: TrainingServices, jobs: JobQueue, gate: Gate, releases: Releases) -> None:
        self._services, self._store, self._jobs = training_services, training_services.store, jobs
        self._gate, self._releases, self._cycles = gate, releases, training_services.store.cycles

    def readiness(self, name: str) -> Readiness:
        new, settings = self._cycles.new_data(name, QUALITY_SAMPLE), self._cycles.settings(name)
        return assess(self._store.trajectories, new, settings, suite_condition(self._store, name))

    def take(self, cycle: Cycle, task: OperationContext) -> StepOutcome:
        steps = {
            "backfill": ("Applying outcomes", self._backfill),
            "score": ("Judging", self._score),
            "readiness": ("Checking readiness", self._check),
            "select": ("Choosing the data", self._select),
            "train": ("Starting the run", self._train),
            "benchmark": ("Benchmarking", self._benchmark),
            "gate": ("Gating", self._check_gate),
            "deploy": ("Deploying", self._deploy),
        }
        # Checked before a cancel, which may have come too late.
        if cycle.version and self._was_released(cycle):
            skipped = cycle.next_step != "deploy"
            return StepOutcome(f"{cycle.version} has been deployed.", skipped=skipped, ends="deployed")
        if cycle.cancelling:
            return self._abandon(cycle)
        task.check()
        assert cycle.next_step, "it has not ended"
        doing, step = steps[cycle.next_step]
        task.report(doing)
        return step(cycle, self._cycles.settings(cycle.archetype), task)

    def _abandon(self, cycle: Cycle) -> StepOutcome:
        if (number := self._cycles.run_of(cycle)) is None:
            return StepOutcome("It was cancelled.", ends="cancelled")
        with contextlib.suppress(ConflictError):
            self._jobs.cancel(number)
        run = self._jobs.wait(number, OperationContext())
        made = f" {run.version} was made, and is not deployed." if run.version else ""
        learned = {"run": number, "version": run.version}
        return StepOutcome(f"It was cancelled.{made}", ends="cancelled", learned=learned)

    def _backfill(self, cycle: Cycle, settings: AutomationSettings, task: OperationContext) -> StepOutcome:
        if (filled := back_fill_kept(self._store, cycle.archetype, task)) is None:
            return StepOutcome("No outcomes have been given.", skipped=True)
        left = f" Still unresolved: {filled.unresolved:,}." if filled.unresolved else ""
        where = f" in {count_trajectories(filled.trajectories)}" if filled.steps else ""
        return StepOutcome(f"Outcomes gave a reward to {plural(filled.steps, 'step')}{where}.{left}")

    def _score(self, cycle: Cycle, settings: AutomationSettings, task: OperationContext) -> StepOutcome:
        if (judge := settings.judge_model) is None:
            return StepOutcome("No judge is set, so the trajectories' own rewards count.", skipped=True)
        request = JudgeRequest(archetype=cycle.archetype, judge_model=judge)
        closed = self._cycles.in_closed_windows(cycle.archetype)
        done = JudgingRun(self._store, self._services.dispatcher, request, task, closed).run()
        task.check()
        if not done.trajectories:
            return StepOutcome("No closed window has anything for the judge.", skipped=True)
        causes = [f"Left unscored: {one.explanation}" for one in done.verdicts[:1] if one.score is None]
        reason = f"{judge} scored {done.scored:,} of {count_trajectories(done.trajectories)} in closed windows."
        return StepOutcome(reason, warnings=[*done.warnings, *causes])

    def _check(self, cycle: Cycle, settings: AutomationSettings, task: OperationContext) -> StepOutcome:
        found = self.readiness(cycle.archetype)
        if found.ready:
            return StepOutcome(f"Ready: {count_trajectories(found.trajectories)} in {plural(found.groups, 'group')}.")
        if not cycle.forced:
            return StepOutcome(f"Not ready. {found.unmet}", ends="not_ready")
        if not self._cycles.examples(cycle.archetype):
            return StepOutcome("Not ready, even when forced: no trajectory has a score.", ends="not_ready")
        return StepOutcome("Forced, though it is not ready.", warnings=[found.unmet])

    def _select(self, cycle: Cycle, settings: AutomationSettings, task: OperationContext) -> StepOutcome:
        self._cycles.note_considered(cycle)
        name, examples = cycle.archetype, self._cycles.examples(cycle.archetype)
        held_out = held_out_prompts(self._store, self._services.library, name, task)
        data = choose_data(self._services, cycle, settings, examples, held_out, task)
        start, why = choose_start(self._store, name, len(examples), settings, self._releases.rolled_back(name))
        passes, remark = choose_passes(settings, data.rows)
        recipe = settings.recipe | passes | {"method": settings.method, "start_from": start}
        cap = f" from the newest {settings.max_examples:,}" if len(examples) > settings.max_examples else ""
        reason = f"{why} {settings.method.upper()} on {plural(data.rows, 'row')}{cap}. {remark}".strip()
        return StepOutcome(reason, warnings=data.warnings, learned={"dataset": data.dataset.id, "recipe": recipe})

    def _train(self, cycle: Cycle, settings: AutomationSettings, task: OperationContext) -> StepOutcome:
        if (number := self._cycles.run_of(cycle)) is None:
            request = TrainRequest.parse(cycle.model_dump(include={"archetype", "dataset", "recipe"}))
            number = self._jobs.submit(request, automatic=True).run
        self._cycles.update(cycle.cycle, run=number)
        while (run := self._jobs.wait(number, task)).status in RESUMABLE_STATUSES:
            if run.status == "paused":
                raise RunPausedError(_why_paused(run))
            task.check()
            # The user may be quicker.
            with contextlib.suppress(ConflictError):
                self._jobs.resume(number)
        if run.status == "cancelled":
            return StepOutcome(f"Run {number} was cancelled.", ends="cancelled")
        if run.status == "failed":
            return StepOutcome(f"Run {number} failed: {run.error}", ends="failed")
        reason = f"Run {number} made {run.version} in {plural(run.total_steps, 'step')}."
        return StepOutcome(reason, warnings=run.warnings, learned={"version": run.version})

    def _benchmark(self, cycle: Cycle, settings: AutomationSettings, task: OperationContext) -> StepOutcome:
        assert cycle.version, "the run has made it"
        verdict = self._gate.evaluate(cycle.archetype, cycle.version, task, automatic=True)
        other = "the base" if verdict.against == BASE else verdict.against
        scores = " ".join(
            f"On {one.suite}, {cycle.version} has {format_score(one.metric, one.score)} "
            f"and {other} {format_score(one.metric, one.against_score)}."
            for one in verdict.comparisons
        )
        reason = scores or ("Nothing could be compared." if verdict.has_suite else "There is no suite.")
        return StepOutcome(reason, skipped=not scores, warnings=verdict.warnings, learned={"verdict": verdict})

    def _check_gate(self, cycle: Cycle, settings: AutomationSettings, task: OperationContext) -> StepOutcome:
        assert cycle.verdict, "the benchmark has given it"
        if cycle.verdict.outcome == "passed":
            return StepOutcome(cycle.verdict.reason)
        return StepOutcome(f"{cycle.version} is not deployed. {cycle.verdict.reason}", ends="refused")

    def _was_released(self, cycle: Cycle) -> bool:
        """Tell whether the cycle's version was ever deployed, whatever has happened to it since."""
        trail = self._releases.history(cycle.archetype)
        return any(entry.version == cycle.version and entry.action != "refuse" for entry in trail)

    def _deploy(self, cycle: Cycle, settings: AutomationSettings, task: OperationContext) -> StepOutcome:
        name, version = cycle.archetype, cycle.version
        holds = {
            "the strategy is manual": settings.strategy == "manual",
            "the live version is pinned": self._releases.is_pinned(name),
            "automation has been turned off": cycle.trigger == "interval" and not settings.enabled,
            "another release is under way": len(self._releases.in_use(name)) > 1,
        }
        if cause := next((cause for cause, found in holds.items() if found), None):
            return StepOutcome(f"{version} passed, and waits for you to deploy it: {cause}.", ends="held")
        request = DeployRequest.parse({"version": version, **settings.model_dump(include=_RELEASE_KEYS)})
        made = self._releases.deploy(name, request, task, automatic=True)
        return StepOutcome(made.summary, ends="deployed" if made.deployed else "refused", warnings=made.warnings)


def _why_paused(run: Run) -> str:
    cap = next((str(finding) for finding in run.findings if finding.code == CapReachedError.code), "")
    return f"Run {run.run} is paused, and the cycle goes on when it is resumed. {cap}".strip()
