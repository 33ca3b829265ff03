import io
import os
import subprocess
import sys

import pytest


def test_the_main_job(cli, text, tiny_base, rows_csv):
    cli("archetype", "add", "My_Bot", "--base", tiny_base, "--quantization", "4bit", "--system-prompt", "")
    data = ("--data", rows_csv, "--map", "prompt=prompt", "--map", "response=response")
    trained = cli("train", "my-bot", "--method", "sft", *data, "--set", "max_steps=30", "--set", "learning_rate=5e-3")
    assert (trained["status"], trained["version"]) == ("completed", "v1.0.0")
    shown = cli("run", "show", trained["run"])
    assert (shown["step"], shown["total_steps"], len(shown["metrics"])) == (30, 30, 30)
    assert {"step", "time", "loss", "reward"} <= shown["metrics"][0].keys()
    assert "not benchmarked" in text("archetype", "show", "my-bot").out
    reply = cli("chat", "my-bot", "item 3", "--temperature", "0", "--max-tokens", "9")
    assert [reply[key] for key in ("text", "archetype", "version", "backend", "tokens")] == [
        *("ok", "my-bot", "v1.0.0", "local", 2)
    ]
    assert text("chat", "my-bot", "item 3", "--temperature", "0").out == "ok\n"
    scored = cli("benchmark", "my-bot", *data, "--metric", "exact")
    assert (scored["score"], scored["n"], scored["interval"][1]) == (1, 40, 1)
    status = cli("status")
    assert {"name", "total_bytes", "used_bytes", "budget_bytes"} <= status["devices"][0].keys()
    assert [(base["model"], base["quantization"]) for base in status["bases"]] == [(str(tiny_base), "4bit")]
    assert [(item["archetype"], item["requests"]) for item in status["loaded"]] == [("my-bot", 42)]
    assert "greenroom deploy my-bot@v1.0.1" in text("train", "my-bot", *data, "--set", "max_steps=1").out
    cli("benchmark", "my-bot@v1.0.1")
    assert cli("deploy", "my-bot@v1.0.1", code=1)["deployed"] is False
    assert cli("deploy", "my-bot@v1.0.1", "--force")["deployed"] is True
    assert cli("rollback", "my-bot")["version"] == "v1.0.0"
    assert cli("unload", "--all")["freed_bytes"] > 0
    assert cli("archetype", "remove", "my-bot") == {"removed": "my-bot"}


def test_a_recipe_file_detached_then_paused_resumed_and_cancelled(cli, tiny_base, rows_csv):
    cli("archetype", "add", "a", "--base", tiny_base)
    recipe = rows_csv.with_name("recipe.toml")
    recipe.write_text('archetype = "a"\ndata = "rows.csv"\nmax_steps = 100000\nlora_r = 2\n[map]\nprompt = "prompt"\n')
    assert cli("train", "--recipe", recipe, "--dry-run")["total_steps"] == 100_000
    started = cli("train", "--recipe", recipe, "--set", "lora_r=4", "--detach")
    assert (started["status"], started["recipe"]["lora_r"]) == ("queued", 4)
    assert cli("run", "pause")["status"] == "paused"
    assert cli("run", "resume", "--detach")["run"] == started["run"]
    assert cli("run", "cancel")["status"] == "cancelled"
    failed = cli("train", "--recipe", recipe, "--set", "learning_rate=1e30", "--set", "max_grad_norm=0", code=1)
    assert (failed["status"], "Lower the learning rate" in failed["error"]["message"]) == ("failed", True)


def test_a_conversation_reads_lines_from_standard_input(cli, text, tiny_base, monkeypatch):
    cli("archetype", "add", "a", "--base", tiny_base)
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n\ntwo\n"))
    printed = text("chat", "a", "--max-tokens", "30", "--temperature", "0")
    assert printed.err.count("[a@base") == 2
    assert not any(ord(character) < 9 or character == "\x1b" for character in printed.out)


def test_importing_editing_and_listing(cli, text, tiny_base, tmp_path):
    assert len(cli("archetype", "import", "market", "--only", "degen", "--base", tiny_base)) == 1
    (tmp_path / "own.toml").write_text('name = "own"\nbase = "small"\nsystem_prompt = "[bold]x"\n')
    cli("archetype", "import", tmp_path / "own.toml")
    assert cli("archetype", "edit", "own", "--set", "traits={fear = 0.25}")["traits"] == {"fear": 0.25}
    assert [item["name"] for item in cli("archetype", "list")] == ["degen", "own"]
    assert cli("load", "degen", "--pin")["pinned"]
    assert cli("settings", "set", "max_tokens", "7")["value"] == 7
    assert cli("model", "estimate", "small", "--context-length", "131072")["working_bytes"] >= 18 * 2**30
    for arguments, expected in [
        (("archetype", "show", "own"), "[bold]x"),
        (("archetype", "list"), "degen"),
        (("status",), "pinned"),
        (("model", "list"), "Suggested here"),
        (("settings", "list"), "settings.toml"),
        (("doctor",), "gradients match"),
    ]:
        assert expected in text(*arguments).out


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("archetype add ../x", 1, "cannot be an archetype's name"),
        ("archetype add b --base /nowhere", 1, "neither a folder"),
        ("archetype add b --adapter /nowhere", 1, "no adapter_config.json"),
        ("archetype add b --quantization 3bit", 2, "4bit"),
        ("archetype add b --set name=c", 1, "Unknown key 'name'"),
        ("archetype import markt", 1, "Did you mean 'market'"),
        ("chat nobody hi", 1, "no archetype 'nobody'"),
        ("chat a@latest hi", 1, "not a version"),
        ("train a --data /nowhere.csv", 1, "There is no file at"),
        ("train a --data ROWS --set learning_rte=1", 1, "Did you mean 'learning_rate'"),
        ("train a --data ROWS --set max_steps=0", 1, "max_steps"),
        ("train a --data ROWS --map prompt=promt", 1, "Did you mean 'prompt'"),
        ("train a --data ROWS --map reply=response", 1, "not a role"),
        ("train a --data ROWS --map prompt", 2, "needs a name"),
        ("train a", 2, "--data"),
        ("data inspect ~nobody-here/x.csv", 1, "There is no file at"),
        ("settings set max_tokens 2026-01-01", 1, "max_tokens"),
        ("run show 99999", 1, "no run 99999"),
        ("deploy a", 2, "Name the version"),
        ("unload", 2, "--all"),
        ("settings set self 1", 1, "Unknown key"),
        ("frobnicate", 2, "No such command"),
    ],
)
def test_a_mistake_gets_a_message_and_changes_nothing(cli, client, tiny_base, rows_csv, arguments, code, message):
    client.add_archetype("a", base=tiny_base)
    before = client.archetypes(), client.runs()
    failure = cli(*(rows_csv if word == "ROWS" else word for word in arguments.split()), code=code)
    assert message in failure["error"]["message"]
    assert (client.archetypes(), client.runs()) == before


def test_commands_import_neither_torch_nor_the_server(client):
    script = "import sys; from greenroom.core.cli.main import run; run(['status']); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "httpx" in imported
    assert not {"torch", "fastapi", "PySide6"} & set(imported)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_without_a_display_the_headless_commands_are_named():
    bare = {key: value for key, value in os.environ.items() if "DISPLAY" not in key and key != "QT_QPA_PLATFORM"}
    done = subprocess.run([sys.executable, "-m", "greenroom.core.cli"], env=bare, capture_output=True, text=True)
    assert done.returncode == 1
    assert "no display" in done.stderr
    assert "greenroom serve" in done.stderr
