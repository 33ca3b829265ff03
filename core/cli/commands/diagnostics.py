"""Commands for finding out what went wrong. Both work while the engine is down."""

import sys
import time
from functools import partial
from typing import Annotated

import typer

from ...client import Client, GreenroomError, LogTail
from ...client.calls.diagnostics import diagnostics_on_disk, log_on_disk
from ...client.remote import RemoteEngine
from ...common.home import Home
from ...common.logs import FOLLOW_SECONDS, MOST_LINES, SKIPPED, LogName
from .. import output
from ..common import group

commands = group()


@commands.command()
def logs(
    name: Annotated[LogName, typer.Argument(help="console is what the engine's process printed.")] = "engine",
    lines: Annotated[int, typer.Option("--lines", "-n", min=1, max=MOST_LINES, help="How many, from the end.")] = 200,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Print new lines until Ctrl+C.")] = False,
) -> None:
    """Show the end of the engine's log. It starts no engine."""
    if follow and output.as_json:
        raise typer.BadParameter("It never ends, so it cannot go with --json.", param_hint="--follow")
    home = Home.find()
    read = partial(Client.connect().log, name) if RemoteEngine.chosen(home) else partial(log_on_disk, home, name)
    tail: LogTail = read(lines=lines)
    output.remark(f"From {tail.path}:" if tail.lines else f"Nothing has been written to {tail.path}.")
    output.result(tail, "\n".join(tail.lines))
    if tail.skipped and not follow:
        output.note_cut(len(tail.lines), None, "lines", "--lines gives more.")
    while follow:
        sys.stdout.flush()
        time.sleep(FOLLOW_SECONDS)
        tail = read(lines=MOST_LINES, after=tail.cursor)
        output.result(tail, "\n".join([SKIPPED] * tail.skipped + tail.lines))


@commands.command()
def diagnostics(
    checks: Annotated[bool, typer.Option(help="Include those of `doctor`, which take some seconds.")] = True,
) -> None:
    """Print a report to pass on: versions, devices, settings, checks and recent log, with secrets removed."""
    try:
        report = Client.connect().diagnostics(checks=checks)
    except GreenroomError as error:
        report = diagnostics_on_disk(Home.find(), str(error))
    output.result(report, report.text)
