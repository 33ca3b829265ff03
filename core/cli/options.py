"""The arguments and options that several commands share, and the parsing of their values."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import typer

from ..client.recipes import toml_value
from ..schema.chat import Thinking
from ..schema.data import JOIN
from ..schema.models import Quantization

NameArgument = Annotated[str, typer.Argument(metavar="NAME")]
TargetArgument = Annotated[str, typer.Argument(metavar="NAME[@VERSION]")]
BaseOption = Annotated[
    str | None, typer.Option(metavar="ID_OR_DIR", help="A Hub id, a tier or a folder. `model list` has the catalogue.")
]
QuantizationOption = Annotated[Quantization | None, typer.Option(help="The weights' precision.")]


def _merged_roles(items: list[str] | None) -> list[str]:
    """Join the columns of a role that is given more than once. The engine says which roles take several."""
    columns = defaultdict(list)
    for item in items or []:
        for role, column in pairs([item], "--map").items():
            columns[role].append(column)
    return [f"{role}={JOIN.join(names)}" for role, names in columns.items()]


MapOption = Annotated[
    list[str] | None,
    typer.Option(
        "--map",
        metavar="ROLE=COLUMN",
        callback=_merged_roles,
        help="Which column, or COLUMN.FIELD, plays a role. Repeat it; several for the prompt are joined.",
    ),
]
EncodingOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Of text files, such as windows-1250. By default it is detected.")
]
DATA_HELP = "A file, a folder, a Hub dataset's id, or an id from `data list`."
DataArgument = Annotated[str, typer.Argument(metavar="FILE", help=DATA_HELP)]
DataOption = Annotated[str | None, typer.Option(metavar="FILE", help=DATA_HELP)]
OutOption = Annotated[Path | None, typer.Option(metavar="FILE", help="In place of stdout.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
IdArgument = Annotated[int, typer.Argument(metavar="ID")]
FileArgument = Annotated[Path, typer.Argument(metavar="FILE")]
TargetsArgument = Annotated[list[str], typer.Argument(metavar="NAME[@VERSION]...")]

TemperatureOption = Annotated[float | None, typer.Option(help="0 is greedy.")]
MaxTokensOption = Annotated[int | None, typer.Option()]
MinPOption = Annotated[float | None, typer.Option(help="Drop tokens under this share of the likeliest's chance.")]
RepetitionOption = Annotated[float | None, typer.Option(help="Above 1, discourages repeats.")]
ThinkingOption = Annotated[Thinking | None, typer.Option(help="For a model that reasons. Default: the archetype's.")]
ReasoningOption = Annotated[bool, typer.Option(help="Show a model's reasoning.")]


def pairs(items: list[str] | None, option: str) -> dict[str, str]:
    found = {}
    for item in items or []:
        key, equals, value = item.partition("=")
        if not equals or not key.strip():
            raise typer.BadParameter(f"{item!r} needs a name, '=' and a value.", param_hint=option)
        found[key.strip()] = value
    return found


def toml_pairs(items: list[str] | None, option: str) -> dict[str, Any]:
    return {key: toml_value(value) for key, value in pairs(items, option).items()}


def sampling(
    temperature: float | None, max_tokens: int | None, top_p: float, top_k: int, seed: int | None
) -> dict[str, Any]:
    return {"temperature": temperature, "max_tokens": max_tokens, "top_p": top_p, "top_k": top_k, "seed": seed}
