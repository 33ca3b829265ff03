"""Commands that import, browse, reward and export trajectories."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

import typer

from ...client import Written
from ...common.units import plural
from ...schema.trajectories import Source, State, Trajectory, TrajectoryStep, count_trajectories
from .. import output
from ..common import confirm, connect, drop_none, group, write_out
from ..options import EncodingOption, FileArgument, OutOption, YesOption

commands = group()
trajectory = group(commands, "trajectory", "Import, browse, reward and export what archetypes have done.")

_SKIPS_SHOWN = 10
IdArgument = Annotated[str, typer.Argument(metavar="ID")]
ArchetypeOption = Annotated[str | None, typer.Option(metavar="NAME")]
ScenarioOption = Annotated[str | None, typer.Option(metavar="ID")]
WindowOption = Annotated[str | None, typer.Option(metavar="HOUR", help="As 2026-01-31T14:00, current or previous.")]
SourceOption = Annotated[Source | None, typer.Option()]
StateOption = Annotated[State | None, typer.Option()]
SearchOption = Annotated[str, typer.Option(metavar="TEXT", help="In its ids and the start of its prompt.")]


def _filters(
    archetype: str | None, scenario: str | None, window: str | None, source: str | None, state: str | None, search: str
) -> dict[str, Any]:
    place = {"archetype": archetype, "scenario_id": scenario, "window_id": window}
    return place | {"source": source, "state": state, "text": search}


def _figure(value: float | None) -> str | None:
    return None if value is None else f"{value:.4g}"


def _utc(moment: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(moment / 1000))


@trajectory.command("import")
def import_file(
    file: FileArgument,
    archetype: Annotated[str | None, typer.Option(metavar="NAME", help="In place of the one that each names.")] = None,
    encoding: EncodingOption = None,
) -> None:
    """Store a file of trajectories, ART lines or groups. Those already stored are not added again."""
    made = output.tracked(connect().import_trajectories, file, archetype, encoding=encoding)
    skipped = [skip.describe() for skip in made.skipped[:_SKIPS_SHOWN]]
    output.warn([*made.warnings, *skipped])
    output.note_cut(len(skipped), made.skipped_rows, "skipped rows", "--json lists more.")
    others = f"{made.duplicates:,} already stored, {made.skipped_rows:,} skipped"
    output.result(made, f"Imported {count_trajectories(made.imported)}; {others}.")


@trajectory.command("list")
def list_trajectories(
    archetype: ArchetypeOption = None,
    scenario: ScenarioOption = None,
    window: WindowOption = None,
    source: SourceOption = None,
    state: StateOption = None,
    search: SearchOption = "",
    limit: int = 50,
    offset: int = 0,
) -> None:
    """List trajectories, newest first."""
    filters = _filters(archetype, scenario, window, source, state, search)
    page = connect().trajectories(limit=limit, offset=offset, **filters)
    header = ["Id", "Started (UTC)", "Archetype", "Scenario", "Source", "Steps", "Reward", "Judge", "Prompt"]
    rows = (
        [
            *(t.trajectory_id, _utc(t.start_time), t.archetype, t.scenario_id, t.source, t.step_count),
            *("open" if t.end_time is None else _figure(t.total_reward), _figure(t.ai_judge_reward), t.opening[:40]),
        ]
        for t in page.trajectories
    )
    listing = f"{output.table(header, rows)}\n{len(page.trajectories):,} of {count_trajectories(page.total)}."
    output.result(page, listing if page.total else "There are none. `greenroom trajectory import FILE` stores some.")


@trajectory.command()
def show(trajectory_id: IdArgument) -> None:
    """Print a trajectory, step by step."""
    found = connect().trajectory(trajectory_id)
    output.result(found, lambda: "\n".join(_describe(found)))


def _json(value: Any) -> str | None:
    return None if value in (None, {}) else json.dumps(value, ensure_ascii=False)


def _lines(fields: dict[str, Any], indent: str = "") -> Iterator[str]:
    return (f"{indent}{label}: {value}" for label, value in fields.items() if value)


def _describe(found: Trajectory) -> Iterator[str]:
    yield from _lines(
        {
            "Trajectory": found.trajectory_id,
            "Archetype": found.archetype,
            "Agent": found.agent_id,
            "Scenario": found.scenario_id,
            "Window": found.window_id,
            "Source": found.source,
            "Status": found.final_status or "still being recorded",
            "Reward": _figure(found.total_reward) or "none yet",
            "Reward components": _json(found.reward_components),
            "P&L": _figure(found.final_pnl),
            "Judge": _figure(found.ai_judge_reward),
            "Explanation": found.ai_judge_reasoning,
            "Metrics": _json(found.metrics),
            "Metadata": _json(found.metadata),
        }
    )
    for step in found.steps:
        yield from _describe_step(step)
    if not any(step.llm_calls for step in found.steps):
        yield from (f"\n{message.get('role')}: {message.get('content')}" for message in found.messages)


def _describe_step(step: TrajectoryStep) -> Iterator[str]:
    yield f"\nStep {step.step_number} · {_utc(step.timestamp or 0)} · reward {_figure(step.reward) or 'none'}"
    yield from _lines({"State": _json(step.environment_state)}, "  ")
    for access in step.provider_accesses:
        yield f"  Provider {access.provider_name}: {_json(access.data) or ''}"
    for call in step.llm_calls:
        said = {"System": call.system_prompt, "Prompt": call.user_prompt, "Reasoning": call.reasoning}
        yield from _lines({"Call": f"{call.model} ({call.purpose})", **said, "Response": call.response}, "  ")
    if action := step.action:
        done = f"{action.action_type} {_json(action.parameters) or ''}{'' if action.success else ' (failed)'}"
        yield from _lines({"Action": done, "Result": _json(action.result), "Error": action.error}, "  ")


@trajectory.command()
def windows(archetype: ArchetypeOption = None) -> None:
    """List the hours that have trajectories, newest first."""
    found = connect().trajectory_windows(archetype=archetype)
    rows = (
        [w.window_id, w.trajectories, w.scored, _figure(w.mean_reward), "" if w.complete else "open"] for w in found
    )
    header = ["Window (UTC)", "Trajectories", "Scored", "Mean reward", ""]
    output.result(found, output.table(header, rows) if found else "There are no trajectories yet.")


# So that a negative reward is not taken for an option.
@trajectory.command(context_settings={"ignore_unknown_options": True})
def reward(trajectory_id: IdArgument, value: Annotated[float, typer.Argument(metavar="REWARD")]) -> None:
    """Set a trajectory's total reward after it has ended."""
    output.result(connect().reward_trajectory(trajectory_id, value), f"{trajectory_id} has the reward {value:g}.")


