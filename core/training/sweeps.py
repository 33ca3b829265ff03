"""Plans a sweep, and moves it on by successive halving: its runs pause to be compared, and the weaker ones are pruned.

A sweep has no thread. All its state is in its runs, so it goes on from wherever a restart finds it.
"""

import itertools
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from ..common.digests import json_digest
from ..common.errors import InvalidInputError
from ..schema.recipe import Recipe, with_preset
from ..schema.sweeps import MOST_RUNS, Sweep, SweepRequest, SweepRun
from ..schema.training import Metric, Run, TrainRequest
from ..store.store import Store
from . import saved_steps
from .checkpoints import remove_all

RUNGS = ((0.2, 1), (0.35, 2), (1.0, 3))
"""The share of its steps that a run has trained at each comparison, and one in how many runs gets that far.

Six runs take 2.95 runs' steps. At least two finish, as a rate that trails midway may lead once it has decayed.
"""
_RATE_FACTORS = (0.25, 0.5, 1, 2, 4)
_CHANGE_THE_SCORE = frozenset(
    (
        "method",
        "validation_split",
        "drop_duplicates",
        "min_reward",
        "rewards",
        "reward_weights",
        "environment",
        "judge_model",
        "teacher",
    )
)


def trials(request: SweepRequest, usual_rate: Callable[[], float]) -> list[tuple[dict[str, Any], TrainRequest]]:
    """Return each combination of the values to try, with its request."""
    tries = request.tries or {"learning_rate": [float(f"{usual_rate() * by:.2g}") for by in _RATE_FACTORS]}
    tries = {key: list({json_digest([value]): value for value in values}.values()) for key, values in tries.items()}
    # A student is scored on its teacher's replies, as far as they go.
    more = ["max_completion_length"] if request.recipe.method == "distill" else []
    if fixed := _CHANGE_THE_SCORE.union(more).intersection(tries):
        raise InvalidInputError(
            f"Runs that differ in {min(fixed)} are scored in different ways, so no winner could be picked. "
            "Train them one by one, and compare the versions on a suite."
        )
    if not 2 <= (count := math.prod(map(len, tries.values()))) <= MOST_RUNS:
        raise InvalidInputError(f"These values make {count:,} runs, and a sweep has from 2 to {MOST_RUNS}.")
    found = []
    for values in itertools.product(*tries.values()):
        settings = dict(zip(tries, values, strict=True))
        name = ", ".join(f"{key}={value}" for key, value in settings.items())
        recipe = Recipe.parse(request.recipe.model_dump() | with_preset(settings))
        fields = {key: value for key, value in request if key != "tries"}
        named = {"recipe": recipe, "name": f"{request.name} {name}".strip()[:200]}
        found.append((settings, TrainRequest(**fields | named)))
    return found


def digest_of(request: SweepRequest) -> str:
    return json_digest([request.model_dump(mode="json")])


def begin(store: Store, request: SweepRequest, planned: list[tuple[dict[str, Any], dict[str, Any]]]) -> Sweep:
    """Store a sweep and queue its runs, given each one's settings and the fields of its `Run`."""
    with store.database.transaction():
        number, runs = store.sweeps.new_id(), []
        for settings, fields in planned:
            run = store.runs.add(**fields, sweep=number)
            store.runs.update(run.run, pause_at=_pause_at(run, 0))
            runs.append(SweepRun(run=run.run, settings=settings))
        about = {"archetype": request.archetype, "request": digest_of(request), "created_at": time.time()}
        store.sweeps.save(Sweep(sweep=number, runs=runs, **about))
        return store.sweeps.get(number)


def _pause_at(run: Run, rung: int) -> int:
    return max(1, int(RUNGS[rung][0] * run.scored_steps))


def advance(store: Store, number: int) -> None:
    """Once all of a sweep's runs wait, queue the better ones for the next rung, and prune the rest."""
    with store.database.transaction():
        sweep = store.sweeps.get(number)
        runs = [run for one in sweep.runs if (run := store.runs.get(one.run)).active or run.resumable]
        waiting = [run for run in runs if run.awaits_sweep and not run.active]
        if not waiting or any(run not in waiting and run.status != "failed" for run in runs):
            return
        # These keys change what the loss of DPO or distillation measures. Accuracy and agreement stay comparable.
        is_final = sweep.rung + 1 == len(RUNGS)
        by_accuracy = not {"beta", "temperature"}.isdisjoint(sweep.runs[0].settings)
        waiting.sort(key=partial(_rank, store, is_final, by_accuracy), reverse=True)
        kept = waiting[: 1 if is_final else max(2, math.ceil(len(sweep.runs) / RUNGS[sweep.rung + 1][1]))]
        sweep.rung += 1
        store.sweeps.save(sweep)
        for run in runs:
            if run in kept:
                pause_at = None if is_final else _pause_at(run, sweep.rung)
                store.runs.log(run.run, f"It {'wins' if is_final else 'goes on in'} sweep {number}.")
                store.runs.update(run.run, status="queued", pause_at=pause_at, awaits_sweep=False, finished_at=None)
            else:
                _prune(store, run, kept[-1])


def _rank(store: Store, is_final: bool, by_accuracy: bool, run: Run) -> tuple[float, float]:
    """Order runs by their best evaluation so far or, at the end, by that of the step which each would keep."""

    def rank(metric: Metric) -> tuple[float, float]:
        # Midway, a few lucky guesses can outscore a run that is learning, so there the loss decides.
        scores = (
            metric.eval_score if is_final or by_accuracy else None,
            metric.eval_reward,
            metric.eval_accuracy if by_accuracy else None,
        )
        return next((score for score in scores if score is not None), 0), -(metric.eval_loss or 0)

    metrics = [one for one in store.runs.detail(run.run).metrics if (one.eval_loss, one.eval_reward) != (None, None)]
    own = [one for one in metrics if (one.step == run.best_step if is_final else one.stage == metrics[-1].stage)]
    return max(map(rank, own), default=(-math.inf, 0))


def _prune(store: Store, run: Run, rival: Run) -> None:
    behind = f"run {rival.run} did better on the held-out rows"
    store.runs.log(run.run, f"Sweep {run.sweep} pruned it at step {run.step}: {'it failed' if run.error else behind}.")
    store.runs.update(run.run, status="pruned", awaits_sweep=False, finished_at=time.time())
    saved_steps.forget(store, run)
    store.database.after_commit(partial(remove_all, store.runs.folder(run.run)))
