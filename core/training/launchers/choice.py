"""A run's launcher, holding this machine's memory for it."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from ...models import runtime
from ...schema.training import Run
from ..control import Control
from ..preparation import Prepared
from ..workshop import Workshop
from .foreman import Foreman
from .needs import worker_bytes
from .thread import train_in_engine

TrainStage = Callable[[int, Path | None, Path, Path], bool]
"""Given a stage's number, the adapter to start from, its folder and one for the result: whether it ended."""


@contextlib.contextmanager
def launch(shop: Workshop, run: Run, prepared: Prepared, control: Control) -> Iterator[TrainStage]:
    surveyor, layouts, recipe = prepared.surveyor, [stage.layout for stage in prepared.stages], run.recipe
    if recipe.launcher == "thread":
        working = surveyor.in_all(lambda width: max(layout.working(width) for layout in layouts))
        with shop.pool.lease_base(prepared.base, working, control.task, f"run {run.run}", whole=True) as loaded:
            yield partial(train_in_engine, shop, run, prepared, control, loaded)
    elif recipe.launcher == "torchrun":
        each = [layout.working_with_rollouts for layout in layouts]
        needed = worker_bytes(surveyor.with_own_base(surveyor.in_all(lambda width: max(one(width) for one in each))))
        with shop.pool.set_aside(f"Training {run.archetype} (run {run.run})", needed, recipe.team) as devices:
            yield Foreman(shop, run, prepared, control, devices).train
    elif recipe.launcher == "tinker":
        with runtime.importing():
            from ..tinker.stage import train_at_tinker
        yield partial(train_at_tinker, shop, run, prepared, control)
    else:
        yield Foreman(shop, run, prepared, control, []).train
