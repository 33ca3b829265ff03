"""Commands that start and steer runs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..client import Client, Finding, Recipe, Run, RunDetail, TrainingPlan
from ..client.files import read_toml
from ..schema.errors import ConflictError, InvalidInputError, NotFoundError
from ..schema.training import ACTIVE_STATUSES, RESUMABLE_STATUSES, RunStatus
from ..schema.units import format_duration
from . import output
from .common import DataOption, MapOption, connect, dataset, group, pairs, toml_value

commands = group()
run = group("List, show, pause, resume and cancel runs.")
RunArgument = Annotated[int | None, typer.Argument(metavar="[RUN]", help="Left out: the one that this applies to.")]
DetachOption = Annotated[bool, typer.Option("--detach", help="Return at once; the run goes on in the engine.")]


@commands.command()
def train(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None,
    method: Annotated[str | None, typer.Option(help="sft, the default.")] = None,
    data: DataOption = None,
    validation_data: DataOption = None,
    sample: Annotated[bool, typer.Option("--sample", help="Use the bundled support-triage sample.")] = False,
    columns: MapOption = None,
    keys: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A recipe key. Repeat it.")
    ] = None,
    recipe_file: Annotated[Path | None, typer.Option("--recipe", metavar="FILE", help="A TOML recipe.")] = None,
    detach: DetachOption = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only check: problems, memory and time.")] = False,
) -> None:
    """Train a new version of an archetype."""
    recipe = read_toml(recipe_file) if recipe_file else {}
    archetype, mapped = _take(recipe, "archetype", str), _take(recipe, "map", dict)
    sources = [_beside(recipe_file, _take(recipe, key, str)) for key in ("data", "validation_data")]
    name, data, validation_data = name or archetype, data or sources[0], validation_data or sources[1]
    if not name or (data is None and not sample):
        raise typer.BadParameter("Give NAME and --data FILE, or a recipe that has `archetype` and `data`.")
    recipe |= {key: toml_value(value) for key, value in pairs(keys, "--set").items()}
    recipe |= {"method": method} if method else {}
    mapped = (mapped or {}) | pairs(columns, "--map")
    # Checked first, so that a typing mistake costs no upload.
    recipe = Recipe.parse(recipe).model_dump()
    client = connect()
    rows = client.add_sample_dataset() if data is None or sample else dataset(client, data)
    options = {"map": mapped, "validation": validation_data and dataset(client, validation_data), **recipe}
    output.remark("Checking the data")
    if dry_run:
        plan = client.plan_training(name, rows, **options)
        output.result(plan, lambda: _describe_plan(plan))
        raise typer.Exit(int(any(finding.severity == "error" for finding in plan.findings)))
    _follow(client, client.train(name, rows, **options), detach)


def _beside(recipe_file: Path | None, source: str | None) -> str | None:
    """A path in a recipe is relative to the recipe. A Hub id or a dataset's id is left as it is."""
    return str(path) if recipe_file and source and (path := recipe_file.parent / source).exists() else source


def _describe_plan(plan: TrainingPlan) -> str:
    size = f"{plan.train_rows:,} rows to train on and {plan.validation_rows:,} to validate: {plan.total_steps:,} steps."
    time = "unknown" if plan.seconds is None else f"about {format_duration(plan.seconds)}"
    lines = [size, *plan.notes, f"Memory: {plan.fit.reason}", f"Time: {time}. {plan.time_basis}"]
    return "\n".join([*lines, *map(_describe_finding, plan.findings)])


def _describe_finding(finding: Finding) -> str:
    rows = f" Rows: {', '.join(map(str, finding.rows))}." if finding.rows else ""
    return f"{'Note' if finding.severity == 'info' else finding.severity.capitalize()}: {finding}{rows}"


def _take(recipe: dict[str, Any], key: str, kind: type) -> Any:
    value = recipe.pop(key, None)
    if value is not None and not isinstance(value, kind):
        raise InvalidInputError(f"In a recipe, `{key}` must be {'a table' if kind is dict else 'text in quotes'}.")
    return value


