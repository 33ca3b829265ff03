"""Listing environments, and playing one by hand."""

import contextlib
import json
import sys
import textwrap
from collections.abc import Iterator, Mapping
from typing import Annotated

import typer

from ...common.errors import GreenroomError, NotFoundError, did_you_mean
from ...schema.environments import EnvironmentInfo, EnvironmentOption, PlayedEpisode
from .. import output
from ..common import END_OF_INPUT, connect, group
from ..options import NameArgument, toml_pairs

commands = group()
environment = group(commands, "environment", "List and try the multi-turn environments that GRPO can train in.")


@environment.command("list")
def list_environments(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Show this one's options.")] = None,
) -> None:
    """Show the built-in environments and the plug-ins."""
    found = connect().environments()
    if name is None:
        rows = ([one.name, one.plugin or "built in", one.problem or one.description] for one in found)
        output.result(found, lambda: output.table(["Name", "From", "Description"], rows))
        return
    names = [one.name for one in found]
    if name not in names:
        raise NotFoundError(f"There is no environment {name[:80]!r}.{did_you_mean(name, names)}")
    output.result([one := found[names.index(name)]], lambda: _options(one))


def _options(info: EnvironmentInfo) -> str:
    def default(option: EnvironmentOption) -> str | None:
        if option.default is None:
            return "required" if option.required else None
        return textwrap.shorten(json.dumps(option.default), 40, placeholder=" …")

    rows = ([o.name, default(o), f"{o.description} {'|'.join(o.choices)}"] for o in info.options)
    table = output.table(["Option", "Default", "Meaning"], rows) if info.options else "It has no options."
    return info.problem or f"{info.description}\n\n{table}"


@environment.command()
def play(
    name: NameArgument,
    task: Annotated[str | None, typer.Argument(help="Default: one of its own, chosen by the seed.")] = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="One of its options. Repeat it.")
    ] = None,
    seed: int = 0,
) -> None:
    """Play an episode by hand, a line of standard input for each turn."""
    options = toml_pairs(option, "--option")
    client = connect()
    played = client.start_episode(name, task, options=options, seed=seed)
    try:
        output.remark(f"Playing {played.task}." + (f" {END_OF_INPUT} gives up." if sys.stdin.isatty() else ""))
        _show(played, 0)
        lines = _lines()
        while not played.done and (line := next(lines, None)) is not None:
            shown = len(played.turns) + 1
            played = client.step_episode(played.id, line)
            _show(played, shown)
    finally:
        with contextlib.suppress(GreenroomError):
            client.end_episode(played.id)
    output.result(played, lambda: _outcome(played))


def _lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        yield line.rstrip("\r\n")


def _show(played: PlayedEpisode, start: int) -> None:
    for turn in played.turns[start:]:
        earned = f"  [{_listed(turn.rewards)}]" if turn.rewards and not played.done else ""
        print(output.printable(turn.content + earned), file=sys.stderr if output.as_json else sys.stdout, flush=True)


def _listed(numbers: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {round(value, 3):g}" for name, value in numbers.items())


def _outcome(played: PlayedEpisode) -> str:
    total = f"Reward {round(played.reward, 3):g}" + ("" if played.done else " so far; the episode was not finished")
    lines = [total + (f" ({_listed(played.rewards)})." if played.rewards else ".")]
    return "\n".join(["", *lines, *([f"Statistics: {_listed(played.stats)}."] if played.stats else [])])
