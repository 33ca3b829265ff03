"""Refuses to remove an archetype, version, dataset, suite or backend that something else needs.

A stored use, such as a paused run's judge, is found by reading the store. Work that stores no state registers its
uses while it runs. A run's or a suite's dataset is no such use: removing it only unlists it, and its files stay.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Protocol

from ..common.errors import ConflictError, InvalidInputError
from ..common.units import plural
from ..schema.backends import BackendEntry
from ..schema.batches import Batch
from ..schema.environments import CHARACTER_OPTIONS
from ..schema.judging import JudgeRequest
from ..schema.names import Target
from ..schema.recipe import DATA_KEYS, with_preset
from ..schema.traces import TraceSet
from .database import Database
from .settings import SettingsStore
from .tables import archetypes, automation, batches, evaluation, generation, releases, runs, traces

Kind = Literal["archetype", "version", "dataset", "suite", "backend"]
USES_NAMED = 5


class Use(NamedTuple):
    kind: Kind
    name: str
    """A version's is NAME@VERSION, and a suite's NAME/SUITE."""
    reason: str
    """Says what uses it, and how to end the use."""
    owner: str | None = None
    """The archetype whose removal also ends this use."""


class _Tables(Protocol):
    database: Database
    settings: SettingsStore
    archetypes: archetypes.ArchetypeStore
    batches: batches.BatchStore
    cycles: automation.CycleStore
    generation: generation.GenerationStore
    releases: releases.ReleaseStore
    runs: runs.RunStore
    suites: evaluation.SuiteStore
    traces: traces.TraceStore


class InUse:
    def __init__(self, store: _Tables) -> None:
        self._store = store
        self._held: dict[object, list[Use]] = {}

    def require_unused(self, kind: Kind, name: str, label: str | None = None) -> None:
        """Raise if it is in use, saying by what. Call this in the removing transaction, so no new use slips in."""
        with self._store.database.transaction():
            uses = [*self._stored(), *(use for held in self._held.values() for use in held)]
        found = (use for use in uses if use[:2] == (kind, name) and (kind, name) != ("archetype", use.owner))
        if reasons := list(dict.fromkeys(use.reason for use in found)):
            rest = len(reasons) - USES_NAMED
            more = [f"It has {plural(rest, 'more user')}."] if rest > 0 else []
            raise ConflictError(" ".join([f"{label or name} is in use, so it stays.", *reasons[:USES_NAMED], *more]))

    @contextlib.contextmanager
    def holding(self, uses: Iterable[Use]) -> Iterator[None]:
        """Register uses for the length of the block."""
        with self._store.database.snapshot():
            self._held[key := object()] = list(uses)
        try:
            yield
        finally:
            with self._store.database.snapshot():
                del self._held[key]

    def _stored(self) -> Iterator[Use]:
        store = self._store
        for name in store.archetypes.names():
            yield from _of_archetype(store, name)
            yield from _of_suites(store, name)
            yield from _of_automation(store, name)
        yield from _of_cycles(store)
        yield from _of_runs(store)
        for batch in store.batches.all():
            yield from of_batch(batch) if batch.status != "completed" else ()
        for found in store.traces.all():
            yield from of_trace_set(found) if found.status != "completed" else ()
        for job in store.generation.unfinished():
            reason = f"Generation job {job.id} is unfinished, and has it as its teacher. Finish the job, or remove it."
            yield from _model_uses([job.request.teacher], reason) if job.start != "batch" else ()


def of_batch(batch: Batch) -> Iterator[Use]:
    """Yield a batch's uses. Its dataset is not one, as a batch copies its prompts."""
    reason = f"Batch {batch.id} is unfinished, and asks it. Finish the batch, or remove it."
    yield from _model_uses([pinned.target for pinned in batch.targets], reason)


def of_trace_set(found: TraceSet) -> Iterator[Use]:
    def reason(need: str) -> str:
        return f"Trace set {found.id} is unfinished, and {need}. Finish the set, or remove it."

    request = found.request
    yield Use("dataset", request.dataset, reason("reads its tasks from it"))
    yield from _model_uses(request.targets, reason("asks it"))
    if request.judge_model:
        yield from _model_uses([request.judge_model], reason("has it as its judge"))
        yield from _model_uses([request.rubric_of], reason("is judged by its rubric"))


def of_judging(request: JudgeRequest) -> Iterator[Use]:
    reason = f"{request.judge_model} is judging the trajectories of {request.archetype}. Wait for that, or stop it."
    yield from _model_uses([request.judge_model, request.archetype], reason)


