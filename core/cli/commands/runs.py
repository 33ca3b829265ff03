"""Commands that show, pause, resume, cancel, repeat and export runs."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from ...client import Client, Recipe, Run, RunDetail, differences, recipe_command, recipe_toml
from ...client.recipes import as_asked
from ...client.run_text import describe_budget, describe_roles, describe_waiting
from ...common.errors import ConflictError, InvalidInputError, NotFoundError
from ...common.units import format_duration, plural
from ...schema.budget import BudgetKeys
from ...schema.names import checkpoint_name
from ...schema.recipe import AUTOMATIC, with_preset
from ...schema.training import ACTIVE_STATUSES, RESUMABLE_STATUSES, Rollout, RolloutKind, RunStatus
from .. import output
from ..common import connect, group
from ..options import pairs, toml_pairs
from .sweeps import follow_sweep
from .training import DetachOption, SetOption, follow, progress_lines, with_keys, with_stage_data

commands = group()
run = group(commands, "run", "Show, pause, resume, cancel, repeat and export runs.")
RunArgument = Annotated[int | None, typer.Argument(metavar="[RUN]", help="Default: the only run that this applies to.")]
NewestArgument = Annotated[int | None, typer.Argument(metavar="[RUN]", help="Default: the newest.")]
CapsOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A new cap_calls, cap_tokens or cap_cost; auto lifts it."),
]


def _which(client: Client, number: int | None, statuses: tuple[RunStatus, ...], verb: str) -> int:
    if number is not None:
        return number
    runs = [found for found in client.runs() if found.status in statuses]
    # A sweep pauses and resumes as a whole.
    numbers = list({(verb != "cancel" and found.sweep) or -found.run: found.run for found in runs}.values())
    if not numbers:
        raise NotFoundError(f"There is no run to {verb}. `greenroom run list` shows them all.")
    if len(numbers) > 1:
        raise ConflictError(f"Say which run to {verb}: {', '.join(map(str, numbers))}.")
    return numbers[0]


def _or_newest(client: Client, number: int | None, *, metrics: bool = False) -> RunDetail:
    if number is None and not (number := next((found.run for found in client.runs()), None)):
        raise NotFoundError("There are no runs yet. Start one with `greenroom train`.")
    return client.run(number, metrics=metrics)


@run.command("list")
def list_runs() -> None:
    """List runs, newest first."""
    runs = connect().runs()

    def row(one: Run) -> list[object]:
        methods = "+".join(stage.method for stage in one.stages if not stage.refit) or one.recipe.method
        figures = (
            f"{one.step}/{one.total_steps}",
            one.loss and f"{one.loss:.4f}",
            output.number(one.reward),
            one.shown(one.score),
        )
        return [one.run, one.archetype, methods, one.state, *figures, one.version, one.dataset_name, one.name]

    header = ["Run", "Archetype", "Method", "Status", "Step", "Loss", "Reward", "Score", "Version", "Data", "Name"]
    output.result(runs, output.table(header, map(row, runs)) if runs else "There are no runs yet.")


@run.command()
def show(number: NewestArgument = None) -> None:
    """Show a run, by default the newest, with its log."""
    found = _or_newest(connect(), number, metrics=output.as_json)
    output.result(found, lambda: _describe(found))


def _describe(found: RunDetail) -> str:
    facts = [f"Run {found.run}", found.archetype, found.state, f"step {found.step}/{found.total_steps}"]
    facts += [f"loss {found.loss:.4f}"] if found.loss is not None else []
    facts += [f"best step {found.best_step}"] if found.version and found.best_step else []
    facts += [f"held-out score {found.shown(found.score)}"] if found.score is not None else []
    facts += [f"reward {found.reward:.3f}"] if found.reward is not None else []
    facts += [f"{format_duration(found.eta_seconds)} left"] if found.eta_seconds else []
    budget = f"Budget: {describe_budget(found.budget)}" if found.budget else None
    head = [" · ".join(facts), describe_roles(found), describe_waiting(found), budget, *progress_lines(found)]
    rows = (
        [
            f"{found.archetype}@{checkpoint_name(found.run, one.step)}",
            one.step,
            output.number(one.eval_loss, ".4f"),
            found.shown(one.score),
        ]
        for one in found.checkpoints
    )
    table = ["", output.table(["Checkpoint", "Step", "Held-out loss", "Score"], rows)] if found.checkpoints else []
    return "\n".join([*filter(None, head), *(line.text for line in found.log), *table])


@run.command()
def pause(number: RunArgument = None) -> None:
    """Save a checkpoint and free the run's memory."""
    client = connect()
    ended = client.wait_for_run(client.pause_run(_which(client, number, ACTIVE_STATUSES, "pause")).run)
    output.result(ended, f"Run {ended.run} is {ended.status} at step {ended.step}.")


