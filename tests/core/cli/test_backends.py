"""The backend commands, against an engine of their own and stand-in servers."""

import io
import json

import pytest

from greenroom.core.cli.main import run
from tests.support import keyring
from tests.support.servers import DROP, StandIn, piece

KEY = "sk-not-a-real-key"


@pytest.fixture
def server(monkeypatch):
    server = StandIn("tiny.gguf", key=KEY)
    for name, value in (keyring.VARIABLES | {"GREENROOM_LOG_LEVEL": "debug"}).items():
        monkeypatch.setenv(name, value)
    yield server
    server.stop()


def test_a_server_is_added_given_a_key_and_chatted_with(server, home, capsys, monkeypatch):
    printed = []

    def text(*arguments, code=0, given=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(given))
        assert run(arguments) == code, capsys.readouterr().err
        printed.append(capsys.readouterr())
        return printed[-1]

    def cli(*arguments, **options):
        return json.loads(text(*arguments, "--json", **options).out)

    assert "llama needs a key" in text("backend", "add", "Llama", "--url", server.url).err
    assert cli("backend", "probe", "llama", code=1)[0]["state"] == "down"
    assert "shell's history" in text("backend", "key", "llama", KEY, code=2).err
    assert text("backend", "key", "llama", given=f"{KEY}\n").out.endswith("It is up, with tiny.gguf.\n")
    assert cli("backend", "edit", "llama", "--timeout", "90")["timeout_seconds"] == 90

    assert "is a GGUF model" in text("archetype", "add", "ada", "--base", "tiny.gguf", code=1).err
    assert text("archetype", "add", "ada", "--backend", "llama").out == "Added ada on llama.\n"
    assert text("load", "ada").out == "ada@base is ready on llama.\n"
    reply = cli("chat", "ada", "Hello")
    assert (reply["text"], reply["backend"], reply["version"]) == ("I am tiny.gguf", "llama", "base")
    assert text("chat", "ada", given="Hello\n").out == "I am tiny.gguf\n"
    server.script.append([piece(content="Half"), DROP])
    assert cli("chat", "ada", "Hello", code=1)["error"]["code"] == "unavailable"
    assert cli("status")["bases"] == []
    assert "keyring" in text("backend", "list").out

    assert "llama is a backend of ada" in text("backend", "remove", "llama", code=1).err
    assert cli("archetype", "edit", "ada", "--backend", "local", "--backend", "groq")["backends"] == ["local", "groq"]
    assert cli("backend", "key", "llama", "--remove")["key_source"] is None
    text("backend", "remove", "llama")
    assert [(found["name"], found["state"]) for found in cli("backend", "list")] == [("groq", "off")]
    text("stop")
    assert KEY not in repr(printed)
    assert not [path for path in home.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