@trajectory.command()
def outcomes(
    file: FileArgument, window: WindowOption = None, archetype: ArchetypeOption = None, encoding: EncodingOption = None
) -> None:
    """Back-fill step rewards from a JSON file of `stocks` and `predictions`."""
    apply = connect().apply_outcomes
    made = output.tracked(apply, file, window_id=window, archetype=archetype, encoding=encoding)

    changed = f"{plural(made.steps, 'reward')} in {count_trajectories(made.trajectories)}"
    output.result(made, f"Changed {changed}; {made.unresolved:,} unresolved.")


@trajectory.command()
def export(
    form: Annotated[Literal["art", "groups", "full"], typer.Option("--format", help="full keeps the steps.")] = "art",
    out: OutOption = None,
    archetype: ArchetypeOption = None,
    scenario: ScenarioOption = None,
    window: WindowOption = None,
    source: SourceOption = None,
    state: StateOption = None,
    search: SearchOption = "",
) -> None:
    """Export finished trajectories as JSON Lines."""
    filters = _filters(archetype, scenario, window, source, state, search)

    def write(sink: Path | BinaryIO) -> Written:
        with output.progress() as show:
            return connect().export_trajectories(sink, format=form, on_progress=show if out else None, **filters)

    write_out(out, "line", write)


@trajectory.command()
def dataset(
    kind: Annotated[
        Literal["scored", "chat", "preference"], typer.Option("--as", help="For GRPO, SFT or DPO.")
    ] = "scored",
    name: str | None = None,
    min_reward: Annotated[float | None, typer.Option(help="For chat: the minimum score to keep.")] = None,
    min_gap: Annotated[float | None, typer.Option(help="For preference: a pair's minimum score difference.")] = None,
    judge: Annotated[bool, typer.Option(help="Use the judge's scores in the groups that have them.")] = True,
    unused: Annotated[bool, typer.Option("--unused", help="Only those that no run has trained on.")] = False,
    archetype: ArchetypeOption = None,
    scenario: ScenarioOption = None,
    window: WindowOption = None,
    source: SourceOption = None,
    state: StateOption = None,
    search: SearchOption = "",
) -> None:
    """Make a training dataset from trajectories. With --source chat, from your ratings, corrections and picks."""
    fields = drop_none(**_filters(archetype, scenario, window, source, state, search))
    fields |= drop_none(name=name, min_reward=min_reward, min_gap=min_gap, used_in_training=False if unused else None)
    made = output.tracked(connect().trajectory_dataset, kind, use_judge=judge, **fields)
    output.warn(made.warnings)
    method = {"scored": "grpo", "chat": "sft", "preference": "dpo"}[kind]
    command = f"greenroom train {made.archetype or 'NAME'} --method {method} --data {made.dataset.id[:12]}"
    command += f" --set start_from={made.start_from}" if made.start_from else ""
    output.result(made, f"Made {made.dataset.name}, with {plural(made.rows, 'row')}. To train on it: {command}")


@trajectory.command()
def remove(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...")] = None,
    archetype: ArchetypeOption = None,
    scenario: ScenarioOption = None,
    window: WindowOption = None,
    source: SourceOption = None,
    state: StateOption = None,
    search: SearchOption = "",
    everything: Annotated[bool, typer.Option("--all", help="Needed with no id and no filter.")] = False,
    yes: YesOption = False,
) -> None:
    """Delete trajectories by id or by filter. Datasets that were made from them stay."""
    filters = _filters(archetype, scenario, window, source, state, search.strip()) | {"trajectory_ids": ids or None}
    if not everything and not any(filters.values()):
        raise typer.BadParameter("Give ids, a filter or --all.")
    client = connect()
    for trajectory_id in ids or ():
        client.trajectory(trajectory_id)
    if not yes and not ids and sys.stdin.isatty():
        confirm(f"Remove {count_trajectories(client.trajectories(limit=0, **filters).total)}?", yes=yes)
    count = client.remove_trajectories(everything=everything, **filters)
    output.result({"removed": count}, f"Removed {count_trajectories(count)}.")
