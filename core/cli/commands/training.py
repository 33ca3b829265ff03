"""Commands that start a run, and list what a recipe can name."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ...client import Client, Finding, Recipe, Run, TrainingPlan
from ...client.recipe_file import RecipeFile, data_of_stages, plays, stages_in
from ...client.run_text import describe_budget, describe_episodes, describe_spending, why_paused
from ...common.errors import InvalidInputError, UnavailableError
from ...common.units import format_duration, plural
from ...schema.budget import CapReachedError
from ...schema.recipe import DATA_KEYS, with_preset
from ...schema.training import ROWS_NAMED
from .. import output
from ..common import connect, dataset, group
from ..options import DataOption, EncodingOption, MapOption, pairs, toml_pairs

_OPTIONS = "environment_options"
commands = group()
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="A recipe key, environment_options.NAME, or stages.1.KEY. Repeat it."
    ),
]
DetachOption = Annotated[bool, typer.Option("--detach", help="Return at once; the run goes on in the engine.")]
RunNameOption = Annotated[str, typer.Option("--name", metavar="TEXT", help="A name to know the run by.")]


@commands.command()
def train(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None,
    method: Annotated[str | None, typer.Option(help="sft, the default; dpo; grpo; or distill.")] = None,
    data: DataOption = None,
    validation_data: DataOption = None,
    sample: Annotated[bool, typer.Option("--sample", help="Use the bundled support-triage sample.")] = False,
    columns: MapOption = None,
    encoding: EncodingOption = None,
    keys: SetOption = None,
    preset: Annotated[str | None, typer.Option(help="Keys to start from. `greenroom presets` lists them.")] = None,
    recipe_file: Annotated[Path | None, typer.Option("--recipe", metavar="FILE", help="A TOML recipe.")] = None,
    run_name: RunNameOption = "",
    detach: DetachOption = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only check: problems, memory, time and budget.")] = False,
) -> None:
    """Train a new version of an archetype."""
    saved = RecipeFile.read(recipe_file) if recipe_file else RecipeFile()
    recipe = with_keys(saved.keys | ({"preset": preset} if preset else {}), keys)
    recipe |= {"method": method} if method else {}
    name, data = name or saved.archetype, data or saved.data or data_of_stages(recipe)
    validation_data = validation_data or saved.validation_data
    if not name or (data is None and not sample and not plays(recipe)):
        raise typer.BadParameter(
            "Give NAME and --data FILE, or a recipe that has `archetype` and `data`. "
            "GRPO with `--set environment=NAME` needs no data."
        )
    mapped = saved.map | pairs(columns, "--map")
    # Checked first, so that a typing mistake costs no upload.
    recipe = Recipe.parse(recipe).model_dump()
    client = connect()
    encoding = encoding or saved.encoding
    recipe = with_stage_data(client, recipe, encoding)
    rows = client.add_sample_dataset() if sample else None if data is None else dataset(client, data, encoding)
    options = {"map": mapped, "validation": validation_data and dataset(client, validation_data, encoding), **recipe}
    output.remark("Checking the data")
    if dry_run:
        plan = client.plan_training(name, rows, **options)
        output.result(plan, lambda: _describe_plan(plan))
        raise typer.Exit(int(any(finding.severity == "error" for finding in plan.findings)))
    follow(client, client.train(name, rows, run_name=run_name, **options), detach)


@commands.command()
def presets() -> None:
    """List the recipes that --preset can name."""
    found = connect().presets()
    output.result(found, output.table(["Preset", "Description"], ([one.name, one.description] for one in found)))


@commands.command()
def rewards() -> None:
    """List GRPO's rewards, built in and plugged in."""
    found = connect().rewards()
    rows = ([one.name, one.plugin or "built in", one.problem or one.description] for one in found)
    output.result(found, output.table(["Reward", "From", "Description"], rows))


def with_keys(recipe: dict[str, Any], settings: list[str] | None) -> dict[str, Any]:
    given = toml_pairs(settings, "--set")
    for_stages = {key: given.pop(key) for key in list(given) if key.startswith("stages.")}
    options = {key: given.pop(key) for key in list(given) if key.startswith(f"{_OPTIONS}.")}
    recipe = with_preset(recipe | given)
    for key, value in options.items():
        _put(recipe, key, value, {})
    stages = stages_in(recipe)
    for place, value in for_stages.items():
        number, _, key = place.removeprefix("stages.").partition(".")
        if not key or number not in map(str, range(1, len(stages) + 1)):
            count = plural(len(stages), "stage")
            raise InvalidInputError(f"{place} names no stage's key. The recipe has {count}; the first is stages.1.KEY.")
        _put(stages[int(number) - 1], key, value, recipe)
    return recipe


