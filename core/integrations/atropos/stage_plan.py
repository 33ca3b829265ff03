"""A stage that learns from Atropos, worked out. It has no rows to measure."""

from collections.abc import Callable
from dataclasses import replace

from ...models.memory.dims import ModelDims
from ...models.pool import MemoryEstimate
from ...schema.models import Fit
from ...schema.recipe import Recipe
from ...schema.settings import Settings
from ...schema.training import RunStage
from ...training.planning.auto_config import AutoConfig
from ...training.planning.checks import LengthStats, Limit, recipe_findings
from ...training.planning.memory_estimate import StageMemory
from ...training.planning.stage_plan import StagePlan
from .preflight import atropos_findings

_STEPS = 100


def atropos_stage_plan(
    recipe: Recipe,
    first_step: int,
    settings: Settings,
    shape: ModelDims,
    limit: int,
    fit: Callable[[MemoryEstimate], Fit],
) -> StagePlan:
    """`limit` is the most tokens in a sequence."""
    auto = AutoConfig(recipe, [])
    auto.decide("max_steps", _STEPS, f"It takes {_STEPS} steps, as Atropos has no epochs.")
    auto.decide("validation_split", 0, "Nothing is validated here, as the environments do that themselves.")
    auto.decide("eval_steps", auto.recipe.max_steps)
    auto.decide("max_length", limit, f"A sequence has at most {limit:,} tokens.")
    steps, size = auto.schedule(shape, 1, 0), recipe.step_batch
    # Any part of a sequence may be its completion.
    footprint = StageMemory(shape, auto.recipe, 0, 0, limit)
    micro_batch, nothing = auto.memory(footprint, size, fit), LengthStats([], 0, Limit(limit, truncation=False))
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
    return StagePlan(
        recipe=auto.recipe,
        summary=summary,
        training=nothing,
        validation=nothing,
        footprint=replace(footprint, recipe=auto.recipe),
        micro_batch=micro_batch,
        findings=[*recipe_findings(recipe), *atropos_findings(recipe, settings, steps, limit)],
        notes=[*auto.notes, step],
    )
