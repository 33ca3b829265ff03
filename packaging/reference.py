"""Generate the manual's tables of commands, settings and recipe keys from the code.

    .venv/bin/python packaging/reference.py

It rewrites what lies between `<!-- generated: NAME -->` and `<!-- end -->` in the pages under docs/reference/.
"""

import inspect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from greenroom.core.cli.main import MODULES, app_for
from greenroom.core.schema.budget import BudgetKeys
from greenroom.core.schema.exploration import ExplorationKeys
from greenroom.core.schema.launching import LaunchKeys
from greenroom.core.schema.recipe import METHOD_KEYS, Recipe
from greenroom.core.schema.settings import OTHERS_VARIABLES, RESTART_NEEDED, Settings

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "reference"
GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
# The first words of the commands in each of the page's tables.
COMMAND_TABLES = {
    "engine": "serve stop status doctor logs diagnostics settings address attach detach backup restore desktop service",
    "archetypes": "archetype model load unload",
    "serving": "chat conversation batch api backend",
    "training": "data generation train run sweep sweeps presets rewards tinker",
    "experience": "environment trajectory judge trace",
    "releases": "benchmark errors suite compare gate deploy rollback release pipeline export publish version storage",
}
KEY_TABLES = {"exploration": ExplorationKeys, "caps": BudgetKeys, "launchers": LaunchKeys}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |\n" for row in (header, *rows)]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def as_code(words: Iterable[str], separator: str = " ") -> str:
    return separator.join(f"`{word}`" for word in words)


def argument_usage(argument: Any) -> str:
    name: str = argument.metavar or argument.name.upper()
    if not argument.required and not name.startswith("["):
        name = f"[{name}]"
    return name + "…" if argument.nargs == -1 and not re.search(r"…|\.\.\.", name) else name


def command_rows(name: str, command: Any) -> Iterator[list[str]]:
    """Yield the row of a command, or those of a group's subcommands."""
    if hasattr(command, "commands"):
        for word, subcommand in command.commands.items():
            yield from command_rows(f"{name} {word}", subcommand)
        return
    arguments, options = [], []
    for parameter in command.params:
        if not parameter.opts[0].startswith("-"):
            arguments.append(argument_usage(parameter))
        elif not parameter.hidden:
            spellings = [parameter.opts[0], *parameter.secondary_opts]
            # Of `--x` and `--no-x`, only the one that changes the default is worth showing.
            if spellings[-1] == f"--no-{spellings[0][2:]}":
                spellings = [spellings[-1] if parameter.default else spellings[0]]
            options += spellings
    summary = " ".join(inspect.cleandoc(command.help).split())
    yield [as_code([" ".join([name, *arguments])]), summary, as_code(options)]


def choices(annotation: Any) -> list[str]:
    """Return the values of a `Literal`, also from inside a union."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in choices(part)]


def default_cell(field: FieldInfo) -> str:
    if field.default is None:
        return ""
    return as_code([field.default if isinstance(field.default, str) else json.dumps(field.default)])


def meaning(field: FieldInfo) -> str:
    values = choices(field.annotation)
    return f"{field.description} One of {as_code(values, ', ')}." if values else str(field.description)


def setting_row(name: str, field: FieldInfo) -> list[str]:
    names = [name, OTHERS_VARIABLES[name]] if name in OTHERS_VARIABLES else [name]
    restart = " Needs a restart." if name in RESTART_NEEDED else ""
    # A setting's description is written to be read under its title.
    return [as_code(names, ", "), default_cell(field), f"{field.title}. {meaning(field)}{restart}"]


def key_table(names: Iterable[str], *, with_methods: bool) -> str:
    rows = []
    for name in names:
        field = Recipe.model_fields[name]
        methods = f"{'/'.join(METHOD_KEYS[name]).upper()}: " if with_methods and name in METHOD_KEYS else ""
        rows.append([as_code([name]), default_cell(field), methods + meaning(field)])
    return table(["Key", "Default", "Meaning"], rows)


def tables() -> dict[str, str]:
    """Return each generated table by the name in its marker."""
    placed = " ".join(COMMAND_TABLES.values()).split()
    if missing := [word for words in MODULES.values() for word in words if word not in placed]:
        raise SystemExit(f"Add {', '.join(missing)} to COMMAND_TABLES in packaging/reference.py.")
    root: Any = typer.main.get_command(app_for(None))
    found = {}
    for name, words in COMMAND_TABLES.items():
        rows = [row for word in words.split() for row in command_rows(word, root.commands[word])]
        found[name] = table(["Command", "Does", "Options"], rows)
    settings = [setting_row(name, field) for name, field in Settings.model_fields.items()]
    found["settings"] = table(["Setting", "Default", "Meaning"], settings)
    found |= {name: key_table(keys.model_fields, with_methods=False) for name, keys in KEY_TABLES.items()}
    grouped = {name for keys in KEY_TABLES.values() for name in keys.model_fields}
    found["recipe"] = key_table([name for name in Recipe.model_fields if name not in grouped], with_methods=True)
    return found


def regenerate(page: str, fresh: dict[str, str]) -> str:
    """Return a page's text with its generated tables replaced by the fresh ones."""
    return GENERATED.sub(lambda marked: marked[1] + fresh[marked[2]] + marked[3], page)


def main() -> None:
    fresh = tables()
    for path in sorted(FOLDER.glob("*.md")):
        before = path.read_text(encoding="utf-8")
        if (after := regenerate(before, fresh)) != before:
            path.write_text(after, encoding="utf-8", newline="\n")
            print(f"Rewrote docs/reference/{path.name}")


if __name__ == "__main__":
    main()
