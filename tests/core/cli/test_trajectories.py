"""The trajectory commands, and feedback from the command line."""

import json

from tests.support.runs import jsonl

STEP = {
    "llmCalls": [{"userPrompt": "Buy?", "response": "Yes."}],
    "action": {"actionType": "BUY", "parameters": {"marketId": "m", "side": "YES"}},
}


def test_a_file_is_imported_settled_listed_exported_and_removed(client, cli, text, tmp_path):
    records = [{"trajectoryId": name, "windowId": "2026-01-31T14:00", "steps": [STEP]} for name in ("a", "b")]
    assert cli("trajectory", "import", jsonl(tmp_path / "t.jsonl", records), "--archetype", "ada")["imported"] == 2
    assert "2 with no reward yet" in cli("trajectory", "export", "--out", tmp_path / "o", code=1)["error"]["message"]
    outcomes = jsonl(tmp_path / "outcomes.json", [{"predictions": [{"marketId": "m", "outcome": "YES"}]}])
    assert cli("trajectory", "outcomes", outcomes)["steps"] == 2
    assert cli("trajectory", "reward", "b", "-0.5")["total_reward"] == -0.5
    assert "2 of 2 trajectories." in text("trajectory", "list", "--window", "2026-01-31T14:00").out
    assert cli("trajectory", "list", "--window", "current")["total"] == 0
    assert "Response: Yes.\n  Action: BUY" in text("trajectory", "show", "a").out
    assert cli("trajectory", "windows")[0]["mean_reward"] == 0.25
    assert [json.loads(line)["reward"] for line in text("trajectory", "export").out.splitlines()] == [1, -0.5]
    made = cli("trajectory", "dataset", "--as", "chat", "--archetype", "ada")
    assert made["rows"] == 1
    client.remove_dataset(client.dataset(made["dataset"]["id"]))
    cli("trajectory", "remove", code=2)
    cli("trajectory", "remove", "a", "missing", code=1)
    assert [cli("trajectory", "remove", what)["removed"] for what in ("a", "--all")] == [1, 1]


def test_recording_is_turned_on_and_a_reply_is_rated_and_corrected(client, cli, text, tiny_base):
    assert not cli("archetype", "add", "ada", "--base", tiny_base, "--quantization", "none")["recording"]
    assert cli("archetype", "edit", "ada", "--recording")["recording"]
    assert not cli("archetype", "edit", "ada", "--no-recording")["recording"]
    talk = client.new_conversation().id
    client.chat("ada", "Hello", conversation=talk, max_tokens=4)
    turn = client.conversation(talk).turns[1].id
    cli("conversation", "rate", talk, turn, "down")
    cli("conversation", "correct", talk, turn, "Good day.")
    shown = text("conversation", "show", talk).out
    assert "thumb down" in shown
    assert f"Your correction of #{turn}\nGood day." in shown
    assert cli("trajectory", "list", "--source", "chat")["total"] == 2
    cli("conversation", "rate", talk, turn, "none")
    cli("conversation", "correct", talk, turn, "")
    assert cli("trajectory", "list")["total"] == 0
