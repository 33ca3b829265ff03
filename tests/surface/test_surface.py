"""The public surface, as snapshots. After adding to it, run these with UPDATE_SURFACE=1 and commit the new files."""

import inspect
import json
import os
import re
from pathlib import Path

import httpx
import typer
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from greenroom.core import client as public
from greenroom.core.cli.main import app_for
from greenroom.core.schema.settings import OTHERS_VARIABLES, Settings
from tests.support.runs import jsonl, plug_in

SPY = """
import json, pathlib


def note(kind, names):
    pathlib.Path(__file__).with_name(f"{kind}.json").write_text(json.dumps(sorted(names)))


def reward_spy(**given):
    note("reward", given)
    return list(range(len(given["completions"])))


class Episode:
    def reset(self):
        return {"system": "Rules.", "text": "Go."}

    def step(self, text):
        return {"text": "Done.", "done": True, "rewards": {"won": 1}, "stats": {"moves": 1}}


def environment_spy(task, level: int = 1):
    note("environment", task)
    return Episode()


def tool_spy(city: str, days: int = 1):
    "Look a city up."
"""


def assert_unchanged(name, lines):
    path, text = Path(__file__).with_name(f"{name}.txt"), "".join(f"{line}\n" for line in lines)
    if os.environ.get("UPDATE_SURFACE"):
        path.write_text(text, encoding="utf-8")
    assert text.splitlines() == path.read_text(encoding="utf-8").splitlines()


def without_modules(value):
    return re.sub(r"\b(?:[a-z_]+\.)+(?=[A-Za-z_])| at 0x\w+", "", str(value))


def fields_of(model):
    for name, field in model.model_fields.items():
        default = None if field.is_required() else to_jsonable_python(field.get_default(call_default_factory=True))
        yield name if field.is_required() else f"{name}={json.dumps(default)}"


def signature_of(function):
    """Names, kinds and defaults; a type may be renamed if it is not exported."""
    signature = inspect.signature(function)
    bare = [one.replace(annotation=one.empty) for one in signature.parameters.values()]
    return without_modules(signature.replace(parameters=bare, return_annotation=signature.empty))


def test_http_routes_and_their_fields(client, shared_home):
    address = json.loads((shared_home / "engine.json").read_text())
    url, token = address["url"], address["token"]
    document = httpx.get(f"{url}/openapi.json", headers={"Authorization": f"Bearer {token}"}).json()

    def fields(schema):
        if reference := schema.get("$ref"):
            return fields(document["components"]["schemas"][reference.rpartition("/")[2]])
        if "items" in schema:
            return f"[{fields(schema['items'])}]"
        return " ".join(schema.get("properties", ())) or schema.get("type", "")

    def content(part):
        return fields(part.get("content", {}).get("application/json", {}).get("schema", {}))

    lines = []
    for path, methods in sorted(document["paths"].items()):
        for method, route in sorted(methods.items()):
            query = " ".join(one["name"] for one in route.get("parameters", ()) if one["in"] == "query")
            status, response = min(route["responses"].items())
            body = content(route.get("requestBody", {}))
            lines.append(f"{method.upper()} {path} ?({query}) ({body}) -> {status} ({content(response)})")
    assert_unchanged("http", lines)


def test_the_clients_exports_and_signatures():
    lines = []
    for name in sorted(public.__all__):
        exported = getattr(public, name)
        if inspect.isfunction(exported):
            lines.append(f"{name}{signature_of(exported)}")
        elif isinstance(exported, type) and issubclass(exported, BaseModel):
            lines.append(f"{name}: {' '.join(fields_of(exported))}")
        else:
            lines.append(name)
    methods = inspect.getmembers(public.Client, inspect.isroutine)
    lines += [f"Client.{name}{signature_of(method)}" for name, method in methods if name[0] != "_"]
    assert_unchanged("client", lines)


def test_commands_and_their_options():
    def lines(command, words):
        for name, inner in sorted(getattr(command, "commands", {}).items()):
            yield from lines(inner, [*words, name])
        spelled = [
            "|".join([*one.opts, *one.secondary_opts]) if one.opts[0][0] == "-" else "ARG" for one in command.params
        ]
        yield " ".join([*words, *spelled])

    assert_unchanged("commands", lines(typer.main.get_command(app_for(None)), ["greenroom"]))


def test_settings_and_recipe_keys():
    assert_unchanged("settings", [*sorted(fields_of(Settings)), *sorted(OTHERS_VARIABLES)])
    assert_unchanged("recipe", sorted(fields_of(public.Recipe)))


def test_what_plug_ins_are_given(client, shared_home, tiny_base, tmp_path):
    plug_in(shared_home, SPY, "spy.py")
    client.add_archetype("a", base=tiny_base)
    recipe = {"method": "grpo", "environment": "environment_spy", "rewards": ["reward_spy"], "max_steps": 1}
    recipe |= {"num_generations": 2, "max_completion_length": 2, "validation_split": 0}
    tasks = jsonl(tmp_path / "tasks.jsonl", [{"prompt": "Play.", "topic": "games"}])
    assert client.wait_for_run(client.train("a", tasks, **recipe).run).status == "completed"
    lines = [f"{kind}: {(shared_home / 'plugins' / f'{kind}.json').read_text()}" for kind in ("reward", "environment")]
    (environment,) = (one for one in client.environments() if one.name == "environment_spy")
    lines.append(f"options: {[option.name for option in environment.options]}")
    lines.append(f"tools: {[tool.name for tool in client.tools()]}")
    assert_unchanged("plugins", lines)
