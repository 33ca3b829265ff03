"""The commands that generate a dataset."""

import io

import pytest

from tests.support.aux_models import playing
from tests.support.teachers import Capable, handbook, messages, unlabelled


@pytest.fixture(autouse=True)
def server(client):
    with playing(client, teacher=Capable()) as server:
        yield server


def test_each_start_gives_a_dataset(cli, tmp_path):
    starts = (
        ("--prompts", unlabelled(tmp_path, messages(20)), "--labels", "billing; delivery;"),
        ("--documents", handbook(tmp_path)),
        ("--describe", "Sort a shop's mail.", "--labels", "billing, delivery"),
    )
    for start in starts:
        made = cli("data", "generate", "--teacher", "teacher", *start, "--rows", 12)
        assert made["rows"] == cli("data", "inspect", made["dataset"])["rows"] == 12
        assert set(made["dropped"]) <= {"surplus", "near_duplicate"}
    assert [job["start"] for job in cli("generation", "list")] == ["description", "documents", "prompts"]


def test_a_sample_is_shown_and_the_job_goes_on_from_it(cli, text, server, tmp_path):
    start = ("data", "generate", "--teacher", "teacher", "--prompts", unlabelled(tmp_path, texts := messages(9)))
    assert text(*start, "--sample").out.count("User: ") == len(server.asked("teacher")) == 5
    (job,) = cli("generation", "list")
    failed = cli("generation", "resume", job["id"], "--cap-calls", 7, code=1)
    assert (failed["rows"], failed["error"]["code"]) == (7, "stopped")
    assert "cap of 7 calls" in text("generation", "show", job["id"]).out
    assert "7 rows kept" in text("generation", "finish", job["id"]).out
    asked = [body["messages"][-1]["content"] for body in server.asked("teacher")]
    assert [row["question"] for row in cli("generation", "rows", job["id"])] == sorted(asked, key=texts.index)
    cli("generation", "remove", job["id"])
    assert cli("generation", "list") == []


def test_on_a_terminal_it_asks_after_the_sample(text, client, server, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", answers := io.StringIO("n\n"))
    answers.isatty = lambda: True
    said = text("data", "generate", "--teacher", "teacher", "--prompts", unlabelled(tmp_path, messages(9)), code=1).err
    assert said.count("User: ") == len(server.asked("teacher")) == 5 and not client.generation_jobs()


def test_wrong_usage(text):
    assert "Give one of" in text("data", "generate", "--teacher", "teacher", code=2).err
    start = ("data", "generate", "--teacher", "teacher", "--describe", "x")
    assert "--schema takes JSON" in text(*start, "--schema", "{oops", code=1).err
