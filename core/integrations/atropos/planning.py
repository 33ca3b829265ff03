"""Plans and checks a stage that learns from Atropos. It has no rows to measure."""

from collections.abc import Iterator
from dataclasses import replace

from ...common.errors import ConflictError, InvalidInputError
from ...schema.atropos import ATROPOS, AtroposOptions
from ...schema.exploration import PLAYING_KEYS
from ...schema.recipe import Recipe
from ...schema.settings import Settings
from ...schema.training import Finding, RunStage
from ...serving.backends.http import HttpError
from ...training.findings import is_set, refusal, warning
from ...training.planning.auto_config import AutoConfig
from ...training.planning.base import Planner
from ...training.planning.checks import LengthStats, Limit
from ...training.planning.memory_estimate import StageMemory
from ...training.planning.stage_plan import StagePlan
from ..http import describe_error
from .server import AtroposServer, AtroposTerms

_STEPS = 100
_TOKENS = 2048
"""The default of Atropos's environments."""


def plan_stage(planner: Planner, recipe: Recipe, first_step: int) -> StagePlan:
    shape, limit = planner.shape, min(recipe.max_length or _TOKENS, planner.context)
    auto = AutoConfig(recipe, [])
    auto.decide("max_steps", _STEPS, f"It takes {_STEPS} steps, as Atropos has no epochs.")
    auto.decide("validation_split", 0, "Nothing is validated here, as the environments do that themselves.")
    auto.decide("eval_steps", auto.recipe.max_steps)
    auto.decide("max_length", limit, f"A sequence has at most {limit:,} tokens.")
    steps, size = auto.schedule(shape, 1, 0), recipe.step_batch
    # Any part of a sequence may be its completion.
    memory = StageMemory(shape, auto.recipe, 0, 0, limit)
    nothing = LengthStats([], 0, Limit(limit, truncation=False))
    micro_batch = planner.size_micro_batch(auto, memory, size)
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
        memory=replace(memory, recipe=auto.recipe),
        micro_batch=micro_batch,
        findings=[],
        notes=[*auto.notes, step],
    )


def address(recipe: Recipe, settings: Settings) -> str:
    if url := AtroposOptions.parse(recipe.environment_options).url or settings.atropos_api_url:
        return url
    raise InvalidInputError(
        "The environment atropos needs its API server's address. Set environment_options.url, or run "
        "`greenroom settings set atropos_api_url http://127.0.0.1:8000`."
    )


def preflight(planner: Planner, plan: StagePlan) -> Iterator[Finding]:
    recipe = plan.recipe
    if not planner.in_engine:
        message = "Atropos's environments sample from the engine's own copy of the weights, so it must be the trainer."
        yield refusal("launcher", message, "Set launcher to thread.")
    if recipe.rewards:
        yield refusal(ATROPOS, "Atropos's environments give the scores.", "Leave rewards out.")
    if recipe.validation_split:
        yield refusal(ATROPOS, "Atropos's environments validate for themselves.", "Leave validation_split out.")
    if unread := [key for key in PLAYING_KEYS if is_set(key, recipe)]:
        message = f"Atropos's environments do the playing, so {' and '.join(unread)} will not be used."
        yield warning("unused_key", message, "Give such settings to the environments.")
    url = address(recipe, planner.services.store.settings.current)
    try:
        AtroposServer(url).has_trainer(AtroposTerms(recipe.step_batch, plan.training.limit.tokens, plan.summary.steps))
    except HttpError as error:
        fix = "Start it with `run-api --host 127.0.0.1`, or correct the address."
        yield refusal(ATROPOS, f"The Atropos server at {url} {describe_error(error)}.", fix)
    except ConflictError as error:
        yield refusal(ATROPOS, str(error), "")
