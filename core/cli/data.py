"""Commands that look at data."""

from pathlib import Path
from typing import Annotated

import typer

from ..schema.units import plural
from . import output
from .common import MapOption, connect, group, pairs

data = group("See what a file would teach.")
SKIPS_SHOWN = 20


@data.command()
def inspect(file: Annotated[Path, typer.Argument(metavar="FILE")], columns: MapOption = None) -> None:
    """Count a file's usable rows, and say why any is skipped."""
    report = connect().inspect_data(file, map=pairs(columns, "--map"))
    roles = ", ".join(f"{role}={column}" for role, column in report.map.items())
    lines = [f"{plural(report.rows, 'usable row')} of {report.kind} data ({roles}); {len(report.skipped):,} skipped."]
    lines += [f"Row {skip.row} was skipped because {skip.reason}." for skip in report.skipped[:SKIPS_SHOWN]]
    lines += ["--json lists the rest."] * (len(report.skipped) > SKIPS_SHOWN)
    output.result(report, "\n".join([*lines, *report.warnings]))
