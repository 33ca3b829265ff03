import pytest

from tests.support.aux_models import careful, fair_judge, hasty, playing, plug_in, sums, talk
from tests.support.servers import Refusal


@pytest.fixture
def server(client, shared_home):
    plug_in(shared_home)
    with playing(client, ada=careful, bob=hasty, wise=fair_judge) as server:
        yield server


def test_judging_shows_explanations_and_fails_if_nothing_could_be_scored(client, server, cli, text, tmp_path):
    for answer in ("good", "bad"):
        client.add_trajectory("ada", scenario_id="a", messages=talk(answer, str(tmp_path)))
    assert cli("judge", "run", "ada", "--judge", "wise", "--dry-run")["calls"] == 1
    server.script.append(Refusal(400))
    assert cli("judge", "run", "ada", "--judge", "wise", code=1)["unscored"] == 2
    assert "0.90   It said good" in text("judge", "run", "ada", "--judge", "wise").out
    assert [one["score"] for one in cli("judge", "show", "ada")] == [0.9, 0.1]


def test_one_command_goes_from_tasks_to_a_version(client, server, cli, text, tmp_path, tiny_base):
    client.add_archetype("pupil", base=tiny_base, quantization="none")
    assert [tool["name"] for tool in cli("trace", "tools")] == ["tool_add"]
    tracing = ["ada", "bob", "--samples", 1, "--tool", "tool_add", "--reward", "exact=2", "--judge", "wise"]
    training = ["--train", "pupil", "--set", "max_steps=1", "--set", "num_samples=0", "--out", tmp_path / "out.csv"]
    assert cli("trace", "run", sums(tmp_path), *tracing, *training)["version"] == "v1.0.0"
    assert "agent_name" in (tmp_path / "out.csv").read_text()
    (found,) = cli("trace", "list")
    assert cli("trace", "show", found["id"])["traces"][0]["reward"] == 2.1
    assert "It said Final answer: 10" in text("trace", "show", found["id"]).out
    assert "2 of 6 traces are shown" in text("trace", "show", found["id"], "--limit", 2).err
    assert cli("trace", "export", found["id"], "--out", tmp_path / "all.jsonl")["rows"] == 6
    cli("trace", "remove", found["id"])
    assert cli("trace", "resume", found["id"], code=1)["error"]["code"] == "not_found"


def test_a_set_that_failed_is_resumed(server, cli, tmp_path):
    server.script.append(Refusal(400))
    failed = cli("trace", "run", sums(tmp_path), "bob", "--samples", 1, "--limit", 1, "--marker", "", code=1)
    assert (failed["error"]["code"], failed["request"]["markers"]) == ("failed", [])
    assert cli("trace", "resume", failed["id"])["played"] == 1


def test_mistakes_are_refused_before_anything_is_played(cli, tmp_path):
    assert "Cannot write" in cli("trace", "resume", 10**6, "--out", tmp_path, code=1)["error"]["message"]
    refused = cli("trace", "run", sums(tmp_path), "bob", "--option", "map=x", code=2)
    assert "map cannot be set here" in refused["error"]["message"]
