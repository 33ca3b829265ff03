"""A stage that learns from Atropos, worked out. It has no rows to measure."""

from collections.abc import Callable
from dataclasses import replace

from ...models.pool import Working
from ...models.sizing import Shape
from ...schema.models import Fit
from ...schema.recipe import Recipe
from ...schema.settings import Settings
from ...schema.training import RunStage
from ..checks import Limit, Tally, recipe_findings
from ..choices import Choices
from ..footprint import Footprint
from ..layout import Layout
from .needs import atropos_findings

_STEPS = 100


def pulled_layout(
    recipe: Recipe, first_step: int, settings: Settings, shape: Shape, limit: int, fit: Callable[[Working], Fit]
) -> Layout:
    """`limit` is the most tokens in a sequence."""
    choices = Choices(recipe, [])
    choices.decide("max_steps", _STEPS, f"It takes {_STEPS} steps, as Atropos has no epochs.")
    choices.decide("validation_split", 0, "Nothing is validated here, as the environments do that themselves.")
    choices.decide("eval_steps", choices.recipe.max_steps)
    choices.decide("max_length", limit, f"A sequence has at most {limit:,} tokens.")
    steps, size = choices.schedule(shape, 1, 0), recipe.step_batch
    # Any part of a sequence may be its completion.
    footprint = Footprint(shape, choices.recipe, 0, 0, limit)
    micro_batch, nothing = choices.memory(footprint, size, fit), Tally([], 0, Limit(limit, truncation=False))
    summary = RunStage(
        method="grpo",
        dataset="",
        dataset_name="Atropos",
        first_step=first_step,
        steps=steps,
        train_rows=steps * size,
        validation_rows=0,
    )
    step = f"A step is {size:,} sequences, which the environments' group_size must divide."
    return Layout(
        recipe=choices.recipe,
        summary=summary,
        training=nothing,
        validation=nothing,
        footprint=replace(footprint, recipe=choices.recipe),
        micro_batch=micro_batch,
        findings=[*recipe_findings(recipe), *atropos_findings(recipe, settings, steps, limit)],
        notes=[*choices.notes, step],
    )
