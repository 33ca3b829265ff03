"""The check before a run: what it will do, what it needs, and what is wrong. Loads no weights."""

import math

from ..data.lengths import RowLength
from ..data.rendering import Renderer
from ..models import advice
from ..models.bases import BaseSpec
from ..models.pool import Working
from ..schema.models import Fit
from ..schema.task import Task
from ..schema.training import Finding, TrainingPlan, TrainRequest
from ..schema.units import plural
from . import checks
from .checks import Tally
from .choices import Choices
from .selection import Side, select
from .timing import estimate_seconds
from .workshop import Workshop

_BYTES_IN_A_TOKEN = 3


def plan_run(shop: Workshop, request: TrainRequest, task: Task) -> TrainingPlan:
    archetype = shop.store.archetypes.get(request.archetype)
    spec, choices = BaseSpec.of(archetype), Choices(request.recipe, [])
    chosen = select(shop.library, request.dataset, request.map, request.validation_dataset, choices, task)
    shape, base = shop.bases.shape(spec), shop.bases.find(spec)
    context = spec.context_length or shape.context
    limit, findings = min(request.recipe.max_length, context), list(chosen.findings)
    renderer = shop.bases.renderer(base, checks.renderer_template(request.recipe)) if base else None

    def tally(*sides: Side) -> Tally:
        return _tally(shop, sides, renderer, archetype.system_prompt, limit, task)

    training, validation = tally(chosen.training), tally(chosen.validation)
    # Rows of a separate validation file have numbers of their own, so its findings wait for the job.
    both = tally(*(side for side in (chosen.training, chosen.validation) if side.table is chosen.training.table))
    if base and renderer:
        findings += checks.token_findings(both, context)
        findings += checks.model_findings(base, renderer, request.recipe, chosen.training.table.kind == "text")
    else:
        message = f"{spec.model} is not downloaded, so lengths are guessed from the text."
        findings.append(Finding(code="not_measured", severity="info", message=message, fix="The run checks them."))
    kept = training.kept() or [limit]
    sequences = max(1, round(len(kept) * training.scale))
    steps = choices.schedule(shape, sequences)
    findings += checks.recipe_findings(choices.recipe)

    def fit(working: Working) -> Fit:
        working = advice.with_unpacking(shop.pool, shape, spec.quantization, working)
        return advice.fit(shop.bases, shop.pool, f"Training {archetype.name}", spec, working)

    verdict, recipe = fit(choices.memory(shape, both.longest, sequences, fit)), choices.recipe
    in_a_step = min(sequences, recipe.batch * recipe.gradient_accumulation_steps)
    evaluations = math.ceil(steps / (recipe.eval_steps or steps))
    # An evaluation has no backward pass.
    tokens = steps * in_a_step * sum(kept) / len(kept) + evaluations * sum(validation.kept()) * validation.scale / 2
    seconds, basis = None, "The base is not downloaded."
    if base:
        seconds, basis = estimate_seconds(shop.store, spec, shape, verdict.device, tokens)
    if ahead := shop.store.runs.active():
        choices.notes.append(f"It waits for {plural(len(ahead), 'run')}, whose memory is then free too.")
    return TrainingPlan(
        data=chosen.report,
        train_rows=training.usable_rows(),
        validation_rows=validation.usable_rows(),
        total_steps=steps,
        fit=verdict,
        seconds=seconds,
        time_basis=basis,
        findings=findings,
        notes=choices.notes,
        warnings=checks.warnings_in(findings),
    )


def _tally(
    shop: Workshop, sides: tuple[Side, ...], renderer: Renderer | None, system_prompt: str, limit: int, task: Task
) -> Tally:
    """For sides of one table."""
    table, rows = sides[0].table, [row for side in sides for row in side.rows]
    if renderer is None:
        sizes = ((row.size + len(system_prompt)) // _BYTES_IN_A_TOKEN for row in rows)
        return Tally([RowLength(0, ((size, 0),), table.kind == "text") for size in sizes], len(rows), limit)
    measured = shop.ruler.measure(table, renderer, system_prompt, task)
    sample, largest = (
        [found[row.position] for row in rows if row.position in found] for found in (measured.sample, measured.largest)
    )
    # A few rows out of very many may all have missed the sample, which then stands for them.
    return Tally(sample or (list(measured.sample.values()) if rows else []), len(rows), limit, largest)
