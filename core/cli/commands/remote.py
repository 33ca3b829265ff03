"""Using an engine on another machine."""

import os
import sys
from typing import Annotated
from urllib.parse import urlsplit

import typer

from ...client import Client, EngineInfo, launch
from ...client.remote import (
    TOKEN_VARIABLE,
    URL_VARIABLE,
    RemoteEngine,
    clean_url,
    exposure,
    remember,
    url_in_environment,
)
from ...common.home import Home
from .. import output
from ..common import group, read_secret

commands = group()


@commands.command()
def address() -> None:
    """Show the address and the token of this machine's engine, for `attach` on another."""
    found = launch.find_engine(Home.find(), start=True)
    variables = f"{URL_VARIABLE}={found.url}\n{TOKEN_VARIABLE}={found.token}"
    output.result({"url": found.url, "token": found.token}, variables)
    if sys.stdout.isatty():
        output.remark(
            "\nOn the other machine, open a tunnel, attach, and paste the token when asked:",
            f"  ssh -N -L 8800:{urlsplit(found.url).netloc} USER@THIS_MACHINE",
            "  greenroom attach http://127.0.0.1:8800",
        )


@commands.command(context_settings={"allow_extra_args": True})
def attach(
    context: typer.Context,
    url: Annotated[str | None, typer.Argument(metavar="[URL]", help="Without it, show the engine in use.")] = None,
) -> None:
    """Use the engine at URL from now on. Its token is asked for, piped in, or taken from GREENROOM_TOKEN."""
    if context.args:
        raise typer.BadParameter(
            "A token on the command line stays in the shell's history. Type it when asked, or pipe it."
        )
    home = Home.find()
    if url is not None:
        # Before the token is asked for, while there is time to think again.
        output.warn(exposure(url := clean_url(url)))
        remote = RemoteEngine.parse(url, os.environ.get(TOKEN_VARIABLE) or read_secret("Token"))
        info = _greet(remote)
        remember(home, remote)
        _warn_if_overruled()
        _show(remote, info)
    elif chosen := RemoteEngine.chosen(home):
        output.warn(exposure(chosen.url))
        _show(chosen, _greet(chosen))
    else:
        _show_local()


@commands.command()
def detach() -> None:
    """Forget the attached engine and its token, and go back to this machine's. The other one runs on."""
    remember(Home.find(), None)
    _warn_if_overruled()
    _show_local()


def _warn_if_overruled() -> None:
    if url_in_environment():
        output.warn([f"{URL_VARIABLE} is set, and chooses the engine for as long as it is."])


def _greet(remote: RemoteEngine) -> EngineInfo:
    with Client(remote.url, remote.token, remote=True) as client:
        output.warn(client.mismatches())
        return client.info()


def _show(remote: RemoteEngine, info: EngineInfo) -> None:
    output.result(
        {"attached": True, "url": remote.url, "machine": info.machine, "home": info.home, "version": info.version},
        f"Attached to the engine on {info.machine or 'another machine'}, at {remote.url}. Its home is {info.home}.",
    )


def _show_local() -> None:
    output.result({"attached": False}, "Not attached: commands and the window use this machine's engine.")
