"""What several commands share: the connection, prompts, data and output files."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import typer

from ..client import Batch, Client, Dataset, TraceSet, Written
from ..client.remote import exposure
from ..common.errors import InvalidInputError
from ..common.home import user_path
from ..common.units import plural
from ..schema.data import describe_skipped
from . import output

END_OF_INPUT = "Ctrl+Z then Enter" if sys.platform == "win32" else "Ctrl+D"
_SKIPS_SHOWN = 5


def group(parent: typer.Typer | None = None, name: str = "", description: str | None = None) -> typer.Typer:
    """Return a group of commands, registered under `parent` if there is one."""
    made = typer.Typer(help=description, rich_markup_mode=None)
    if parent is not None:
        parent.add_typer(made, name=name)
    return made


def drop_none(**options: Any) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value is not None}


def confirm(question: str, *, yes: bool) -> None:
    """Ask on a terminal, unless --yes was given, and abort on a no."""
    if not yes and sys.stdin.isatty():
        typer.confirm(question, abort=True, err=True)


def read_secret(prompt: str) -> str:
    return str(typer.prompt(prompt, hide_input=True, err=True)) if sys.stdin.isatty() else sys.stdin.read()


def connect() -> Client:
    client = Client.connect()
    output.warn(exposure(client.url) if client.remote else [])
    output.warn(client.mismatches())
    return client


def dataset(client: Client, source: str, encoding: str | None = None, *, documents: bool = False) -> Dataset:
    """Import `source`, unless it is the id, or the start of the id, of a dataset that the engine has."""
    found: Dataset | str = source
    if re.fullmatch(r"[0-9a-f]{8,64}", source) and not Path(source).exists():
        listed = (known for known in client.datasets() if known.id.startswith(source))
        found = next(listed, None) or client.dataset(source)
        if encoding is None:
            return found
    with output.progress() as show:
        if documents and isinstance(found, str):
            return client.add_documents(found, encoding=encoding, on_progress=show)
        return client.add_dataset(found, encoding=encoding, on_progress=show)


def require_settable(given: dict[str, Any], option: str, *taken: str) -> None:
    """Refuse keys that a client call would mistake for its own keyword arguments."""
    if clashing := given.keys() & {"self", "data", "dataset", "map", "cancel", "on_progress", *taken}:
        raise typer.BadParameter(f"{min(clashing)} cannot be set here.", param_hint=option)


def skips_and_warnings(found: Batch | TraceSet) -> list[str]:
    return [*describe_skipped(found.skipped[:_SKIPS_SHOWN], found.skipped_rows), *found.warnings]


def check_writable(out: Path | None) -> None:
    """Refuse an unwritable output path now, and not after hours of work."""
    if out and (user_path(out).is_dir() or not os.access(user_path(out).absolute().parent, os.W_OK)):
        raise InvalidInputError(f"Cannot write {out}. Give a file in a folder that you can write to.")


def write_out(out: Path | None, noun: str, export: Callable[[Path | BinaryIO], Written]) -> None:
    """Export to the file, or else to stdout as bytes, so that it is UTF-8 whatever the locale."""
    if output.as_json and out is None:
        raise typer.BadParameter("With --json, give --out.")
    made = export(out or sys.stdout.buffer)
    output.warn(made.warnings)
    if out:
        output.result(made, f"Wrote {plural(made.rows, noun)} to {out}.")
