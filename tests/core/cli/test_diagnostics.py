"""`greenroom logs` and `greenroom diagnostics`, and the reading of a log as it grows."""

import json
import subprocess
import sys

import pytest

from greenroom.core.cli.main import run
from greenroom.core.client import Client, Diagnostics, InvalidInputError, launch
from greenroom.core.common.home import Home
from greenroom.core.common.logs import MOST_BYTES, read_log
from tests.support import keyring

SHAPED = {
    "GET https://cdn.example/a.bin?X-Amz-Signature=5ec2e7&Expires=1": "GET https://cdn.example/a.bin?[removed]",
    "postgres://ann:p@55@db.example/x is down": "postgres://[removed]@db.example/x is down",
    "{'Authorization': 'Bearer 0123456789'}": "{'Authorization': 'Bearer [removed]'}",
    "Authorization: Basic YW5uOnA1NQ==": "Authorization: Basic [removed]",
    '{"api_key":"two words","max_tokens":512}': '{"api_key":"[removed]","max_tokens":512}',
    "password = 'hunter2'": "password = '[removed]'",
    "x-api-key: abc123 and GREENROOM_TOKEN=abc": "x-api-key: [removed] and GREENROOM_TOKEN=[removed]",
    f"refused hf_{'a' * 34}, tml-{'b' * 30}.": "refused [removed], [removed].",
    "max_tokens=5 in hf_hub_download for ada@v1.0.0": "max_tokens=5 in hf_hub_download for ada@v1.0.0",
}


def add(path, text):
    with path.open("ab") as file:
        file.write(text.encode())


@pytest.fixture
def said(capsys):
    def command(*arguments, code=0):
        assert run(arguments) == code
        return capsys.readouterr().out

    return command


def test_a_follower_gets_each_line_once_and_whole_across_a_rotation(tmp_path):
    path = tmp_path / "engine.log"
    tail = read_log(path, 9)
    assert tail.lines == []
    add(path, "one\ntwo\nthr")
    assert (tail := read_log(path, 9, tail.cursor)).lines == ["one", "two"]
    add(path, "ée\n")
    path.rename(tmp_path / "engine.log.1")
    add(path, "four\n")
    assert (tail := read_log(path, 9, tail.cursor)).lines == ["thrée", "four"]
    assert not tail.skipped
    assert (tail := read_log(path, 9, tail.cursor)).lines == []
    path.write_bytes(b"\xff\n")
    assert read_log(path, 9, tail.cursor).lines == ["\ufffd"]


def test_a_reader_far_behind_gets_whole_lines_from_the_end_and_is_told(tmp_path):
    path, line = tmp_path / "engine.log", "x" * 999
    cursor = read_log(path, 1).cursor
    add(path, f"{line}\n" * 3000)
    tail = read_log(path, 3000, cursor)
    assert (tail.lines, tail.skipped) == ([line] * (MOST_BYTES // 1000), True)


@pytest.mark.parametrize("line", SHAPED)
def test_what_looks_like_a_secret_is_removed_and_no_more(line):
    assert Diagnostics.without_secrets({"Log": [line]}, []).sections == {"Log": [SHAPED[line]]}


def test_planted_secrets_reach_no_report_from_a_running_or_a_broken_engine(home, said, tmp_path, monkeypatch):
    own = tmp_path / "ann-smith"
    planted = {"HF_TOKEN": "plain-words-1", "AWS_SECRET_ACCESS_KEY": "plain/words+2", "GROQ_API_KEY": "plain-words-3"}
    folders = {"HOME": str(own), "USERPROFILE": str(own), "GREENROOM_LOG_FOLDER": str(own / "logs")}
    for name, value in (planted | folders | keyring.VARIABLES).items():
        monkeypatch.setenv(name, value)
    with Client.connect() as client:
        client.add_backend("spare", client.url, enabled=False)
        client.set_backend_key("spare", "plain-words-4")
        token = json.loads((home / "engine.json").read_text())["token"]
        secrets = [*planted.values(), token, client.api_access().key]
        add(own / "logs" / "engine.log", "".join(f"leaked {secret} here\n" for secret in secrets))
        add(home / "logs" / "console.log", "fetching https://cdn.example/a?sig=plain-words-5, as plain-words-4\n")
        running = client.diagnostics(checks=False).text
        client.stop_engine()
    (home / "logs" / "console.log").write_text("")
    (home / "settings.toml").write_text('storage_url = "s3://ann:plain-words-6@bucket"\n')
    broken = said("diagnostics")

    assert "## Devices" in running
    assert "The engine could not start" in broken
    assert "s3://[removed]@bucket" in broken
    for report in (running, broken):
        assert report.count("leaked [removed] here") == len(secrets)
        assert "torch 2." in report
        assert "GREENROOM_LOG_FOLDER" in report
        assert [secret for secret in (*secrets, "plain-words", "ann-smith") if secret in report] == []


def test_the_report_holds_the_checks_of_doctor(client, cli):
    sections = cli("diagnostics")["sections"]
    assert sections["Checks"][0].startswith("ok    Storage:")
    assert "Checks" not in cli("diagnostics", "--no-checks")["sections"]


def test_a_remote_engine_gives_its_own_log_and_hides_its_own_folder(remote_engine, home, said, monkeypatch):
    monkeypatch.setenv("GREENROOM_URL", remote_engine.url)
    monkeypatch.setenv("GREENROOM_TOKEN", remote_engine.token)
    tail = json.loads(said("logs", "--json"))
    with remote_engine.client() as client:
        client.add_archetype("far-away", base="~/base")
        assert "far-away" in client.log(after=tail["cursor"]).lines[-1]
        with pytest.raises(InvalidInputError, match="not a log cursor"):
            client.log(after="yesterday")
        with pytest.raises(InvalidInputError, match="console"):
            client.log("identity")
    report = said("diagnostics", "--no-checks")
    assert "## This machine" in report
    assert "Home: ~/home" in report
    assert str(remote_engine.folder) not in report


def test_logs_finds_a_moved_log_and_follows_it_with_no_engine(home, said, tmp_path):
    assert said("logs") == ""
    command = [sys.executable, "-m", "greenroom.core.cli", "logs", "--follow", "-n", "1"]
    (home / "settings.toml").write_text(f"log_folder = {json.dumps(str(tmp_path / 'moved'))}")
    with Client.connect() as client:
        assert client.log().path == str(tmp_path / "moved" / "engine.log")
        client.stop_engine()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        try:
            assert follower.stdout.readline().endswith("Stopped.\n")
            add(tmp_path / "moved" / "engine.log", "later\n")
            assert follower.stdout.readline() == "later\n"
        finally:
            follower.kill()
    assert "The engine is at" in said("logs", "console")
    assert not launch.is_running(Home.find())
    assert "never ends" in said("logs", "--follow", "--json", code=2)
