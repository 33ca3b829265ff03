"""The Trajectories tab, and the way from feedback in Chat to a trained version."""

import json

import pytest
from PySide6.QtWidgets import QFileDialog

from greenroom.gui.pages.experience import trajectory_list
from tests.gui.user import cells
from tests.support.aux_models import playing
from tests.support.runs import jsonl


def record(number):
    step = {
        "providerAccesses": [{"providerName": "prices", "data": {"ACME": 3}}],
        "llmCalls": [{"userPrompt": f"<b>Buy</b> {number}?", "response": "Yes."}],
        "action": {"actionType": "BUY", "parameters": {"marketId": "m", "side": "YES"}},
    }
    judged = {"aiJudgeReward": 0.9, "aiJudgeReasoning": "<i>Bold</i>"} if number == 1 else {}
    return {"trajectoryId": f"t{number}", "startTime": number * 3_600_000, "steps": [step], **judged}


@pytest.fixture
def whole_replies(client, two_archetypes):
    """A random model never ends a reply, and one that was cut off makes no pair."""
    with playing(client, no=lambda _: "No.", yes=lambda _: "Yes."):
        client.edit_archetype("ada", backends=["far=no", "local"])
        client.edit_archetype("bob", backends=["far=yes"])
        yield


def test_picks_made_in_chat_train_a_dpo_version_without_leaving_the_window(client, whole_replies, user):
    chat = user.go("Chat")
    user.pick("Archetype", "ada")
    user.click("Compare")
    user.click("Sampling")
    user.type("Max tokens", "8")
    user.type("Temperature", "0")
    preferred = []
    for count in range(1, 4):
        user.type("Message", f"Question {count}", enter=True)
        user.wait(lambda count=count: len(chat.transcript.views) == 2 * count and not chat.session.pending)
        user.wait(lambda: chat.transcript.views[-1].isAncestorOf(user.button("Pick reply 2")))
        user.click("Pick reply 2")
        user.wait(lambda: chat.session.turns[-1].picked)
        preferred.append([side.content for side in reversed(chat.session.turns[-1].sides)])
    user.click("Train on your feedback")
    user.click("Make the dataset")
    user.sees("with 3 rows")
    user.click("Go on to Training")
    user.type("Steps", "2")
    user.click("Start training")
    user.wait(lambda: user.store.archetype("ada").versions)

    run = client.wait_for_run(client.archetype("ada").versions[0].run)
    assert (run.archetype, run.recipe.method, run.status) == ("ada", "dpo", "completed")
    pairs = client.inspect_data(run.stages[0].dataset).preview
    assert [[pair[side][0]["content"] for side in ("chosen", "rejected")] for pair in pairs] == preferred
    assert client.trajectories(used_in_training=True).total == 6
    client.remove_dataset(client.dataset(run.stages[0].dataset))


def test_a_reply_is_rated_and_corrected_and_an_archetype_set_to_record(client, two_archetypes, user):
    talk = client.new_conversation().id
    client.chat("ada", "Hello", conversation=talk, max_tokens=4)
    chat = user.go("Chat")
    user.wait(lambda: chat.sidebar_list.rows)
    user.select(chat.sidebar_list, 0)
    for thumb in ("up", None):
        user.click("Good reply")
        user.wait(lambda thumb=thumb: chat.transcript.views[1].turn.thumb == thumb)
    user.click("Correct reply")
    user.type("Correction", " ")
    user.click("Save")
    user.sees("The correction is empty")
    user.type("Correction", "<b>Good day</b>")
    user.click("Save")
    user.sees("Your correction")
    user.sees("<b>Good day</b>")
    assert sorted(found.total_reward for found in client.trajectories().trajectories) == [0, 1]

    user.go("Archetypes")
    user.click("Record what it answers through the API, as trajectories")
    user.click("Save")
    user.wait(lambda: client.archetype("ada").recording)


def test_a_file_is_dropped_browsed_rewarded_and_exported(client, two_archetypes, user, tmp_path, monkeypatch):
    monkeypatch.setattr(trajectory_list, "PAGE_ROWS", 3)
    tab = user.go("Experience").tab("Trajectories")
    table = tab.list.table

    def shows(*numbers):
        user.wait(lambda: [found.trajectory_id for found in table.rows] == [f"t{number}" for number in numbers])

    user.sees("Nothing recorded yet")
    user.drop(jsonl(tmp_path / "in.jsonl", [*map(record, range(5)), {"prompt": "x"}]), tab)
    user.pick("Assign to", "bob")
    user.click("Import")
    user.sees("Imported 5 trajectories")
    user.sees("it has no steps")
    shows(4, 3, 2)
    user.click("Next page")
    shows(1, 0)
    user.select(table, 0)
    for phrase in ("<i>Bold</i>", "Looked up prices", "<b>Buy</b> 1?", "Action BUY"):
        user.sees(phrase)
    user.click("Give a late reward")
    user.type("Reward", "-2", enter=True)
    user.wait(lambda: tab.view.trajectory.total_reward == -2)
    assert cells(table)[0][1:3] == ["bob", "<b>Buy</b> 1?"]

    outcomes = jsonl(tmp_path / "outcomes.json", [{"predictions": [{"marketId": "m", "outcome": "YES"}]}])
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(outcomes), ""))
    user.pick("Window", "1970-01-01T03:00")
    shows(3)
    user.click("Apply outcomes…")
    user.click("Apply")
    user.sees("Changed 1 reward in 1 trajectory.")
    user.pick("Window", "Any")
    user.pick("State", "Scored")
    user.pick("Order", "Worst reward")
    shows(1, 3)
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "out"), ""))
    user.menu("Export", "As ART lines…")
    user.sees("Wrote 2 lines")
    assert [json.loads(line)["reward"] for line in (tmp_path / "out").read_text().splitlines()] == [0.9, 1]
    user.click("Remove these")
    user.sees("Remove 2 trajectories?")
    user.click("Remove")
    shows()
    user.pick("State", "Any")
    user.type("Search", "</B> 4")
    shows(4)
