"""A run's launcher, holding this machine's memory for it."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from ...models import runtime
from ...schema.training import Run
from ..control import Control
from ..planning.preparation import Prepared
from ..services import TrainingServices
from .preflight import worker_bytes
from .subprocess_launcher import SubprocessLauncher
from .thread import train_in_engine

TrainStage = Callable[[int, Path | None, Path, Path], bool]
"""Given a stage's number, the adapter to start from, its folder and one for the result: whether it ended."""


@contextlib.contextmanager
def launch(services: TrainingServices, run: Run, prepared: Prepared, control: Control) -> Iterator[TrainStage]:
    planner, stage_plans, recipe = prepared.planner, [stage.stage_plan for stage in prepared.stages], run.recipe
    if recipe.launcher == "thread":
        working = planner.in_all(lambda width: max(stage_plan.working(width) for stage_plan in stage_plans))
        with services.pool.lease_base(prepared.base, working, control.task, f"run {run.run}", whole=True) as loaded:
            yield partial(train_in_engine, services, run, prepared, control, loaded)
    elif recipe.launcher == "torchrun":
        each = [stage_plan.working_with_rollouts for stage_plan in stage_plans]
        needed = worker_bytes(planner.with_own_base(planner.in_all(lambda width: max(one(width) for one in each))))
        with services.pool.set_aside(f"Training {run.archetype} (run {run.run})", needed, recipe.team) as devices:
            yield SubprocessLauncher(services, run, prepared, control, devices).train
    elif recipe.launcher == "tinker":
        with runtime.importing():
            from ...integrations.tinker.stage import train_at_tinker
        yield partial(train_at_tinker, services, run, prepared, control)
    else:
        yield SubprocessLauncher(services, run, prepared, control, []).train
