"""The check before a run: what it will do, what it needs, and what is wrong. Loads no weights."""

import statistics
from functools import partial

from ...common.operation import OperationContext
from ...common.units import plural
from ...data.lengths import RowLength
from ...hardware.system import CPU
from ...models import runtime
from ...models.bases import BaseSpec
from ...schema.data import DataReport
from ...schema.recipe import Method
from ...schema.training import TrainingPlan, TrainRequest
from ...store.store import Store
from ..findings import warnings_in
from ..protocols import Implementations
from ..services import TrainingServices
from .auto_config import rows_in_a_step
from .aux_models import budget_of
from .checks import LengthStats, Limit
from .initial_model import InitialModel
from .planner import RunPlanner
from .selection import DataSelection, DataSplit
from .stage_plan import StagePlan, scored
from .tokenizing import ExampleTokenizer

_BYTES_IN_A_TOKEN = 3
_SAMPLE_ROWS = 300
_NO_DATA = {"kind": "scored", "rows": 0, "skipped": [], "skipped_rows": 0, "warnings": [], "map": {}, "preview": []}
# Forward and backward through frozen weights take two operations a weight each. An evaluation is the forward alone.
_OPERATIONS_PER_WEIGHT = 4
_SHARE_OF_PEAK = 0.5
_LEAST_STEPS = 3


def plan_run(
    services: TrainingServices,
    implementations: Implementations,
    request: TrainRequest,
    initial: InitialModel,
    task: OperationContext,
) -> TrainingPlan:
    base = services.bases.find(initial.spec)
    planner = RunPlanner(services, implementations, request.archetype, initial, base, task)
    measure = partial(_measure, services, initial.system_prompt)
    assert request.dataset is not None, "an environment has made it, if none was given"
    plans = planner.plan_stages(request.dataset, request.map, request.validation_dataset, measure)
    fits = [planner.fit(plan.working_with_rollouts) for plan in plans]
    verdict, findings = max(fits, key=lambda fit: fit.needed_bytes), planner.findings(plans)
    budget, concerns = budget_of(services.store, request.archetype, initial.recipe, plans)
    findings += concerns
    sources = [source for plan in plans if (source := implementations.external_source(plan.recipe))]
    seconds, basis = None, "The base is not downloaded."
    if not initial.recipe.trains_here:
        basis = "It is trained on other machines, whose speed is not known."
    elif sources:
        basis = f"{sources[0].title}'s environments set the pace."
    elif base:
        seconds, basis = _estimate_seconds(planner, plans, verdict.device)
    notes = [note for plan in plans for note in plan.notes]
    if (workers := initial.recipe.team) > 1:
        notes.append(f"Each of {workers} workers takes a batch, so a step learns from {workers} times as much.")
    if ahead := services.store.runs.active():
        notes.append(f"It waits for {plural(len(ahead), 'run')}, whose memory is then free too.")
    last = scored(plans)[-1]
    chosen = last.chosen
    return TrainingPlan(
        data=chosen.report if chosen else DataReport(dialect=f"groups from {sources[-1].title}", **_NO_DATA),
        train_rows=last.summary.train_rows,
        validation_rows=last.summary.validation_rows,
        total_steps=sum(plan.summary.steps for plan in plans),
        stages=[plan.summary for plan in plans],
        learning_rate=last.recipe.learning_rate,
        fit=verdict,
        budget=budget,
        seconds=seconds,
        time_basis=basis,
        findings=findings,
        notes=notes,
        warnings=warnings_in(findings),
    )


def _tokens(plan: StagePlan) -> float:
    """Estimate a stage's tokens as a run counts them: in every row, shared or not."""
    recipe, steps = plan.recipe, plan.summary.steps
    kept, rows = plan.training.kept() or [plan.training.limit.tokens], rows_in_a_step(recipe)
    row = sum(kept) / len(kept)
    if recipe.reads_prompts:
        return steps * rows * recipe.group_size * (row + plan.memory.completion / 2)
    # An evaluation has no backward pass.
    validated = plan.evaluations * sum(plan.validation.kept()) * plan.validation.scale / 2
    trained = steps * min(rows, max(1, len(kept) * plan.training.scale)) * row
    return (trained + validated) * (2 if recipe.method == "dpo" else 1)