@run.command()
def resume(number: RunArgument = None, keys: CapsOption = None, detach: DetachOption = False) -> None:
    """Go on from the newest checkpoint of a paused or interrupted run, or of a failed one given by number."""
    caps = toml_pairs(keys, "--set")
    if other := next((key for key in caps if key not in BudgetKeys.model_fields), None):
        raise InvalidInputError(
            f"{other} cannot change within a run; only {', '.join(BudgetKeys.model_fields)} can. "
            "For a new run with other keys, use `greenroom run again --set`."
        )
    client = connect()
    number = _which(client, number, RESUMABLE_STATUSES, "resume")
    if caps:
        client.set_run_caps(number, **{key: None if value == AUTOMATIC else value for key, value in caps.items()})
    if (resumed := client.resume_run(number)).sweep:
        follow_sweep(client, client.sweep(resumed.sweep), detach)
    else:
        follow(client, resumed, detach)


@run.command()
def cancel(number: RunArgument = None) -> None:
    """End a run without making a version."""
    client = connect()
    ended = client.wait_for_run(client.cancel_run(_which(client, number, ACTIVE_STATUSES, "cancel")).run)
    output.result(ended, f"Run {ended.run} is {ended.status}.")


@run.command()
def again(number: NewestArgument = None, keys: SetOption = None, detach: DetachOption = False) -> None:
    """Train again with a run's data and recipe, changing any keys given."""
    client = connect()
    old = as_asked(_or_newest(client, number))
    # A preset named now wins over the old run's keys.
    preset = with_preset({"preset": pairs(keys, "--set").get("preset")})
    recipe = with_stage_data(client, with_keys(old.recipe.model_dump() | preset, keys))
    # Checked first, since a key called `map` or `validation` would be taken for an argument.
    options = {"map": old.map, "validation": old.validation_dataset, **Recipe.parse(recipe).model_dump()}
    follow(client, client.train(old.archetype, old.dataset or None, **options), detach)


@run.command()
def command(number: NewestArgument = None) -> None:
    """Print the command that repeats a run."""
    line = recipe_command(_or_newest(connect(), number))
    output.result({"command": line}, line)


@run.command()
def recipe(number: NewestArgument = None) -> None:
    """Print a run's recipe, as a file for `train --recipe`."""
    toml = recipe_toml(_or_newest(connect(), number))
    output.result({"toml": toml}, toml.rstrip())


@run.command()
def compare(numbers: Annotated[list[int], typer.Argument(metavar="RUN RUN...")]) -> None:
    """Show how runs ended, and the settings in which they differ."""
    if len(numbers) < 2:
        raise typer.BadParameter("Give at least two runs.")
    client = connect()
    runs = [client.run(number, metrics=False) for number in numbers]
    shown = "status", "step", "best_step", "loss", "eval_loss", "score", "reward"
    results = {name: [getattr(one, name) for one in runs] for name in shown}
    settings = differences(runs)
    rows = [[name, *(f"{v:.4g}" if isinstance(v, float) else v for v in values)] for name, values in results.items()]
    rows += [[name, *(AUTOMATIC if v is None else str(v)[:60] for v in values)] for name, values in settings.items()]
    table = output.table(["", *(f"Run {number}" for number in numbers)], rows)
    output.result({"runs": numbers, "results": results, "differences": settings}, table)


@run.command()
def export(
    out: Annotated[Path, typer.Option(metavar="PATH", help="A file for CSV, a folder for TensorBoard.")],
    number: NewestArgument = None,
    kind: Annotated[Literal["csv", "tensorboard"], typer.Option("--format")] = "csv",
) -> None:
    """Export every step's metrics."""
    client = connect()
    steps = client.export_metrics(_or_newest(client, number).run, out, format=kind)
    output.result({"steps": steps, "out": str(out)}, f"Wrote {plural(steps, 'step')} to {out}.")


@run.command()
def rollouts(
    number: NewestArgument = None,
    kind: Annotated[RolloutKind | None, typer.Option()] = None,
    step: Annotated[int | None, typer.Option()] = None,
    search: Annotated[str, typer.Option(metavar="TEXT", help="In the prompt or the completion.")] = "",
    order: Annotated[Literal["newest", "best", "worst"], typer.Option()] = "newest",
    offset: int = 0,
    limit: int = 20,
) -> None:
    """Show what the model wrote during a run: GRPO's rollouts, and samples."""
    client = connect()
    found = _or_newest(client, number).run
    page = client.rollouts(found, kind=kind, step=step, search=search, order=order, offset=offset, limit=limit)
    shown = [*map(_describe_rollout, page.rollouts), f"{len(page.rollouts):,} of {page.total:,} shown."]
    output.result(page, "\n\n".join(shown))


def _describe_rollout(rollout: Rollout) -> str:
    facts = [f"Step {rollout.step}", rollout.kind, *(["cut off"] if rollout.cut_off else [])]
    figures = {"reward": rollout.reward, **rollout.rewards, "advantage": rollout.advantage}
    facts += [f"{name} {value:.3g}" for name, value in figures.items() if value is not None]
    turns = [f"[{turn.get('role')}] {turn.get('content', '')}" for turn in rollout.transcript]
    stats = ", ".join(f"{name} {value:.3g}" for name, value in rollout.stats.items())
    notes = {"Stats": stats, "Judge": rollout.explanation, "Failed, and left out": rollout.error}
    said = turns or [f"> {rollout.prompt}", rollout.completion]
    return "\n".join([" · ".join(facts), *said, *(f"{name}: {text}" for name, text in notes.items() if text)])
