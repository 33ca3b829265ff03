"""Commands that start, show, resume and cancel sweeps."""

from typing import Annotated

import typer

from ...client import Client, Recipe, Sweep
from ...client.recipes import tried_values
from ...common.units import format_moment
from ...schema.evaluation import format_score
from .. import output
from ..common import connect, dataset, group
from ..options import DataOption, EncodingOption, IdArgument, MapOption, NameArgument, pairs
from .training import DetachOption, RunNameOption, SetOption, describe_made, with_keys, with_stage_data

commands = group()
sweeps = group(commands, "sweeps", "List, show, resume and cancel sweeps.")


@commands.command()
def sweep(
    name: NameArgument,
    data: DataOption = None,
    tried: Annotated[
        list[str] | None,
        typer.Option("--try", metavar="KEY=V1,V2,…", help="A recipe key's values. Repeat it. Default: five rates."),
    ] = None,
    method: Annotated[str | None, typer.Option(help="sft, the default; dpo; grpo; or distill.")] = None,
    validation_data: DataOption = None,
    columns: MapOption = None,
    encoding: EncodingOption = None,
    keys: SetOption = None,
    run_name: RunNameOption = "",
    detach: DetachOption = False,
) -> None:
    """Train with several settings, stop the weak runs early, and make a version of the best."""
    tries = tried_values(pair for item in tried or () for pair in pairs([item], "--try").items())
    # Checked first, so that a typing mistake costs no upload.
    recipe = Recipe.parse(with_keys({"method": method} if method else {}, keys)).model_dump()
    if data is None and not recipe["environment"]:
        raise typer.BadParameter("Give --data FILE. GRPO with `--set environment=NAME` needs no data.")
    client = connect()
    rows, held_out = (source and dataset(client, source, encoding) for source in (data, validation_data))
    options = {"map": pairs(columns, "--map"), "validation": held_out, **with_stage_data(client, recipe, encoding)}
    output.remark("Checking the data")
    follow_sweep(client, client.start_sweep(name, rows, tries=tries, run_name=run_name, **options), detach)


def follow_sweep(client: Client, started: Sweep, detach: bool) -> None:
    number = started.sweep
    if detach:
        output.result(started, f"Sweep {number} is queued. Follow it with `greenroom sweeps show {number}`.")
        return
    try:
        ended = output.tracked(client.wait_for_sweep, number)
    except KeyboardInterrupt:
        output.remark(f"Sweep {number} goes on in the engine. End it with `greenroom sweeps cancel {number}`.")
        raise
    if ended.status == "completed" and ended.best:
        output.result(ended, f"{_describe(ended)}\n{describe_made(client, client.run(ended.best.run, metrics=False))}")
        return
    message = f"Sweep {number} failed: {ended.error}" if ended.error else f"Sweep {number} was {ended.status}."
    output.remark(message)
    output.fail(ended, ended.status, message, _describe(ended))


def _describe(found: Sweep) -> str:
    keys = list(found.runs[0].settings)
    rows = (
        [
            one.run,
            *one.settings.values(),
            None if one.score is None else format_score(found.metric or "", one.score),
            one.steps,
            one.status,
        ]
        for one in found.runs
    )
    return output.table(["Run", *keys, f"Score ({found.metric})" if found.metric else "Score", "Steps", "Status"], rows)


@sweeps.command("list")
def list_sweeps() -> None:
    """List sweeps, newest first."""
    found = connect().sweeps()
    rows = (
        [
            one.sweep,
            one.archetype,
            one.status,
            len(one.runs),
            one.best and one.best.version,
            format_moment(one.created_at),
        ]
        for one in found
    )
    table = output.table(["Sweep", "Archetype", "Status", "Runs", "Version", "Started"], rows)
    output.result(found, table if found else "There are no sweeps yet.")


@sweeps.command()
def show(number: IdArgument) -> None:
    """Show a sweep's runs, with their settings and scores."""
    found = connect().sweep(number)
    output.result(found, f"Sweep {number} of {found.archetype} is {found.status}.\n{_describe(found)}")


@sweeps.command()
def resume(number: IdArgument, detach: DetachOption = False) -> None:
    """Go on with a sweep that was paused or interrupted."""
    client = connect()
    follow_sweep(client, client.resume_sweep(number), detach)


@sweeps.command()
def cancel(number: IdArgument) -> None:
    """End all of a sweep's runs without making a version."""
    client = connect()
    ended = client.wait_for_sweep(client.cancel_sweep(number).sweep)
    output.result(ended, f"Sweep {number} is {ended.status}.")
