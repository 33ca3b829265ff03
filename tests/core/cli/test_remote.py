"""Commands and the client against an engine that shares no folder with them."""

import http.server
import io
import json
import os
import stat
import threading

import pytest

from greenroom.core.cli.main import run
from greenroom.core.client import Client, InvalidInputError, UnavailableError, launch
from greenroom.core.client.remote import RemoteEngine, clean_url, exposure
from greenroom.core.common.home import Home

FAR_BASE = ("--base", "~/base", "--quantization", "none")


@pytest.fixture
def text(home, capsys, monkeypatch):
    """Runs a command in a home with no engine. Returns what it printed."""

    def command(*arguments, code=0, stdin=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(stdin))
        exit_code = run([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert exit_code == code, printed.err
        return printed

    return command


@pytest.fixture
def attached(remote_engine, tunnel, text, home):
    text("attach", tunnel.url, stdin=remote_engine.token)
    yield
    assert not (home / "logs").exists(), "an engine was started on this side"


@pytest.fixture
def stranger():
    """A web server that is no engine, and the Authorization headers that it was sent."""
    heard = []

    class Page(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.headers["Authorization"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"<html>")

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", heard
        server.shutdown()


def test_the_two_sides_cannot_see_each_others_files(remote_engine, tmp_path):
    if not remote_engine.apart:
        pytest.skip("this machine gives no mount namespace")
    assert remote_engine.run(f"test -e '{tmp_path}' || echo hidden; ls ~/base/config.json").startswith("hidden")
    assert not remote_engine.folder.exists()


def test_data_goes_up_and_a_version_comes_back(attached, remote_engine, cli, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = "\n".join(f"What is {n} and {n}?,{2 * n}" for n in range(8))
    (tmp_path / "sums.csv").write_text(f"prompt,response\n{rows}")
    (tmp_path / "recipe.toml").write_text('archetype = "ada"\ndata = "sums.csv"\nmethod = "sft"\nmax_steps = 2\n')
    assert cli("archetype", "add", "ada", *FAR_BASE)["base"] == str(remote_engine.folder / "base")
    assert cli("data", "inspect", "sums.csv")["rows"] == 8
    trained = cli("train", "--recipe", "recipe.toml")
    assert cli("chat", "ada", "Hello", "--max-tokens", 2)["version"] == trained["version"]
    cli("settings", "set", "max_tokens", 2)
    assert cli("benchmark", "ada", "--data", "sums.csv")["n"] == 8
    cli("run", "export", trained["run"], "--out", "metrics.csv")
    assert len((tmp_path / "metrics.csv").read_text().splitlines()) == 3
    cli("export", "ada", "--format", "adapter", "--out", "adapter")
    assert cli("archetype", "add", "bob", *FAR_BASE, "--adapter", "adapter")["live_version"]
    assert f"at {cli('attach')['url']}" in text("status").err


def test_a_run_goes_on_when_the_tunnel_is_cut_under_train(
    attached, remote_engine, tunnel, cli, text, tmp_path, monkeypatch
):
    data = tmp_path / "rows.jsonl"
    data.write_text("\n".join(json.dumps({"prompt": f"{n}?", "response": "yes"}) for n in range(8)))
    cli("archetype", "add", "ada", *FAR_BASE)
    monkeypatch.setattr(
        "greenroom.core.cli.output._progress_lines",
        lambda: lambda news: setattr(tunnel, "state", "cut" if news.total == 100_000 else tunnel.state),
    )
    said = text("train", "ada", "--method", "sft", "--data", data, "--set", "max_steps=100000", code=1).err
    assert "does not end run" in said
    tunnel.state = "up"
    assert cli("run", "cancel")["status"] == "cancelled"


def test_the_engines_folders_are_never_taken_for_this_machines(
    attached, remote_engine, cli, tiny_base, three_adapters, monkeypatch
):
    monkeypatch.chdir(tiny_base.parent)
    error = cli("archetype", "add", "ada", "--base", f"./{tiny_base.name}", code=1)["error"]["message"]
    assert error.startswith(f"'./{tiny_base.name}' is neither a folder on the engine's machine")
    # Here `~/base` is another folder, which exists.
    monkeypatch.setenv("HOME", str(tiny_base.parent))
    (tiny_base.parent / "base").mkdir(exist_ok=True)
    version = cli("archetype", "add", "ada", *FAR_BASE, "--adapter", three_adapters[0])["live_version"]
    cli("storage", "push", f"ada@{version}", "~/store")
    assert "adapter_model.safetensors" in remote_engine.run("find ~/store")
    assert "whole path" in cli("storage", "push", f"ada@{version}", "store", code=1)["error"]["message"]
    assert cli("settings", "set", "checkpoint_root", "~/runs")["value"] == str(remote_engine.folder / "runs")


def test_a_plugin_copied_to_the_home_that_attach_names_is_found(attached, remote_engine, cli):
    plugins = f"{cli('attach')['home']}/plugins"
    remote_engine.run(
        f"mkdir -p '{plugins}' && echo 'def reward_far(completions, **_): return []' > '{plugins}/mine.py'"
    )
    assert "reward_far" in [reward["name"] for reward in cli("rewards")]


def test_attach_remembers_privately_and_detach_forgets(remote_engine, tunnel, text, cli, home):
    assert cli("attach") == {"attached": False}
    printed = text("attach", tunnel.url.removeprefix("http://"), stdin=remote_engine.greenroom("address"))
    assert remote_engine.token not in printed.out + printed.err
    assert cli("attach")["home"] == str(remote_engine.folder / "home")
    assert os.name == "nt" or stat.S_IMODE((home / "remote.json").stat().st_mode) == 0o600
    assert cli("api")["base_url"] == f"{tunnel.url}/v1"
    with Client.connect() as client:
        assert (client.url, client.remote) == (tunnel.url, True)
    with pytest.raises(UnavailableError, match="No engine is running"):
        Client.connect(home, start=False)
    assert cli("detach") == {"attached": False}
    assert list(home.glob("*remote*")) == []
    with remote_engine.client() as client:
        assert client.info()


def test_the_environment_wins_and_gets_no_other_addresss_token(attached, remote_engine, tunnel, cli, home, monkeypatch):
    monkeypatch.setenv("GREENROOM_URL", tunnel.url)
    assert cli("attach")["url"] == tunnel.url
    monkeypatch.setenv("GREENROOM_URL", remote_engine.url)
    assert "set GREENROOM_TOKEN too" in cli("status", code=1)["error"]["message"]
    monkeypatch.setenv("GREENROOM_TOKEN", remote_engine.token)
    assert cli("attach")["url"] == remote_engine.url
    monkeypatch.setenv("GREENROOM_URL", "local")
    assert cli("stop") == {"stopped": False}


def test_an_engine_that_this_machine_starts_is_its_own_whatever_is_attached(remote_engine, tunnel, text, cli, home):
    text("attach", tunnel.url, stdin=remote_engine.token)
    address = cli("address")
    assert address["token"] != remote_engine.token
    assert launch.is_running(Home.find(home))
    assert cli("attach")["url"] == tunnel.url


def test_stop_must_be_told_that_the_remote_engine_is_meant(attached, remote_engine, cli):
    assert "Add --remote" in cli("stop", code=1)["error"]["message"]
    assert cli("status")["devices"]
    assert cli("stop", "--remote") == {"stopped": True}
    remote_engine.wait_until_stopped()
    assert "Is the tunnel up" in cli("status", code=1)["error"]["message"]
    remote_engine.start()
    assert cli("status")["devices"]
    cli("detach")
    assert "not attached" in cli("stop", "--remote", code=1)["error"]["message"]


def test_what_does_not_answer_as_the_engine_is_explained_and_not_remembered(
    remote_engine, tunnel, stranger, text, home
):
    assert "refused the token" in text("attach", tunnel.url, stdin="mistaken", code=1).err
    with remote_engine.client() as client:
        assert "inference key" in text("attach", tunnel.url, stdin=client.api_access().key, code=1).err
    assert "The token is empty" in text("attach", tunnel.url, code=1).err
    assert "Check the address" in text("attach", stranger[0], stdin="any", code=1).err
    for misplaced in ((tunnel.url, "s3cret"), ("s3cret",), (f"{tunnel.url}?token=s3cret",)):
        assert "s3cret" not in text("attach", *misplaced, code=len(misplaced)).err
    tunnel.state = "cut"
    assert "Is the tunnel up" in text("attach", tunnel.url, stdin=remote_engine.token, code=1).err
    assert not (home / "remote.json").exists()


def test_a_tunnel_that_falls_silent_is_given_up_on(attached, tunnel, monkeypatch):
    monkeypatch.setattr("greenroom.core.client.transport.SILENCE_SECONDS", 0.1)
    tunnel.state = "silent"
    with Client.connect() as client:
        for call in (client.info, lambda: next(client.events())):
            with pytest.raises(UnavailableError, match="timed out"):
                call()


def test_differences_are_told_and_a_proxy_never_sees_the_token(attached, stranger, text, monkeypatch):
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, stranger[0])
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    assert "Warning" not in text("status").err
    assert stranger[1] == []
    monkeypatch.setattr("greenroom.core.client.calls.system.VERSION", "0.0.0")
    monkeypatch.setenv("GREENROOM_MAX_TOKENS", "7")
    said = text("status").err
    assert "this client is 0.0.0" in said
    assert "GREENROOM_MAX_TOKENS is set here" in said


def test_a_damaged_choice_is_not_taken_for_none(text, cli, home):
    Home.find(home).remote_file.write_text("[]")
    assert "greenroom detach" in text("status", code=1).err
    assert cli("detach") == cli("attach") == {"attached": False}


@pytest.mark.parametrize(
    "given", ["", "box", "ftp://box", "http://", "http://a b", "http://box:99999", "http://u:p@box"]
)
def test_what_is_no_address_is_refused(given):
    with pytest.raises(InvalidInputError):
        clean_url(given)


def test_only_plain_http_beyond_loopback_is_warned_about():
    safe = ("localhost:1", "[::1]:1", "http://127.0.0.1:1/", "https://box.example/greenroom")
    assert [warning for url in safe for warning in exposure(clean_url(url))] == []
    assert "plain HTTP" in exposure(clean_url("box.example:1"))[0]
    assert "s3cret" not in repr(RemoteEngine.parse("localhost:1", "s3cret"))
