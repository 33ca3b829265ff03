"""The check before a run: what it will do, what it needs, and what is wrong. Loads no weights."""

from functools import partial

from ..data.lengths import RowLength
from ..schema.data import DataReport
from ..schema.recipe import Method
from ..schema.task import Task
from ..schema.training import TrainingPlan, TrainRequest
from ..schema.units import plural
from .checks import Limit, Tally
from .choices import rows_in_a_step
from .demands import budget_of
from .findings import warnings_in
from .items import Reader
from .layout import Layout
from .origin import Origin
from .selection import Selection, Side
from .surveyor import Surveyor
from .timing import estimate_seconds
from .workshop import Workshop

_BYTES_IN_A_TOKEN = 3
_SAMPLE_ROWS = 300
_NO_DATA = {"rows": 0, "skipped": [], "skipped_rows": 0, "warnings": [], "map": {}, "preview": []}


def plan_run(shop: Workshop, request: TrainRequest, origin: Origin, task: Task) -> TrainingPlan:
    base = shop.bases.find(origin.spec)
    surveyor = Surveyor(shop, request.archetype, origin, base, task)
    measure = partial(_measure, shop, origin.system_prompt)
    assert request.dataset is not None, "an environment has made it, if none was given"
    layouts = surveyor.lay_out(request.dataset, request.map, request.validation_dataset, measure)
    fits = [surveyor.fit(layout.working_with_rollouts) for layout in layouts]
    verdict, findings = max(fits, key=lambda fit: fit.needed_bytes), surveyor.findings(layouts)
    budget, concerns = budget_of(shop.store, request.archetype, origin.recipe, layouts)
    findings += concerns
    seconds, basis = None, "The base is not downloaded."
    if not origin.recipe.trains_here:
        basis = "It is trained on other machines, whose speed is not known."
    elif any(layout.recipe.pulls for layout in layouts):
        basis = "Atropos's environments set the pace."
    elif base:
        work = [(layout.recipe.method, _tokens(layout)) for layout in layouts]
        seconds, basis = estimate_seconds(
            shop.store, origin.spec, surveyor.shape, verdict.device, origin.recipe.team, work
        )
    notes = [note for layout in layouts for note in layout.notes]
    if (workers := origin.recipe.team) > 1:
        notes.append(f"Each of {workers} workers takes a batch, so a step learns from {workers} times as much.")
    if ahead := shop.store.runs.active():
        notes.append(f"It waits for {plural(len(ahead), 'run')}, whose memory is then free too.")
    chosen = layouts[-1].chosen
    return TrainingPlan(
        data=chosen.report if chosen else DataReport(kind="scored", dialect="groups from Atropos", **_NO_DATA),
        train_rows=layouts[-1].summary.train_rows,
        validation_rows=layouts[-1].summary.validation_rows,
        total_steps=sum(layout.summary.steps for layout in layouts),
        stages=[layout.summary for layout in layouts],
        fit=verdict,
        budget=budget,
        seconds=seconds,
        time_basis=basis,
        findings=findings,
        notes=notes,
        warnings=warnings_in(findings),
    )


def _tokens(layout: Layout) -> float:
    """As a run counts them: in every row, shared or not."""
    recipe, steps = layout.recipe, layout.summary.steps
    kept, rows = layout.training.kept() or [layout.training.limit.tokens], rows_in_a_step(recipe)
    row = sum(kept) / len(kept)
    if recipe.method == "grpo":
        return steps * rows * recipe.num_generations * (row + layout.footprint.completion / 2)
    # An evaluation has no backward pass.
    validated = layout.evaluations * sum(layout.validation.kept()) * layout.validation.scale / 2
    trained = steps * min(rows, max(1, len(kept) * layout.training.scale)) * row
    return (trained + validated) * (2 if recipe.method == "dpo" else 1)


def _measure(
    shop: Workshop, system_prompt: str, method: Method, reader: Reader | None, limit: Limit, chosen: Selection
) -> tuple[Tally, ...]:
    def tally(side: Side) -> Tally:
        table, rows = side.table, side.rows
        if reader is None:
            sizes = ((row.size + len(system_prompt)) // _BYTES_IN_A_TOKEN for row in rows)
            return Tally([RowLength(0, ((size, 0),), table.kind == "text") for size in sizes], len(rows), limit)
        if method != "sft":
            return Tally([length for length, _ in reader.items(method, side.some(_SAMPLE_ROWS))], len(rows), limit)
        measured = shop.ruler.measure(table, reader.renderer, system_prompt, reader.task)
        sample, largest = (
            [found[row.position] for row in rows if row.position in found]
            for found in (measured.sample, measured.largest)
        )
        # A few rows out of very many may all have missed the sample, which then stands for them.
        return Tally(sample or (list(measured.sample.values()) if rows else []), len(rows), limit, largest)

    training, validation = chosen.training, chosen.validation
    # Rows of a separate validation file have numbers of their own, so its findings wait for the job.
    both = training.with_rows(training.rows + validation.rows) if validation.table is training.table else training
    return tally(training), tally(validation), tally(both)
