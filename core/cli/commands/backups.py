"""Commands that save a home as one file, and put it back."""

from typing import Annotated

import typer

from ... import client
from .. import output
from ..common import connect, group
from ..options import FileArgument

commands = group()


@commands.command()
def backup(
    file: FileArgument,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace FILE, once the new one is whole.")] = False,
) -> None:
    """Save the home as one ZIP file, without tokens or keys."""
    made = output.tracked(connect().backup, file, overwrite=overwrite)
    output.warn(made.warnings)
    output.result(made, made.summary)


@commands.command()
def restore(file: FileArgument) -> None:
    """Put a backup into the home. The engine is stopped, and what was there is moved aside."""
    restored = output.tracked(client.restore, file)
    output.warn(restored.warnings)
    if restored.stopped_engine:
        output.remark("Stopped the engine. The next command starts it again.")
    output.result(restored, restored.summary)
