"""What several commands share: the connection, and options."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

from ..client import Client
from ..client.files import open_file
from ..schema.errors import InvalidInputError
from ..schema.models import Quantization
from . import output

NameArgument = Annotated[str, typer.Argument(metavar="NAME")]
TargetArgument = Annotated[str, typer.Argument(metavar="NAME[@VERSION]")]
BaseOption = Annotated[
    str | None, typer.Option(metavar="ID_OR_DIR", help="A Hub id, a tier or a folder. `model list` has the catalogue.")
]
QuantizationOption = Annotated[Quantization | None, typer.Option(help="The weights' precision.")]
MapOption = Annotated[
    list[str] | None, typer.Option("--map", metavar="ROLE=COLUMN", help="Which column plays a role. Repeat it.")
]


def group(description: str | None = None) -> typer.Typer:
    return typer.Typer(help=description, rich_markup_mode=None)


def connect() -> Client:
    client = Client.connect()
    output.warn(client.mismatches())
    return client


def pairs(items: list[str] | None, option: str) -> dict[str, str]:
    found = {}
    for item in items or []:
        key, equals, value = item.partition("=")
        if not equals or not key.strip():
            raise typer.BadParameter(f"{item!r} needs a name, '=' and a value.", param_hint=option)
        found[key.strip()] = value
    return found


def toml_value(text: str) -> Any:
    """A TOML value, else the text itself."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def read_toml(path: Path) -> dict[str, Any]:
    with open_file(path) as file:
        try:
            return tomllib.loads(file.read().decode("utf-8-sig"))
        except ValueError as error:
            raise InvalidInputError(f"{path} is not valid TOML in UTF-8: {error}. Correct it.") from None
