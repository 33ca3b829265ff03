"""The `greenroom` command: its subcommands, and the one place where failures become messages and exit codes."""

import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from ..common.errors import CancelledError, GreenroomError
from ..common.version import VERSION
from . import output
from .window import open_window

INTERRUPTED = 130
MODULES = {
    "system": ("serve", "stop", "doctor", "status", "settings"),
    "diagnostics": ("logs", "diagnostics"),
    "remote": ("address", "attach", "detach"),
    "archetypes": ("archetype",),
    "models": ("load", "unload", "model"),
    "chat": ("chat",),
    "conversations": ("conversation",),
    "batches": ("batch",),
    "access": ("api",),
    "backends": ("backend",),
    "data": ("data",),
    "generation": ("generation",),
    "training": ("train", "presets", "rewards"),
    "runs": ("run",),
    "sweeps": ("sweep", "sweeps"),
    "tinker": ("tinker",),
    "trajectories": ("trajectory",),
    "judging": ("judge",),
    "traces": ("trace",),
    "environments": ("environment",),
    "evaluation": ("benchmark", "compare", "gate", "suite"),
    "error_analysis": ("errors",),
    "releases": ("deploy", "rollback", "release"),
    "automation": ("pipeline",),
    "exports": ("export", "version"),
    "publishing": ("publish",),
    "storage": ("storage",),
    "backups": ("backup", "restore"),
    "desktop": ("desktop", "service"),
}
"""Each module's top-level commands, so that a command imports and builds only its own module."""


def root(context: typer.Context, version: Annotated[bool, typer.Option("--version")] = False) -> None:
    """Serve and train specialised language models, called archetypes. With no command, opens the window."""
    if version:
        output.result({"version": VERSION}, f"Greenroom {VERSION}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        raise typer.Exit(open_window())


def app_for(word: str | None) -> typer.Typer:
    """Build the app from the module that has this command or, if none has, from all."""
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
        epilog="Add --json to any command for one JSON value on stdout.",
    )
    app.callback(invoke_without_command=True)(root)
    for module in [module for module, words in MODULES.items() if word in words] or MODULES:
        app.add_typer(importlib.import_module(f"{__package__}.commands.{module}").commands)
    return app


def _fail(error: dict[str, str], exit_code: int) -> int:
    output.remark(f"Error: {error['message']}")
    output.result({"error": error}, "")
    return exit_code


def run(arguments: Sequence[str]) -> int:
    # Taken out here, so that it works at any position and shapes usage errors too.
    options = list(arguments[: arguments.index("--")] if "--" in arguments else arguments)
    output.as_json = "--json" in options
    remaining = [option for option in options if option != "--json"] + list(arguments[len(options) :])
    try:
        exit_code = app_for(next(iter(remaining), None))(remaining, prog_name="greenroom", standalone_mode=False) or 0
    except GreenroomError as error:
        return _fail(error.to_json(), 1)
    except typer.Abort:
        return _fail(CancelledError("Cancelled.").to_json(), 1)
    except typer.TyperException as error:
        message = f"{error.format_message().rstrip()} Add --help to see the usage."
        return _fail({"code": "usage", "message": message}, 2)
    if exit_code == INTERRUPTED:
        return _fail(CancelledError("Interrupted.").to_json(), INTERRUPTED)
    return int(exit_code)


def main() -> None:
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        # Windows would give a pipe or a file its old code page, which lacks most characters.
        if isinstance(stream, io.TextIOWrapper) and sys.platform == "win32" and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A reply may hold characters that this locale cannot show.
            stream.reconfigure(errors="replace")
    try:
        exit_code = run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        exit_code = 0
    sys.exit(exit_code)