def _put(keys: dict[str, Any], key: str, value: Any, inherited: dict[str, Any]) -> None:
    """Set a recipe key. `environment_options.NAME` changes one option and keeps the others."""
    if not key.startswith(f"{_OPTIONS}."):
        keys[key] = value
    # Anything but a table is left for the recipe's own check.
    elif isinstance(options := (inherited | keys).get(_OPTIONS, {}), dict):
        keys[_OPTIONS] = options | {key.partition(".")[2]: value}


def with_stage_data(client: Client, recipe: dict[str, Any], encoding: str | None = None) -> dict[str, Any]:
    for stage in stages_in(recipe):
        stage |= {key: dataset(client, str(stage[key]), encoding).id for key in DATA_KEYS if stage.get(key)}
    return recipe


def _describe_plan(plan: TrainingPlan) -> str:
    size = f"{plan.train_rows:,} rows to train on and {plan.validation_rows:,} to validate: {plan.total_steps:,} steps."
    time = "unknown" if plan.seconds is None else f"about {format_duration(plan.seconds)}"
    stages = [
        f"Stage {number}: {stage.title} on {stage.dataset_name}, {plural(stage.steps, 'step')}."
        for number, stage in enumerate(plan.stages, start=1)
    ]
    lines = [
        size,
        *(stages if len(stages) > 1 else ()),
        *plan.notes,
        f"Memory: {plan.fit.reason}",
        f"Time: {time}. {plan.time_basis}",
        *([f"Budget: {describe_budget(plan.budget)}"] if plan.budget else ()),
    ]
    return "\n".join([*lines, *map(_describe_finding, plan.findings)])


def _describe_finding(finding: Finding) -> str:
    which = "Rows" if len(finding.rows) < ROWS_NAMED else "The first rows"
    rows = f" {which}: {', '.join(map(str, finding.rows))}." if finding.rows else ""
    return f"{'Note' if finding.severity == 'info' else finding.severity.capitalize()}: {finding}{rows}"


def progress_lines(run: Run) -> list[str]:
    facts = {"Played": describe_episodes(run), "Spent": describe_spending(run)}
    return [f"{name}: {words}." for name, words in facts.items() if words]


def _concerns(run: Run) -> list[Finding]:
    """Return a run's findings, except a reached cap: that is shown as the reason for the pause."""
    return [finding for finding in run.findings if finding.code != CapReachedError.code]


def follow(client: Client, started: Run, detach: bool) -> None:
    number = started.run
    output.remark(*map(_describe_finding, _concerns(started)))
    if started.budget and started.budget.calls:
        output.remark(f"Budget: {describe_budget(started.budget)}")
    if detach:
        output.result(started, f"Run {number} is queued. Follow it with `greenroom run show {number}`.")
        return
    try:
        ended = output.tracked(client.wait_for_run, number)
    except KeyboardInterrupt:
        output.remark(f"Run {number} goes on in the engine. End it with `greenroom run cancel {number}`.")
        raise
    except UnavailableError:
        if client.remote:
            output.remark(f"Losing contact does not end run {number}. Look at it with `greenroom run show {number}`.")
        raise
    output.remark(*(_describe_finding(finding) for finding in _concerns(ended) if finding not in started.findings))
    output.remark(*progress_lines(ended))
    if ended.status == "completed":
        output.result(ended, lambda: describe_made(client, ended))
        return
    message = f"Run {number} was {ended.status}. {why_paused(ended) or ''}".strip()
    if ended.status == "failed":
        message = f"Run {number} failed: {ended.error}"
    output.remark(message)
    output.fail(ended, ended.status, message)


def describe_made(client: Client, ended: Run) -> str:
    """Say what a completed run made, what it scored, and what to do next."""
    made = f"{ended.archetype}@{ended.version}"
    live = client.archetype(ended.archetype).live_version == ended.version
    state = "It is live." if live else f"Make it live with `greenroom deploy {made}`."
    if ended.held:
        state = f"It is held, and the base goes on answering. {ended.held}"
    averages = ", ".join(f"{name} {value:.3f}" for name, value in ended.reward_averages.items())
    errors = f" See what it gets wrong with `greenroom errors {made}`." if client.suites(ended.archetype) else ""
    lines = [f"Run {ended.run} made {ended.made}. {state}", averages and f"Average rewards: {averages}."]
    return "\n".join(filter(None, [*lines, ended.result and ended.result + errors]))
