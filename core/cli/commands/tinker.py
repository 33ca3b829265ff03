"""Commands about Tinker."""

from typing import Annotated

import typer

from .. import output
from ..common import connect, group
from .backends import read_key

commands = group()
tinker = group(commands, "tinker", "Thinking Machines' training service, for recipes whose launcher is tinker.")


# Extra arguments are let in so as to be refused here: the usual error would print the key.
@tinker.command(context_settings={"allow_extra_args": True})
def key(
    context: typer.Context,
    remove: Annotated[bool, typer.Option("--remove", help="Take it out of the keyring.")] = False,
) -> None:
    """Keep Tinker's key in the system keyring. It is asked for, or read from standard input."""
    if (secret := read_key(context, wanted=not remove)) is None:
        connect().remove_tinker_key()
    else:
        connect().set_tinker_key(secret)
    output.result({"key_stored": not remove}, lambda: f"{'Removed' if remove else 'Stored'} the key of Tinker.")