def _of_archetype(store: _Tables, name: str) -> Iterator[Use]:
    for backend in (BackendEntry.parse(entry).backend for entry in store.archetypes.backends(name)):
        yield Use("backend", backend, f"{backend} is a backend of {name}. Take it off that list first.")
    live = store.archetypes.live_history(name)[-1]
    yield Use("version", f"{name}@{live}", "It is live. Deploy another version, or roll back.")
    if split := store.releases.split(name):
        reason = f"It is live for {split.audience}, in a {split.strategy} release. Roll that back first."
        yield Use("version", f"{name}@{split.candidate.version}", reason)
    if pinned := store.settings.current.rl_model_version:
        yield Use("version", f"{name}@{pinned}", "The rl_model_version setting makes it answer. Unset that first.")


def _of_suites(store: _Tables, name: str) -> Iterator[Use]:
    for suite in store.suites.of(name):
        for role, model in _aux_models(suite.options):
            reason = f"It {role} for {name}, in the suite {suite.name}. Remove that first."
            yield from _model_uses([model], reason, name)


def _of_automation(store: _Tables, name: str) -> Iterator[Use]:
    """Yield the uses in automation's settings. They count while it is off, as a cycle can be started by hand."""
    settings, fix = store.cycles.settings(name), f"Change that with `greenroom pipeline set {name}`."
    for role, model in (*_aux_models({"judge_model": settings.judge_model}), *_aux_models(settings.recipe)):
        yield from _model_uses([model], f"It {role} for {name}, in its automation. {fix}", name)
    for dataset in _datasets(settings.recipe):
        yield Use("dataset", dataset, f"The automation of {name} trains on it. {fix}")
    if settings.enabled and len(suites := store.suites.of(name)) == 1:
        reason = f"The automation of {name} has no other to gate by. Add one first, or turn the automation off."
        yield Use("suite", f"{name}/{suites[0].name}", reason)


def _of_cycles(store: _Tables) -> Iterator[Use]:
    for cycle in store.cycles.under_way():
        name = cycle.archetype
        reason = f"Cycle {cycle.cycle} of {name} is {cycle.status}, and needs it. Let it finish, or cancel it."
        versions = (f"{name}@{version}" for version in (cycle.version, cycle.recipe.get("start_from")) if version)
        yield from _model_uses([*versions, *(model for _, model in _aux_models(cycle.recipe))], reason, name)
        yield from (Use("dataset", dataset, reason) for dataset in (cycle.dataset, *_datasets(cycle.recipe)) if dataset)
        yield from (Use("suite", f"{name}/{suite.name}", reason) for suite in store.suites.of(name))


def _of_runs(store: _Tables) -> Iterator[Use]:
    created = {archetype.name: archetype.created_at for archetype in store.archetypes.all()}
    for run in store.runs.all():
        name = run.archetype
        # Runs outlive their archetype, whose name another may have by now.
        if not (run.active or run.resumable) or name not in created or run.created_at < created[name]:
            continue
        # A failed run can be resumed, but is no reason to keep its own archetype.
        owner = name if run.status == "failed" else None
        state, fix = f"Run {run.run} is {run.status}", "Cancel it first, or let it finish."
        yield Use("archetype", name, f"{state}, and trains it. {fix}", owner)
        if start := run.recipe.start_from:
            yield Use("version", f"{name}@{start}", f"{state}, and starts from it. {fix}")
        for role, model in _aux_models(run.recipe.model_dump()):
            yield from _model_uses([model], f"{state}, and {model} {role} in it. {fix}", owner)


def _model_uses(models: Iterable[str | None], reason: str, owner: str | None = None) -> Iterator[Use]:
    """Yield a use of each model's archetype, and of its version if it names one."""
    for model in filter(None, models):
        # An invalid name cannot refer to anything that is removed.
        with contextlib.suppress(InvalidInputError):
            name, version = Target.parse(model)
            yield Use("archetype", name, reason, owner)
            yield from [Use("version", f"{name}@{version}", reason)] if version else ()


def _stages(keys: Mapping[str, Any]) -> list[dict[str, Any]]:
    shared = with_preset(keys)
    return [shared | with_preset(own) for own in shared.get("stages") or [{}]]


def _aux_models(keys: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the role and the name of each auxiliary model in a recipe's or a suite's keys."""
    for stage in _stages(keys):
        options, parts = stage.get("environment_options") or {}, CHARACTER_OPTIONS.get(stage.get("environment", ""), ())
        named = [("judges", stage.get("judge_model")), *((f"plays the {part}", options.get(part)) for part in parts)]
        named += [("teaches", stage.get("teacher"))] if str(stage.get("method")).lower() == "distill" else []
        yield from ((role, model) for role, model in named if isinstance(model, str))


def _datasets(keys: Mapping[str, Any]) -> list[str]:
    return [stage[key] for stage in _stages(keys) for key in DATA_KEYS if stage.get(key)]
