"""Reports each archetype's place in the loop, and the health of the database, disk, backends and runs."""

import itertools
import shutil
import sqlite3
from collections.abc import Iterator

from ...common.units import GB, format_bytes, format_duration, plural
from ...schema.automation import Cycle, JobStatus, LoopStage, PipelineStatus, Readiness, StepName
from ...schema.status import Check
from ...schema.training import RESUMABLE_STATUSES, Run
from ...serving.backends.registry import BackendRegistry
from ...store.store import Store
from .service import Automation

STUCK_SECONDS = 15 * 60
STUCK_STEPS = 10
_STAGES: dict[StepName, LoopStage] = {
    "backfill": "score",
    "score": "score",
    "readiness": "score",
    "select": "train",
    "train": "train",
    "benchmark": "benchmark",
    "gate": "gate",
    "deploy": "deploy",
}


def pipeline_status(
    store: Store, automation: Automation, backends: BackendRegistry, only: str | None
) -> list[PipelineStatus]:
    runs = [run for run in store.runs.all() if run.active or run.status in RESUMABLE_STATUSES]
    jobs = [(run.archetype, _job(store, run, automation.silence(run.run))) for run in runs]
    health = [_database(store), _storage(store), *_backends(backends), _runs([job for _, job in jobs])]
    cycles, found = store.cycles, []
    due = cycles.due()
    for archetype in [store.archetypes.get(only)] if only else store.archetypes.all():
        name = archetype.name
        cycle, readiness = cycles.latest(name), automation.steps.readiness(name)
        live, fresh = archetype.live_version, readiness.trajectories > 0
        stage, summary = _standing(store, cycle, fresh, live) or ("record", _outlook(readiness))
        status = PipelineStatus(
            archetype=name,
            stage=stage,
            summary=summary,
            settings=cycles.settings(name),
            readiness=readiness,
            data=cycles.counts(name),
            jobs=[job for owner, job in jobs if owner == name],
            versions=len(archetype.versions),
            live_version=archetype.live_version,
            best_version=archetype.best_version,
            cycle=cycle,
            progress=automation.progress(cycle.cycle) if cycle and cycle.status == "running" else None,
            next_cycle_at=due.get(name),
            health=health,
        )
        found.append(status)
    return found


def pipeline_stages(store: Store) -> dict[str, LoopStage]:
    """Return each archetype's stage, automated ones first, without the slow check of its data."""
    cycles, stages = store.cycles, dict[str, LoopStage]()
    for name in sorted(store.archetypes.names(), key=lambda name: not cycles.settings(name).enabled):
        cycle = cycles.latest(name)
        fresh = cycle is not None and cycles.new_data(name, 0).trajectories > 0
        standing = _standing(store, cycle, fresh, store.archetypes.live_history(name)[-1])
        stages[name] = standing[0] if standing else "record"
    return stages


def _standing(store: Store, cycle: Cycle | None, fresh: bool, live: str) -> tuple[LoopStage, str] | None:
    """Return an archetype's stage and a summary, or None while it only gathers data."""
    if cycle and cycle.next_step:
        return _STAGES[cycle.next_step], cycle.reason or f"Cycle {cycle.cycle} is under way."
    # What the last cycle came to stands until there is new data.
    if cycle and cycle.version and not fresh:
        if cycle.version == live or cycle.status == "deployed":
            origin = f", from cycle {cycle.cycle}" if live == cycle.version else ""
            return "serve", f"{live} is live{origin}."
        if any(version.version == cycle.version for version in store.versions.of(cycle.archetype)):
            return _STAGES[cycle.steps[-1].name], cycle.reason
    return None


def _outlook(readiness: Readiness) -> str:
    if readiness.ready:
        return "Ready to train."
    return f"Not ready. {next(one.detail for one in readiness.conditions if not one.ok)}"


def _job(store: Store, run: Run, silence: float | None) -> JobStatus:
    silent = silence if run.active and run.status != "queued" else None
    times = [metric.time for metric in store.runs.latest_metrics(run.run, 3)]
    # The shorter, as a pause may lie between two steps.
    step = min((later - earlier for later, earlier in itertools.pairwise(times)), default=0)
    return JobStatus(
        **run.model_dump(include={"run", "status", "automatic", "step", "total_steps", "eta_seconds"}),
        silent_seconds=silent,
        stuck=silent is not None and silent >= max(STUCK_SECONDS, STUCK_STEPS * step),
    )


def _database(store: Store) -> Check:
    """Check the database cheaply enough to ask every second. `doctor` reads every page."""
    try:
        with store.database.transaction():
            pages, size = (store.database.rows(f"PRAGMA {name}")[0][0] for name in ("page_count", "page_size"))
    except sqlite3.Error as error:
        return Check(name="Database", ok=False, detail=f"It cannot be written: {error}. Run `greenroom doctor`.")
    return Check(name="Database", ok=True, detail=f"It answers, and holds {format_bytes(pages * size)}.")


def _storage(store: Store) -> Check:
    try:
        with store.staging.folder() as folder:
            (folder / "probe").write_bytes(b"ok")
        free = shutil.disk_usage(store.home.root).free
    except OSError as error:
        return Check(name="Storage", ok=False, detail=f"{store.home.root} cannot be written: {error.strerror}.")
    advice = "" if free >= GB else " Free some space, or a run may fail."
    return Check(name="Storage", ok=not advice, detail=f"{format_bytes(free)} of disk is free.{advice}")


def _backends(backends: BackendRegistry) -> Iterator[Check]:
    for backend in backends.describe():
        if backend.enabled:
            sound = f"{backend.url} answers." if backend.probed_at else "It has not been probed yet."
            yield Check(name=f"Backend {backend.name}", ok=not backend.problem, detail=backend.problem or sound)


def _runs(jobs: list[JobStatus]) -> Check:
    stuck = [
        f"Run {job.run} has been silent for {format_duration(job.silent_seconds or 0)}. Pause or cancel it."
        for job in jobs
        if job.stuck
    ]
    sound = f"{plural(len(jobs), 'run')} not ended, and none stuck." if jobs else "None is under way."
    return Check(name="Runs", ok=not stuck, detail=" ".join(stuck) or sound)
