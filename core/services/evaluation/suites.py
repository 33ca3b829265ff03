"""Adds and removes suites, and benchmarks one version."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from ...common.errors import ConflictError, InvalidInputError
from ...common.operation import OperationContext
from ...common.units import plural
from ...models.runtime import FairLock
from ...rollouts.judge import warning_about
from ...rollouts.rewards.recipe_rewards import Rewards
from ...schema.archetypes import Archetype, Benchmark, BenchmarkRequest
from ...schema.evaluation import EPISODES, EXACT, HELD_OUT, LOSS, ONE_OFF, NewSuite, Suite
from ...schema.judging import JUDGE
from ...schema.names import TRAINING, Target
from ...serving.resolve import resolve
from .item_evaluator import recipe_for
from .items import Rows, open_items, why_not_counted
from .suite_evaluation import EvalServices, SuiteEvaluation


class Suites:
    def __init__(self, services: EvalServices) -> None:
        self.services, self._store = services, services.store
        self._locks: dict[str, FairLock] = {}

    @contextlib.contextmanager
    def lock(self, name: str, task: OperationContext) -> Iterator[Archetype]:
        """Lock an archetype's benchmarks, so that two callers who want the same results do not both make them."""
        with self._locks.setdefault(name, FairLock()).held(task):
            archetype = self._store.archetypes.get(name)
            if not archetype.runs_here and not archetype.versions:
                raise InvalidInputError(
                    f"Only other servers answer for {name}, and a benchmark runs on this machine. "
                    "Add local to its backends."
                )
            yield archetype

    def add(self, name: str, new: NewSuite, task: OperationContext) -> Suite:
        suite = self.checked(self._store.archetypes.get(name).name, new, task)
        with self._store.database.transaction():
            for other in self._users_own(self._store.archetypes.get(name).name):
                if other.name == suite.name:
                    raise ConflictError(f"{name} already has a suite {other.name}. Remove it, or choose another name.")
                if other.digest == suite.digest:
                    raise ConflictError(f"{name} already has this suite, under the name {other.name}.")
            replaced = self._save(suite)
            self._store.events.note("benchmark", f"{name} has a new suite, {suite.name}, on {suite.dataset_name}.")
        return suite.model_copy(update={"warnings": [*suite.warnings, *filter(None, [replaced])]})

    def _users_own(self, name: str) -> list[Suite]:
        return [suite for suite in self._store.suites.of(name) if suite.run is None]

    def _save(self, suite: Suite) -> str | None:
        """Store a user's suite. Returns a remark if it takes the place of one that a run made."""
        made = self._store.suites.made_by_run(suite.archetype)
        self._store.suites.save(suite)
        return f"It takes the place of the {made.dataset_name}, which later runs may train on." if made else None

    def remove(self, name: str, suite: str) -> None:
        with self._store.database.transaction():
            self._store.in_use.require_unused("suite", f"{name}/{suite}", f"The suite {suite}")
            self._store.suites.remove(self._store.archetypes.get(name).name, suite)
            self._store.events.note("benchmark", f"The suite {suite} of {name} was removed.")

    def checked(self, name: str, new: NewSuite, task: OperationContext) -> Suite:
        """Check a suite and count its items, without storing it."""
        store, warnings = self._store, list[str]()
        if new.metric not in (LOSS, JUDGE, EPISODES):
            # Raises for an unknown reward, and for a bad pattern or schema.
            Rewards(recipe_for(new), store.plugins).unjudged([None])
        if new.judge_model:
            if Target.parse(new.judge_model).version == TRAINING:
                raise InvalidInputError("Weights in training change at every step. Choose a version as the judge.")
            warnings += filter(None, [warning_about(store, new.judge_model)])
        items = open_items(self.services.library, store.plugins, new, task)
        if (count := len(items.numbers)) < (least := store.suites.policy(name).min_items):
            warnings.append(f"The suite {new.name} has {plural(count, 'item')}, and the gate needs {least:,}.")
        warnings += filter(None, [why_not_counted(items)])
        return Suite(
            archetype=name,
            name=new.name,
            metric=new.metric,
            dataset=new.dataset,
            dataset_name=items.name,
            map=items.table.roles if isinstance(items, Rows) else {},
            options=new.model_dump(exclude={"name", "metric", "dataset", "map"}, exclude_defaults=True),
            items=count,
            warnings=warnings,
            created_at=time.time(),
        )

    def benchmark(self, request: BenchmarkRequest, task: OperationContext) -> Benchmark:
        route = resolve(self._store, Target.parse(request.target))
        with self.lock(route.role.archetype, task) as archetype:
            # A user's first file becomes the suite, even if a run has made one.
            suites = self._users_own(archetype.name) if request.dataset else self._store.suites.of(archetype.name)
            known = {suite.name: suite for suite in suites}
            suite = self._chosen(archetype.name, known, request, task)
            benchmark = SuiteEvaluation(self.services, archetype, suite, task).benchmark(route.role.version)
            remarks = [route.fallback]
            if suite.name == ONE_OFF and request.suite != ONE_OFF:
                kept = f"The suites of {archetype.name} are unchanged. To keep this file as one, give --suite NAME."
                remarks.append(request.dataset and kept)
            # Only now, so that a file which cannot be scored never takes the place of one that can.
            elif (old := known.get(suite.name)) is not suite:
                remarks.append(self._save(suite))
                if old:
                    remarks.append(
                        f"The suite {old.name} was {old.dataset_name} by {old.metric}, and is now {suite.dataset_name} "
                        f"by {suite.metric}."
                    )
                    self._store.events.note("benchmark", f"{archetype.name}: {remarks[-1]}")
        return benchmark.model_copy(update={"warnings": [*benchmark.warnings, *filter(None, remarks)]})

    def _chosen(self, name: str, known: dict[str, Suite], request: BenchmarkRequest, task: OperationContext) -> Suite:
        """Return a suite that it has, or a new one. That has the name of another only if the request names it."""
        if request.dataset is None and not known:
            raise InvalidInputError(f"{name} has no suite, so give a held-out file with --data.")
        usual = request.suite or (HELD_OUT if HELD_OUT in known or not known else next(iter(known)))
        like = known.get(usual) if request.dataset else self._store.suites.get(name, usual)
        keys: dict[str, Any] = {"dataset": request.dataset, "map": request.map, "metric": request.metric or EXACT}
        if like and request.dataset is None:
            if not request.map and request.metric in (None, like.metric):
                return known[usual]
            if like.dataset is None:
                raise InvalidInputError(f"The suite {like.name} plays episodes, so it takes no metric and no map.")
            keys |= {"dataset": like.dataset, "map": request.map or like.map}
        # A suite that gets another file or map goes on being scored in its own way.
        if like and like.dataset and (request.suite or not request.dataset) and request.metric in (None, like.metric):
            keys |= {"metric": like.metric, **like.options}
        is_kept = not known or (request.suite and (request.dataset or request.map))
        new = self.checked(name, NewSuite.parse({"name": usual if is_kept else ONE_OFF, **keys}), task)
        return next((suite for suite in known.values() if suite.digest == new.digest), new)
