"""Commands for automation: settings, status and cycles."""

import json
from collections.abc import Iterator
from typing import Annotated

import typer

from ...client import Client
from ...client.recipes import toml_value
from ...common.errors import ConflictError
from ...common.units import format_duration, format_moment
from ...schema.automation import AutomationSettings, Cycle, JobStatus, PipelineStatus
from ...schema.status import Check
from .. import output
from ..common import connect, group
from ..options import NameArgument, pairs

commands = group()
pipeline = group(commands, "pipeline", "Let an archetype improve by itself: score, train, benchmark, gate and deploy.")


def _schedule(found: PipelineStatus) -> str:
    if not found.settings.enabled:
        return "off"
    due = f", next at {format_moment(found.next_cycle_at)}" if found.next_cycle_at else ""
    return f"every {found.settings.interval_hours:g} h{due}"


def _checks(checks: list[Check]) -> list[str]:
    return [f"  {'ok' if check.ok else 'NO'}  {check.name}: {check.detail}" for check in checks]


def _job(job: JobStatus) -> str:
    left = "" if job.eta_seconds is None else f", {format_duration(job.eta_seconds)} left"
    return f"Run {job.run}: {job.status}, step {job.step:,} of {job.total_steps:,}{left}{', stuck' * job.stuck}."


def _steps(cycle: Cycle) -> Iterator[str]:
    yield f"Cycle {cycle.cycle} of {cycle.archetype}: {cycle.status.replace('_', ' ')}"
    for step in cycle.steps:
        yield f"  {step.name:<9}  {step.outcome:<7}  {step.reason}"
        yield from (f"{'':22}Warning: {warning}" for warning in step.warnings)
    if cycle.next_step:
        yield f"  {cycle.next_step:<9}  {cycle.status:<7}  {cycle.reason}".rstrip()


def _describe(found: PipelineStatus) -> str:
    data = found.data
    lines = [
        f"{found.archetype} is at {found.stage}. {found.summary}",
        f"Automation: {_schedule(found)}.",
        f"Trajectories: {data.total:,}, of which {data.scored:,} scored and {data.used:,} used; "
        f"{data.last_day:,} in the last day and {data.last_week:,} in the last week.",
        f"Versions: {found.versions:,}; live {found.live_version}, best {found.best_version or 'unknown'}.",
        *map(_job, found.jobs),
        "Ready:" if found.readiness.ready else "Not ready:",
        *_checks(found.readiness.conditions),
        "Health:",
        *_checks(found.health),
        *(_steps(found.cycle) if found.cycle else ()),
    ]
    return "\n".join(lines)


@pipeline.command()
def status(name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None) -> None:
    """Show readiness, data, runs, versions and health; without NAME, where each archetype stands."""
    if name is not None:
        found = connect().pipeline(name)
        output.result(found, lambda: _describe(found))
        return
    everyone = connect().pipelines()
    rows = ([one.archetype, _schedule(one), one.stage, one.live_version, one.summary] for one in everyone)
    output.result(everyone, output.table(["Archetype", "Automation", "Stage", "Live", "State"], rows))


@pipeline.command("set")
def configure(
    name: NameArgument,
    changes: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Also recipe.KEY.")] = None,
    enabled: Annotated[bool | None, typer.Option("--on/--off", help="Whether cycles begin by themselves.")] = None,
) -> None:
    """Change an archetype's automation, and show it. KEY= with no value returns to the default."""
    given = {key: toml_value(text) if text else None for key, text in pairs(changes, "KEY=VALUE").items()}
    if isinstance(callers := given.get("callers"), str | int):
        # A shell eats the quotes of ["a", "b"].
        given["callers"] = [one.strip() for one in str(callers).strip("[]").split(",") if one.strip()]
    client = connect()
    if keys := {key.removeprefix("recipe."): given.pop(key) for key in list(given) if key.startswith("recipe.")}:
        recipe = client.pipeline(name).settings.recipe | keys
        given["recipe"] = {key: value for key, value in recipe.items() if value is not None}
    settings = client.configure_pipeline(name, **given | ({} if enabled is None else {"enabled": enabled}))
    if enabled and not (readiness := client.pipeline(name).readiness).ready:
        output.remark(f"It trains once it is ready. {readiness.unmet}")
    fields = AutomationSettings.model_fields
    rows = ([key, json.dumps(value), fields[key].description] for key, value in settings)
    output.result(settings, output.table(["Key", "Value", "Meaning"], rows))


@pipeline.command()
def run(
    name: NameArgument,
    force: Annotated[bool, typer.Option("--force", help="Train though not ready. The gate still decides.")] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Return at once; the cycle goes on in the engine.")] = False,
) -> None:
    """Run one automation cycle now, or wait for the one that is under way."""
    client = connect()
    if force:
        output.warn(one.detail for one in client.pipeline(name).readiness.conditions if not one.ok)
    cycle = client.start_cycle(name, force=force)
    if detach:
        output.result(cycle, f"Cycle {cycle.cycle} has begun. Follow it with `greenroom pipeline status {name}`.")
        return
    cycle = _wait(client, cycle)
    text = "\n".join(_steps(cycle))
    if cycle.status not in ("deployed", "held"):
        output.fail(cycle, cycle.status, cycle.reason, text)
    output.result(cycle, text)


def _wait(client: Client, cycle: Cycle) -> Cycle:
    try:
        return output.tracked(client.wait_for_cycle, cycle.cycle)
    except KeyboardInterrupt:
        ending = f"`greenroom pipeline cancel {cycle.archetype}`"
        output.remark(f"Cycle {cycle.cycle} goes on in the engine. End it with {ending}.")
        raise


@pipeline.command()
def cancel(name: NameArgument) -> None:
    """End the cycle that is under way, and its run."""
    client = connect()
    if not (going := [cycle for cycle in client.cycles(name, limit=1) if not cycle.ended]):
        raise ConflictError(f"No cycle of {name} is under way.")
    cycle = _wait(client, client.cancel_cycle(going[0].cycle))
    output.result(cycle, f"Cycle {cycle.cycle} has ended. {cycle.reason}")


@pipeline.command()
def cycles(name: NameArgument, limit: Annotated[int, typer.Option(min=1, max=5000, help="The newest.")] = 10) -> None:
    """List past cycles, with each step's outcome and reason."""
    newest = connect().cycles(name, limit=limit + 1)
    found = newest[:limit]
    told = (f"{format_moment(cycle.started_at)}  " + "\n".join(_steps(cycle)) for cycle in found)
    output.result(found, "\n\n".join(told) or f"{name} has had no cycle.")
    if len(newest) > limit:
        output.note_cut(limit, None, "cycles", "--limit gives more.")
