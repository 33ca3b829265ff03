"""Commands that try a file of tasks with several archetypes, and learn from the results."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ...client import Client, Recipe
from ...common.units import plural
from ...schema.traces import MOST_TURNS, Trace, TraceSet
from .. import output
from ..common import check_writable, connect, dataset, group, require_settable, skips_and_warnings, write_out
from ..options import (
    DataArgument,
    EncodingOption,
    IdArgument,
    MapOption,
    MaxTokensOption,
    NameArgument,
    OutOption,
    TargetsArgument,
    TemperatureOption,
    pairs,
    toml_pairs,
)
from .training import DetachOption, follow, with_keys

commands = group()
trace = group(
    commands, "trace", "Try a file of tasks with several archetypes, score the tries, and learn from the best."
)
KeepOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the traces here: CSV, or .jsonl.")]
RecipeOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A key of the DPO recipe. Repeat it.")
]


def _tally(found: TraceSet) -> str:
    counts = f"{found.played:,} of {plural(found.total, 'trace')} played, {found.scored:,} scored"
    cut = f", {found.cut_off:,} cut off at the length limit" if found.cut_off else ""
    return f"Trace set {found.id} is {found.status}: {counts}, {found.failed:,} failed{cut}."


def _describe(found: TraceSet) -> str:
    rows = (
        [s.target, s.played, s.completed, s.cut_off, s.scored, s.failed, output.number(s.reward)]
        for s in found.standings
    )
    header = ["Target", "Played", "Final answers", "Cut off", "Scored", "Failed", "Mean reward"]
    return "\n".join([_tally(found), *[output.table(header, rows)] * bool(found.standings)])


def _recipe(keys: list[str] | None) -> dict[str, Any]:
    return Recipe.parse({"method": "dpo"} | with_keys({}, keys)).model_dump()


def _play(client: Client, number: int, out: Path | None) -> TraceSet:
    """Run a trace set, and exit with 1 unless it completes with at least one trace."""
    resume = f"The traces so far are kept, and `greenroom trace resume {number}` goes on."
    try:
        found = output.tracked(client.run_trace_set, number)
    except KeyboardInterrupt:
        client.stop_trace_set(number)
        output.remark(f"Stopped. {resume}")
        raise
    if found.status != "completed" or not found.played:
        message = " ".join([_tally(found), *found.problems, resume])
        output.remark(f"Error: {message}")
        output.fail(found, "failed" if found.status == "completed" else "stopped", message)
    output.warn(found.problems)
    if out:
        output.warn(client.export_traces(number, out).warnings)
        output.remark(f"Wrote the traces to {out}.")
    return found


def _train(client: Client, number: int, name: str, recipe: dict[str, Any], detach: bool) -> None:
    made = output.tracked(client.train_on_traces, number, name, **recipe)
    output.remark(*made.remarks)
    follow(client, made.run, detach)


@trace.command()
def run(
    source: DataArgument,
    targets: TargetsArgument,
    samples: Annotated[int, typer.Option(help="Tries of each task by each NAME.")] = 4,
    rewards: Annotated[
        list[str] | None, typer.Option("--reward", metavar="NAME[=WEIGHT]", help="From `greenroom rewards`. Repeat it.")
    ] = None,
    judge_model: Annotated[str | None, typer.Option("--judge", metavar="NAME", help="Adds the reward judge.")] = None,
    tools: Annotated[list[str] | None, typer.Option("--tool", help="From `greenroom trace tools`. Repeat it.")] = None,
    max_turns: int = MOST_TURNS,
    markers: Annotated[
        list[str] | None, typer.Option("--marker", help="Words that make a reply final; '' for any reply. Repeat it.")
    ] = None,
    limit: Annotated[int | None, typer.Option(help="Only the first so many tasks.")] = None,
    columns: MapOption = None,
    encoding: EncodingOption = None,
    temperature: TemperatureOption = None,
    max_tokens: MaxTokensOption = None,
    seed: int | None = None,
    more: Annotated[
        list[str] | None, typer.Option("--option", metavar="KEY=VALUE", help="Such as reward_pattern or rubric_of.")
    ] = None,
    out: KeepOption = None,
    learner: Annotated[str | None, typer.Option("--train", metavar="NAME", help="Then pair them and run DPO.")] = None,
    keys: RecipeOption = None,
    detach: DetachOption = False,
) -> None:
    """Have every NAME try every task several times, and score the tries."""
    # All this now, and not after hours of playing.
    if (keys or detach) and not learner:
        raise typer.BadParameter("--set and --detach are for the DPO run. Give --train NAME too.")
    if learner and not (rewards or judge_model):
        raise typer.BadParameter("Pairs are made by reward. Give --reward or --judge.")
    check_writable(out)
    extra = toml_pairs(more, "--option")
    require_settable(extra, "--option", "targets")
    recipe, client = _recipe(keys), connect()
    if learner:
        client.archetype(learner)
    weights = {name: weight or "1" for name, _, weight in (reward.partition("=") for reward in rewards or [])}
    weights = weights | {"judge": "1"} | weights if judge_model else weights
    options: dict[str, Any] = {"rewards": list(weights), "reward_weights": list(weights.values())}
    options |= {"samples": samples, "judge_model": judge_model, "tools": tools or [], "max_turns": max_turns}
    options |= {"limit": limit, "temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    options |= {"markers": list(filter(None, markers))} if markers else {}
    options |= extra
    data = dataset(client, source, encoding)
    made = output.tracked(client.new_trace_set, data, targets, map=pairs(columns, "--map"), **options)
    output.remark(f"Trace set {made.id}: {plural(made.tasks, 'task')} to {', '.join(made.request.targets)}.")
    output.warn(skips_and_warnings(made))
    found = _play(client, made.id, out)
    if learner:
        output.remark(_describe(found))
        _train(client, made.id, learner, recipe, detach)
    else:
        output.result(found, _describe(found))


@trace.command()
def resume(number: IdArgument, out: KeepOption = None) -> None:
    """Run the traces that are missing or have failed, and score those with no reward."""
    check_writable(out)
    found = _play(connect(), number, out)
    output.result(found, _describe(found))


@trace.command()
def train(number: IdArgument, name: NameArgument, keys: RecipeOption = None, detach: DetachOption = False) -> None:
    """Pair the best and worst tries of each task, and train NAME on them by DPO."""
    _train(connect(), number, name, _recipe(keys), detach)


@trace.command()
def stop(number: IdArgument) -> None:
    """Stop a trace set, whichever client is running it. Its traces so far are kept."""
    found = connect().stop_trace_set(number)
    output.result(found, _tally(found))


@trace.command("list")
def list_sets() -> None:
    """List the sets, newest first."""
    found = connect().trace_sets()
    rows = (
        [s.id, s.status, f"{s.played:,}/{s.total:,}", s.scored, s.failed, s.dataset_name, ", ".join(s.request.targets)]
        for s in found
    )
    header = ["Id", "Status", "Played", "Scored", "Failed", "Data", "Targets"]
    output.result(found, output.table(header, rows) if found else "There are no trace sets yet.")


def _line(one: Trace) -> list[object]:
    why = one.error or one.explanation or ""
    return [one.row, one.target, one.turns, output.number(one.reward), one.answer[:40], why[:120]]


@trace.command()
def show(number: IdArgument, offset: int = 0, limit: int = 20) -> None:
    """Show each target's results and some of the traces. --json has them in full."""
    client = connect()
    found, traces = client.trace_set(number), client.traces(number, offset=offset, limit=limit)
    table = output.table(["Row", "Target", "Turns", "Reward", "Answer", "Explanation"], map(_line, traces))
    lines = [_describe(found), *skips_and_warnings(found), *found.problems, *["", table] * bool(traces)]
    output.result(found.model_dump() | {"traces": traces}, "\n".join(lines))
    output.note_cut(len(traces), found.played, "traces", "--offset and --limit give others.")


@trace.command()
def export(
    number: IdArgument,
    out: OutOption = None,
    form: Annotated[
        Literal["csv", "jsonl"] | None, typer.Option("--format", help="By default, from FILE, else csv.")
    ] = None,
) -> None:
    """Write the traces so far, as npcpy's CSV or in full."""
    write_out(out, "trace", lambda sink: connect().export_traces(number, sink, format=form))


@trace.command()
def remove(number: IdArgument) -> None:
    """Delete a set. Its trajectories stay."""
    connect().delete_trace_set(number)
    output.result({"removed": number}, f"Removed trace set {number}.")


@trace.command("tools")
def list_tools() -> None:
    """List the plug-ins that --tool can name."""
    found = connect().tools()
    rows = ([one.name, one.plugin, one.problem or one.description] for one in found)
    none = "There are none. A tool is a function named tool_… in a .py file in the home's plugins folder."
    output.result(found, output.table(["Tool", "From", "Description"], rows) if found else none)