def _measure(
    services: TrainingServices,
    system_prompt: str,
    method: Method,
    tokenizer: ExampleTokenizer | None,
    limit: Limit,
    chosen: DataSelection,
) -> tuple[LengthStats, ...]:
    def stats(split: DataSplit) -> LengthStats:
        table, rows = split.table, split.rows
        if tokenizer is None:
            sizes = ((row.size + len(system_prompt)) // _BYTES_IN_A_TOKEN for row in rows)
            return LengthStats([RowLength(0, ((size, 0),), table.kind == "text") for size in sizes], len(rows), limit)
        if method != "sft":
            return LengthStats(
                [length for length, _ in tokenizer.items(method, split.some(_SAMPLE_ROWS))], len(rows), limit
            )
        measured = services.length_estimator.measure(table, tokenizer.renderer, system_prompt, tokenizer.task)
        sample, largest = (
            [found[row.position] for row in rows if row.position in found]
            for found in (measured.sample, measured.largest)
        )
        # A few rows out of very many may all have missed the sample, which then stands for them.
        return LengthStats(sample or (list(measured.sample.values()) if rows else []), len(rows), limit, largest)

    training, validation = chosen.training, chosen.validation
    # Rows of a separate validation file have numbers of their own, so its findings wait for the job.
    both = training.with_rows(training.rows + validation.rows) if validation.table is training.table else training
    return stats(training), stats(validation), stats(both)


def _estimate_seconds(planner: RunPlanner, plans: list[StagePlan], device: str) -> tuple[float | None, str]:
    """Estimate a run's time. Returns the seconds and what they rest on."""
    store, spec, workers = planner.services.store, planner.initial.spec, planner.initial.recipe.team
    work = [(plan.recipe.method, _tokens(plan)) for plan in plans]
    known = {method: found for method, _ in work if (found := _known_speed(store, spec, device, workers, method))}
    if all(method in known for method, _ in work):
        runs = " and ".join(f"run {run}" for run in sorted({run for run, _ in known.values()}))
        return sum(tokens / known[method][1] for method, tokens in work), f"From the speed of {runs}, on the same base."
    if store.runs.active():
        return None, "The device is busy with another run, so its speed cannot be measured now."
    with runtime.importing():
        from ...models.device_check import product_speed
    speed = _SHARE_OF_PEAK * product_speed(device, store.settings.current.dtype) * (1 if device == CPU else workers)
    operations = sum(tokens for _, tokens in work) * _OPERATIONS_PER_WEIGHT * planner.shape.active_parameters
    for plan in plans:
        if teacher := plan.memory.teacher:
            read = _tokens(plan) + plan.summary.steps * teacher.extra
            operations += read * _OPERATIONS_PER_WEIGHT / 2 * teacher.shape.active_parameters
    return operations / speed, "Rough, as the time comes from a short test of the device's speed."


def _known_speed(store: Store, spec: BaseSpec, device: str, workers: int, method: Method) -> tuple[int, float] | None:
    """Return the newest run like this one, and its tokens per second."""
    for run in store.runs.all():
        alike = (run.base, run.quantization, run.device, run.recipe.team) == (*spec[:2], device, workers)
        has_speed = run.recipe.trains_here and run.stages and run.step >= _LEAST_STEPS
        if alike and has_speed and run.stages[run.stage - 1].method == method:
            metrics = [metric for metric in store.runs.latest_metrics(run.run, 50) if metric.stage == run.stage]
            if metrics and (speed := statistics.median(metric.tokens_per_second or 0 for metric in metrics)):
                return run.run, speed
    return None
