"""The manual names all that exists and nothing else. Blocks that cannot run here are at least parsed."""

import ast
import inspect
import json
import posixpath
import re
import runpy
import shlex
import tomllib

import pytest
import typer

from greenroom.core.cli.commands.training import with_keys
from greenroom.core.cli.main import MODULES, app_for
from greenroom.core.client import Client, Recipe
from greenroom.core.client.recipe_file import RecipeFile
from greenroom.core.schema.recipe import presets
from greenroom.core.schema.settings import OTHERS_VARIABLES, Settings
from tests.support import manual
from tests.support.manual import INDEX, PAGES, ROOT, TUTORIAL

COMMAND_LINE = typer.main.get_command(app_for(None))
COMMANDS, SETTINGS, RECIPES = (f"docs/reference/{name}.md" for name in ("commands", "settings", "recipes"))
every_page = pytest.mark.parametrize("page", PAGES)


def commands(group=COMMAND_LINE, path=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


def descend(words):
    """Return the command that the first words name, and the words that are left."""
    command = COMMAND_LINE
    while hasattr(command, "commands") and words and words[0] in command.commands:
        command, words = command.commands[words[0]], words[1:]
    return command, words


def spellings(command):
    """Return the spellings of each visible option."""
    return [{*one.opts, *one.secondary_opts} for one in command.params if one.opts[0][0] == "-" and not one.hidden]


def calls_in(script):
    """Yield the arguments of each `greenroom` command."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        call = None
        for word in [*lexer, ";"]:
            if word and not word.strip(lexer.punctuation_chars):
                yield from [call] if call else ()
                call = None
            elif call is not None:
                call += [word] * (word != "--json")
            elif word == "greenroom":
                call = []


def assert_defaults(model, names, cell):
    """A cell that shows defaults as code shows the real ones, and an empty one stands for none."""
    defaults, shown = [model.model_fields[name].default for name in names], manual.spans(cell)
    if not cell:
        assert not any(default in (0, False) or default for default in defaults), names
    for default, value in zip(defaults, shown, strict=True) if shown else ():
        assert default == (value if isinstance(default, str) else json.loads(value)), names


@pytest.mark.parametrize("page", [COMMANDS, SETTINGS, RECIPES])
def test_generated_tables_are_fresh(page):
    script = runpy.run_path(str(ROOT / "packaging" / "reference.py"))
    assert script["GENERATED"].search(manual.text(page))
    fresh = script["regenerate"](manual.text(page), script["tables"]())
    assert manual.text(page) == fresh, "Run `.venv/bin/python packaging/reference.py`."


def test_every_command_is_listed_with_its_options():
    rows = manual.rows(COMMANDS, "Command")
    listed = {re.match(r"`([a-z]+(?: [a-z]+)?)", usage)[1]: set(manual.spans(options)) for usage, _, options in rows}
    assert (len(rows), sorted(listed)) == (len(listed), sorted(dict(commands())))
    for name, command in commands():
        options = spellings(command)
        assert not [option for option in options if not option & listed[name]], name
        assert not listed[name].difference(*options), name


def test_every_setting_is_listed_with_its_variable_and_default():
    listed = []
    for names, default, _ in manual.rows(SETTINGS, "Setting"):
        name, *variables = manual.spans(names)
        assert variables == ([OTHERS_VARIABLES[name]] if name in OTHERS_VARIABLES else [])
        assert_defaults(Settings, [name], default)
        listed.append(name)
    assert sorted(listed) == sorted(Settings.model_fields)


def test_every_recipe_key_is_listed_once_with_its_default():
    listed = []
    for names, default, _ in manual.rows(RECIPES, "Key"):
        listed += manual.spans(names)
        assert_defaults(Recipe, manual.spans(names), default)
    assert sorted(listed) == sorted(Recipe.model_fields)


def test_every_preset_is_listed():
    assert sorted(name.strip("`") for name, _ in manual.rows(RECIPES, "Preset")) == sorted(presets())


def test_the_index_lists_every_page_once():
    listed = re.findall(r"\]\((.+?)\)", " ".join(page for page, _ in manual.rows(INDEX, "Page")))
    assert sorted([INDEX, *(f"docs/{page}" for page in listed)]) == PAGES[1:]


def test_the_tutorial_names_controls_that_the_window_has():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "gui").rglob("*.py"))
    bold = re.findall(r"\*\*(.+?)\*\*", manual.prose(TUTORIAL))
    labels = {label for path in bold for label in path.split(" \u203a ")} - {"In the window"}
    assert labels
    assert not {label for label in labels if f'"{label}"' not in source}


@every_page
def test_source_paths_exist(page):
    assert not [path for path in manual.source_paths(page) if not (ROOT / path).exists()]


def test_the_architecture_page_maps_every_folder_of_the_source():
    folders = {f"{top}/{path.parent.name}/" for top in ("core", "gui") for path in (ROOT / top).glob("*/__init__.py")}
    assert not folders - manual.source_paths("docs/internals/architecture.md")


def test_pages_that_the_source_names_exist():
    sources = [path for top in ("core", "gui", "packaging") for path in (ROOT / top).rglob("*.py")]
    named = {page for path in sources for page in re.findall(r"docs/[\w/-]+\.md", path.read_text(encoding="utf-8"))}
    assert named
    assert not named.difference(PAGES)


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_resolve(page):
    for link in manual.links(page):
        if not link.startswith("https://"):
            path, _, anchor = link.partition("#")
            target = posixpath.normpath(posixpath.join(posixpath.dirname(page), path)) if path else page
            assert (ROOT / target).exists(), link
            assert not anchor or anchor in manual.anchors(target), link


@every_page
def test_commands_and_calls_in_the_text_exist(page):
    for span in manual.spans(manual.prose(page)):
        if span.startswith("greenroom "):
            command, rest = descend(span.split()[1:])
            assert not (hasattr(command, "commands") and rest and rest[0].isalpha() and rest[0].islower()), span
            assert not set(re.findall(r"--[a-z-]+", span)).difference({"--help", "--json"}, *spellings(command)), span
        if call := re.match(r"client\.(\w+)", span):
            assert hasattr(Client, call[1]), span


def parse_shell(code, _):
    for call in calls_in(code):
        command, rest = descend(call)
        assert not hasattr(command, "commands") or rest in (["--help"], ["--version"]), call
        if command is not COMMAND_LINE:
            given = command.make_context("greenroom", rest).params
            if call[0] == "train" and not given["recipe_file"]:
                Recipe.parse(with_keys({"method": given["method"] or "sft"}, given["keys"]))
            if call[:2] == ["settings", "set"]:
                Settings.parse({given["name"]: given["value"]})


def parse_python(code, _):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Call) and (call := re.fullmatch(r"client\.(\w+)", ast.unparse(node.func))):
            keywords = {keyword.arg: keyword for keyword in node.keywords}
            inspect.signature(getattr(Client, call[1])).bind(None, *node.args, **keywords)


def parse_recipe(code, folder):
    (folder / "recipe.toml").write_text(code, encoding="utf-8")
    assert tomllib.loads(code)
    Recipe.parse(RecipeFile.read(folder / "recipe.toml").keys)


PARSERS = {"sh": parse_shell, "python": parse_python, "toml": parse_recipe, "json": lambda code, _: json.loads(code)}


@every_page
def test_blocks_parse(page, tmp_path):
    for block in manual.blocks(page):
        assert block.mark in ("", "no-run")
        if block.language not in ("text", "powershell"):
            PARSERS[block.language](block.code, tmp_path)


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("sh", "greenroom depoly triage"),
        ("sh", "ssh box greenroom address | greenroom attach --to URL"),
        ("sh", "greenroom train triage \\\n  --set max_stepz=3"),
        ("sh", "greenroom settings set ray_adress ray://head:10001"),
        ("python", "client.deploy('triage', stratagem='test')"),
        ("toml", "[[stages]]\nlora = 8"),
    ],
)
def test_a_wrong_block_is_caught(language, code, tmp_path):
    with pytest.raises(Exception, match=r"depoly|--to|max_stepz|ray_adress|stratagem|lora"):
        PARSERS[language](code, tmp_path)


@pytest.mark.parametrize("words", MODULES.values(), ids=MODULES)
def test_a_module_is_found_by_each_of_its_first_words(words):
    assert set(typer.main.get_command(app_for(words[0])).commands) == set(words)
