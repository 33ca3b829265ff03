"""Chooses what a cycle trains: from which version, on which trajectories, and for how many epochs."""

import itertools
import math
from collections.abc import Callable, Container
from typing import Any

from ...common.errors import InvalidInputError
from ...common.operation import OperationContext
from ...common.units import plural
from ...data.dialects.messages import Messages
from ...schema.automation import AutomationSettings, Cycle
from ...schema.names import BASE
from ...schema.recipe import Recipe, with_preset
from ...schema.trajectories import TrajectoryDataset, TrajectoryDatasetRequest, TrajectoryFilter
from ...serving.resolve import find_version
from ...store.store import Store
from ...store.tables.archetypes import best_first
from ...training.planning.auto_config import rows_in_a_step
from ...training.services import TrainingServices
from ..trajectories.datasets import make_dataset
from ..trajectories.selection import TrajectorySelection

LEAST_STEPS = 100
MOST_PASSES = 10
_USUAL_PASSES = 3
_KINDS = {"sft": "chat", "dpo": "preference", "grpo": "scored"}


def choose_start(
    store: Store, name: str, examples: int, settings: AutomationSettings, barred: Container[str]
) -> tuple[str, str]:
    """Return the version to continue, or the base, and the reason."""
    archetype, count = store.archetypes.get(name), plural(examples, "example")
    if not archetype.versions:
        return BASE, "The first version starts from the base."
    if examples < settings.continue_from:
        return BASE, f"With {count}, under {settings.continue_from:,}, it starts from the base."
    if with_preset(settings.recipe).get("launcher") == "tinker":
        return BASE, "Tinker cannot continue a version, so it starts from the base."
    # One made on another base would take the archetype back to that.
    usable = {BASE} | {v.version for v in archetype.versions if v.base == archetype.base and v.version not in barred}
    suites = {(suite.name, suite.metric, suite.dataset or "") for suite in store.suites.of(name)}
    benchmarks = [one for one in store.archetypes.benchmarks(name) if (one.suite, one.metric, one.dataset) in suites]
    # What continued one that has seen a suite could never pass the gate.
    usable -= {one.version for one in benchmarks if one.is_contaminated}
    best = next((one.version for one in best_first(benchmarks, archetype.live_version) if one.version in usable), BASE)
    if not (parent := find_version(archetype, best)):
        return BASE, "No version that may be continued has benchmarked above the base, so it starts from the base."
    prompt = parent.system_prompt not in (None, archetype.system_prompt)
    keeps = " It keeps that version's system prompt, which is not the archetype's present one." if prompt else ""
    return best, f"With {count} it continues {best}, the best benchmarked.{keeps}"


def choose_data(
    services: TrainingServices,
    cycle: Cycle,
    settings: AutomationSettings,
    examples: list[str],
    is_held_out: Callable[[Messages], bool],
    task: OperationContext,
) -> TrajectoryDataset:
    """Make the cycle's dataset. Used trajectories count too, as a version trained from the base must relearn them."""
    reading = TrajectorySelection(services.store.trajectories, TrajectoryFilter(trajectory_ids=[]), task.silent())

    def is_free(messages: Messages) -> bool:
        reading.left_out["with a prompt that is in a suite"] += (held := is_held_out(messages))
        return not held

    found = reading.conversations(examples)
    free = (trajectory.trajectory_id for trajectory in found if is_free(trajectory.messages))
    if not (ids := list(itertools.islice(free, settings.max_examples))):
        raise InvalidInputError(f"No trajectory is left to train on. {reading.why_empty()}")
    request = {
        "trajectory_ids": ids,
        # Scored rows suit any method, which stages may mix.
        "kind": "scored" if with_preset(settings.recipe).get("stages") else _KINDS[settings.method],
        "name": f"{cycle.archetype} cycle {cycle.cycle}",
        **settings.model_dump(include={"min_reward", "min_gap"}),
    }
    made = make_dataset(services.store, services.library, TrajectoryDatasetRequest.parse(request), task)
    made.warnings += reading.warnings
    return made


def choose_passes(settings: AutomationSettings, rows: int) -> tuple[dict[str, Any], str]:
    """Return recipe keys that give a small SFT dataset enough steps to learn from, and the reason."""
    given = with_preset(settings.recipe)
    if settings.method != "sft" or given.keys() & {"max_steps", "num_train_epochs", "stages"}:
        return {}, ""
    recipe = Recipe.parse(given | {"method": settings.method})
    passes = min(MOST_PASSES, math.ceil(LEAST_STEPS * rows_in_a_step(recipe) / rows))
    if passes <= _USUAL_PASSES:
        return {}, ""
    return {"num_train_epochs": passes}, f"As they are few, it makes {passes} passes over them."