def _follow(client: Client, started: Run, detach: bool) -> None:
    number = started.run
    output.remark(*map(_describe_finding, started.findings))
    if detach:
        output.result(started, f"Run {number} is queued. Follow it with `greenroom run show {number}`.")
        return
    try:
        with output.progress() as show:
            ended = client.wait_for_run(number, on_progress=show)
    except KeyboardInterrupt:
        output.remark(f"Run {number} goes on in the engine. End it with `greenroom run cancel {number}`.")
        raise
    output.remark(*(_describe_finding(finding) for finding in ended.findings if finding not in started.findings))
    if ended.status == "completed":
        made = f"{ended.archetype}@{ended.version}"
        live = client.archetype(ended.archetype).live_version == ended.version
        state = "It is live, and not benchmarked." if live else f"Make it live with `greenroom deploy {made}`."
        output.result(ended, f"Run {number} made {made}. {state}")
        return
    message = f"Run {number} failed: {ended.error}" if ended.error else f"Run {number} was {ended.status}."
    output.remark(message)
    output.result(ended.model_dump() | {"error": {"code": ended.status, "message": message}}, "")
    raise typer.Exit(1)


def _which(client: Client, number: int | None, statuses: tuple[RunStatus, ...], verb: str) -> int:
    if number is not None:
        return number
    numbers = [found.run for found in client.runs() if found.status in statuses]
    if not numbers:
        raise NotFoundError(f"There is no run to {verb}. `greenroom run list` shows them all.")
    if len(numbers) > 1:
        raise ConflictError(f"Say which run to {verb}: {', '.join(map(str, numbers))}.")
    return numbers[0]


@run.command("list")
def list_runs() -> None:
    """List runs, newest first."""
    runs = connect().runs()
    rows = (
        [
            r.run,
            r.archetype,
            r.status,
            f"{r.step}/{r.total_steps}",
            r.loss and f"{r.loss:.4f}",
            r.version,
            r.dataset_name,
        ]
        for r in runs
    )
    header = ["Run", "Archetype", "Status", "Step", "Loss", "Version", "Data"]
    output.result(runs, output.table(header, rows) if runs else "There are no runs yet.")


@run.command()
def show(number: RunArgument = None) -> None:
    """Show a run, by default the newest, with its log."""
    client = connect()
    if number is None and not (number := next((found.run for found in client.runs()), None)):
        raise NotFoundError("There are no runs yet. Start one with `greenroom train`.")
    found = client.run(number)
    output.result(found, lambda: _describe(found))


def _describe(found: RunDetail) -> str:
    facts = [f"Run {found.run}", found.archetype, found.status, f"step {found.step}/{found.total_steps}"]
    facts += [f"loss {found.loss:.4f}"] if found.loss is not None else []
    facts += [f"{format_duration(found.eta_seconds)} left"] if found.eta_seconds else []
    return "\n".join([" · ".join(facts), *(line.text for line in found.log)])


@run.command()
def pause(number: RunArgument = None) -> None:
    """Save a checkpoint and free the run's memory."""
    client = connect()
    ended = client.wait_for_run(client.pause_run(_which(client, number, ACTIVE_STATUSES, "pause")).run)
    output.result(ended, f"Run {ended.run} is {ended.status} at step {ended.step}.")


@run.command()
def resume(number: RunArgument = None, detach: DetachOption = False) -> None:
    """Go on from a paused or interrupted run's newest checkpoint."""
    client = connect()
    _follow(client, client.resume_run(_which(client, number, RESUMABLE_STATUSES, "resume")), detach)


@run.command()
def cancel(number: RunArgument = None) -> None:
    """End a run without making a version."""
    client = connect()
    ended = client.wait_for_run(client.cancel_run(_which(client, number, ACTIVE_STATUSES, "cancel")).run)
    output.result(ended, f"Run {ended.run} is {ended.status}.")
