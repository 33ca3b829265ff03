"""Commands that list, import and export versions."""

from pathlib import Path
from typing import Annotated

import typer

from ...client import Version
from ...common.units import format_moment
from ...schema.exports import ExportFormat, GgufType
from ...schema.lineage import LineageRow, branches, made_by
from .. import output
from ..common import connect, group
from ..options import NameArgument, TargetArgument

commands = group()
version = group(commands, "version", "List an archetype's versions, import one, or keep a checkpoint as one.")


@commands.command()
def export(
    target: TargetArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    kind: Annotated[
        ExportFormat, typer.Option("--format", help="For PEFT, transformers, llama.cpp or Ollama.")
    ] = "adapter",
    base: Annotated[
        str | None, typer.Option(metavar="ID_OR_DIR", help="What to merge into, in place of a ready-quantized base.")
    ] = None,
    quantize: Annotated[
        GgufType | None, typer.Option(case_sensitive=False, help="For gguf: the whole model, in this type.")
    ] = None,
) -> None:
    """Write a version as files for other programs."""
    made = output.tracked(connect().export, target, out, format=kind, base=base, quantize=quantize)
    output.warn(made.warnings)
    output.result(made, made.summary)


@version.command("import")
def import_version(name: NameArgument, adapter: Annotated[Path, typer.Argument(metavar="PEFT_DIR")]) -> None:
    """Add a PEFT LoRA as the next version."""
    made = output.tracked(connect().import_version, name, adapter)
    output.result(made, f"Imported {_state(made)}")


@version.command("keep")
def keep_checkpoint(
    run: Annotated[int, typer.Argument(metavar="RUN")],
    step: Annotated[int, typer.Option(help="One of the checkpoints that `run show` lists.")],
) -> None:
    """Make a version of one of a run's checkpoints."""
    made = connect().keep_checkpoint(run, step)
    output.result(made, f"Step {step} of run {run} is {_state(made)}")


def _state(made: Version) -> str:
    target = f"{made.archetype}@{made.version}"
    return f"{target}. " + ("It is live." if made.live else f"`greenroom deploy {target}` makes it live.")


@version.command("list")
def list_versions(name: NameArgument) -> None:
    """Show an archetype's versions as a tree, with the run that made each."""
    client = connect()
    versions, live = client.versions(name), client.archetype(name).live_version
    tree = branches(versions)

    def cells(branch: LineageRow) -> list[object]:
        made = branch.version
        when = made and format_moment(made.created_at)
        return [branch.name, "live" * (branch.name == live), made_by(made), made and made.run, when]

    lanes = 1 + max(branch.lane for branch in tree)
    drawn = ["  " * lanes, *(_drawn(branch, lanes) for branch in tree)]
    lines = output.table(["Version", "", "Made by", "Run", "Made"], map(cells, tree)).split("\n")
    output.result(versions, "\n".join(map(str.__add__, drawn, lines)))


def _drawn(branch: LineageRow, lanes: int) -> str:
    left, right = sorted((branch.lane, branch.lane if branch.parent_lane is None else branch.parent_lane))
    text = ""
    for lane in range(lanes):
        passing = lane in branch.above
        if lane == branch.lane:
            text += "●"
        elif lane == branch.parent_lane:
            text += ("├" if passing else "┌") if lane == left else "┤"
        else:
            text += ("┼" if passing else "─") if left < lane < right else "│" if passing else " "
        text += "─" if left <= lane < right else " "
    return text
