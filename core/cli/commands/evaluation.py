"""Commands that score versions, compare them, and set the gate."""

from typing import Annotated, Any, Literal

import typer

from ...client import Suite
from ...common.units import plural
from ...schema.evaluation import EXACT, Comparison, ItemPair, ItemResult, format_confidence, format_score
from .. import output
from ..common import connect, dataset, drop_none, group, require_settable
from ..options import DataOption, EncodingOption, MapOption, NameArgument, TargetArgument, pairs, toml_pairs

commands = group()
suites = group(commands, "suite", "Add, list and remove the suites that an archetype's versions are scored on.")

SuiteArgument = Annotated[str, typer.Argument(metavar="SUITE")]


@commands.command()
def benchmark(
    target: TargetArgument,
    data: DataOption = None,
    columns: MapOption = None,
    encoding: EncodingOption = None,
    metric: Annotated[
        str | None, typer.Option(help="exact (greedy, trimmed, case-sensitive; the default), loss, or a reward.")
    ] = None,
    suite: Annotated[str | None, typer.Option(help="Default: held-out, else the archetype's first.")] = None,
) -> None:
    """Score a version on a suite. --data is kept as a suite only if --suite names it, or there is none yet."""
    client = connect()
    rows = None if data is None else dataset(client, data, encoding)
    with output.progress() as show:
        mapped = pairs(columns, "--map")
        scored = client.benchmark(target, rows, map=mapped, metric=metric, suite=suite, on_progress=show)
    output.warn(scored.warnings)
    low, high = (format_score(scored.metric, end) for end in scored.interval)
    what = "exact match" if scored.metric == EXACT else f"by {scored.metric}"
    count = plural(scored.n, "row" if scored.dataset else "episode")
    cut = f" Replies cut off: {scored.cut_off:,}." if scored.cut_off else ""
    who = f"{scored.archetype}@{scored.version}"
    output.result(scored, f"{who}: {scored.shown} {what} on {count} (95% interval {low} to {high}).{cut}")


@suites.command("add")
def add_suite(
    name: NameArgument,
    suite: SuiteArgument,
    data: DataOption = None,
    columns: MapOption = None,
    encoding: EncodingOption = None,
    metric: Annotated[str | None, typer.Option(help="exact (the default), loss, or a reward.")] = None,
    judge: Annotated[str | None, typer.Option(metavar="NAME", help="Have this archetype judge the replies.")] = None,
    environment: Annotated[str | None, typer.Option(metavar="NAME", help="Play this, in place of a file.")] = None,
    option: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="One of the environment's.")] = None,
    keys: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Such as episodes, seed or max_tokens.")
    ] = None,
) -> None:
    """Add a suite: a held-out file, with a metric or a judge, or seeded episodes of an environment."""
    given: dict[str, Any] = toml_pairs(keys, "--set")
    require_settable(given, "--set", "name", "suite")
    options = toml_pairs(option, "--option")
    flags = {"metric": metric, "judge_model": judge, "environment": environment, "environment_options": options}
    client = connect()
    rows = None if data is None else dataset(client, data, encoding)
    with output.progress() as show:
        given |= {key: value for key, value in flags.items() if value}
        added = client.add_suite(name, suite, rows, map=pairs(columns, "--map"), on_progress=show, **given)
    output.warn(added.warnings)
    size = f"{plural(added.items, 'item')}, by {added.metric}"
    output.result(added, f"{added.archetype} has the suite {added.name}: {size}.")


@suites.command("list")
def list_suites(name: NameArgument) -> None:
    """Show an archetype's suites."""
    found = connect().suites(name)

    def row(one: Suite) -> list[object]:
        keys = ", ".join(f"{key}={value}" for key, value in one.options.items())
        return [one.name, one.metric, one.dataset_name, f"{one.items:,}", keys]

    table = output.table(["Suite", "Metric", "From", "Items", "Keys"], map(row, found))
    output.result(found, table if found else f"It has no suite. Add one with `greenroom suite add {name} SUITE`.")


@suites.command("remove")
def remove_suite(name: NameArgument, suite: SuiteArgument) -> None:
    """Remove a suite and the results of its items. Its scores stay on record."""
    connect().remove_suite(name, suite)
    output.result({"removed": suite}, f"Removed the suite {suite}.")


@commands.command()
def compare(
    target: TargetArgument,
    against: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Default: the live version; for that one, the base.")
    ] = None,
    items: Annotated[int, typer.Option(min=0, help="How many better and worse items to show for each suite.")] = 5,
) -> None:
    """Show what the gate says of a version, and the items that changed. It benchmarks what is missing."""
    client = connect()
    verdict = output.tracked(client.compare_versions, target, against=against)
    output.warn(verdict.warnings)
    candidate, changed = f"{verdict.archetype}@{verdict.version}", {}
    for one in verdict.comparisons:
        found = client.changed_items(candidate, one.suite, against=verdict.against)
        changed[one.suite] = [p for p in found if p.gain < 0][:items] + [p for p in found if p.gain > 0][:items]
    names = [verdict.against, verdict.version]
    parts = [{"passed": "It passes. ", "failed": "It does not pass. "}.get(verdict.outcome, "") + verdict.reason]
    if verdict.comparisons:
        header = ["Suite", "Items", "Base", *names, "Gain", "Interval", "Better", "Worse"]
        parts.append(output.table(header, map(_summary, verdict.comparisons)))
    parts += [_side_by_side(one, changed[one.suite], names) for one in verdict.comparisons if changed[one.suite]]
    parts += ["\n".join(verdict.advice)] if verdict.advice else []
    output.result({**dict(verdict), "items": changed}, "\n\n".join(parts))
    for one in verdict.comparisons:
        what = f"changed items of {one.suite}"
        output.note_cut(len(changed[one.suite]), one.better + one.worse, what, "--items gives more.")


def _summary(one: Comparison) -> list[object]:
    values = (one.base_score, one.against_score, one.score)
    scores = (None if value is None else format_score(one.metric, value) for value in values)
    gain, low, high = (format_score(one.metric, value, signed=True) for value in (one.gain, *one.interval))
    interval = f"{low} to {high} ({format_confidence(one.confidence)})"
    return [one.suite, f"{one.n:,}", *scores, gain, interval, one.better, one.worse]


def _side_by_side(one: Comparison, found: list[ItemPair], names: list[str]) -> str:
    def side(result: ItemResult) -> str | None:
        scored = "" if one.metric == EXACT else format_score(one.metric, result.score or 0)
        return output.cell(f"{scored} {result.reply}")

    def row(pair: ItemPair) -> list[object]:
        asked = map(output.cell, (pair.candidate.prompt, pair.candidate.reference))
        return [pair.item, "better" if pair.gain > 0 else "worse", *asked, side(pair.against), side(pair.candidate)]

    return output.table([one.suite, "Change", "Prompt", "Expected", *names], map(row, found))


@commands.command()
def gate(
    name: NameArgument,
    preset: Annotated[Literal["better", "elizaos"] | None, typer.Option(help="elizaos: 95% of the best score.")] = None,
    margin: Annotated[float | None, typer.Option(help="The gain required: 0.02 is two points.")] = None,
    confidence: Annotated[float | None, typer.Option(help="The interval's confidence, such as 0.95.")] = None,
    min_items: Annotated[int | None, typer.Option(help="With fewer scored items, no version passes.")] = None,
) -> None:
    """Show or change the gate: what a version must score to be deployed."""
    keys = drop_none(preset=preset, margin=margin, confidence=confidence, min_items=min_items)
    policy = connect().edit_gate(name, **keys)
    output.result(policy, policy.rule)
