"""Recording, importing, rewarding and exporting trajectories, through the client."""

import json
import re

import pytest

from greenroom.core.client import Client, ConflictError, InvalidInputError, NotFoundError
from greenroom.core.schema.trajectories import ModelCall
from tests.support.aux_models import playing
from tests.support.engines import kill_engine
from tests.support.runs import jsonl

HOUR, TWO_PM = "2026-01-31T14:00", 1_769_868_000_000
CALL = {"user_prompt": "Buy?", "response": "Yes."}
STEP = {
    "stepNumber": 1,
    "timestamp": TWO_PM + 5,
    "environmentState": {"agentBalance": 10},
    "providerAccesses": [{"providerName": "prices", "data": {"ACME": 3}, "purpose": "look"}],
    "llmCalls": [{"model": "m", "systemPrompt": "Trade.", "userPrompt": "Buy?", "response": "Yes.", "maxTokens": 9}],
    "action": {"actionType": "BUY", "parameters": {"marketId": "m1", "side": "YES"}, "success": True},
    "reward": 0.25,
}
RECORD = {
    "trajectoryId": "t1",
    "agentId": 7,
    "archetype": "Perps_Trader",
    "startTime": "2026-01-31T15:10:00+01:00",
    "endTime": TWO_PM + 900_000,
    "totalReward": 1.5,
    "finalPnL": 12.5,
    "aiJudgeReward": 0.8,
    "aiJudgeReasoning": "Bold.",
    "tradesExecuted": 1,
    "stepsJson": json.dumps([STEP]),
    "metricsJson": '{"winRate": 1}',
}


def chat(reply, prompt="Buy?"):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def snake(fields):
    return {re.sub("(?<!Pn)([A-Z])", r"_\1", key).lower(): value for key, value in fields.items()}


def everything(client):
    listed = client.trajectories(descending=False).trajectories
    return [client.trajectory(found.trajectory_id) for found in listed]


def rows_of(client, made):
    return [client.data_row(made.dataset, index).content for index in range(made.rows)]


def test_what_was_acknowledged_survives_a_kill_and_sending_it_again_stores_it_once(home):
    def send(client, steps):
        client.start_trajectory("ada", trajectory_id="a/../b?")
        for number in range(steps):
            client.record_step("a/../b?", number, llm_calls=[ModelCall(**CALL)], reward=number)

    with Client.connect() as client:
        send(client, 2)
        before = client.trajectory("a/../b?")
        kill_engine(client, home)
    with Client.connect() as client:
        assert client.trajectory("a/../b?") == before
        assert (len(before.steps), before.end_time) == (2, None)
        for _ in range(2):
            send(client, 3)
            ended = client.end_trajectory("a/../b?", final_pnl=4)
        assert client.trajectories().trajectories == [ended]
        assert (ended.step_count, ended.total_reward) == (3, 3)
        assert client.trajectory("a/../b?").messages == chat("Yes.") * 3


def test_a_clash_is_refused_and_so_is_what_could_not_be_read_back(client):
    client.start_trajectory("ada", trajectory_id="..")
    client.record_step("..", 0, llm_calls=[CALL])
    assert client.end_trajectory("..").total_reward is None
    for clash in (
        lambda: client.start_trajectory("bob", trajectory_id=".."),
        lambda: client.record_step("..", 0, reward=1),
        lambda: client.record_step("..", 1),
        lambda: client.end_trajectory("..", total_reward=1),
        lambda: client.add_trajectory(trajectory_id="..", messages=chat("No.")),
    ):
        with pytest.raises(ConflictError):
            clash()
    deep = json.loads('{"a":' * 100 + "1" + "}" * 100)
    for fields in ({"metadata": deep}, {"metrics": {"x": float("nan")}}, {"total_reward": float("inf")}, {"rewrd": 1}):
        with pytest.raises(InvalidInputError):
            client.add_trajectory(messages=chat("a"), **fields)
    with pytest.raises(NotFoundError):
        client.record_step("missing", 0)
    with pytest.raises(InvalidInputError, match="every trajectory"):
        client.remove_trajectories(text=" ")
    assert client.trajectories().total == 1


@pytest.mark.parametrize(
    "written",
    [
        RECORD,
        {"trajectory": RECORD, "llmCalls": STEP["llmCalls"]},
        {"trajectory": RECORD | {"stepsJson": json.dumps([STEP | {"llmCalls": []}])}, "llmCalls": STEP["llmCalls"]},
        snake(RECORD | {"stepsJson": json.dumps([snake(STEP | {"llmCalls": [snake(STEP["llmCalls"][0])]})])}),
    ],
)
def test_a_record_is_imported_whole_in_any_spelling(client, tmp_path, written):
    (tmp_path / "one.json").write_text(json.dumps(written, indent=2))
    assert client.import_trajectories(tmp_path / "one.json").warnings == []
    found = client.trajectory("t1")
    assert (found.archetype, found.agent_id, found.window_id) == ("perps-trader", "7", HOUR)
    assert (found.total_reward, found.final_pnl, found.ai_judge_reward, found.ai_judge_reasoning) == (
        1.5,
        12.5,
        0.8,
        "Bold.",
    )
    assert (found.metrics, list(found.metadata.values())) == ({"winRate": 1}, [1])
    assert found.messages == [{"role": "system", "content": "Trade."}, *chat("Yes.")]
    (step,) = found.steps
    assert (step.provider_accesses[0].data, step.llm_calls[0].max_tokens) == ({"ACME": 3}, 9)
    assert (step.action.parameters, step.reward) == ({"marketId": "m1", "side": "YES"}, 0.25)


def test_art_lines_and_groups_are_imported_once_and_bad_rows_are_counted(client, tmp_path):
    line = {"messages": chat("Yes."), "reward": 1, "metadata": {"scenarioId": "bull"}}
    group = {
        "groupId": "g",
        "scenarioId": "bear",
        "sharedPrefix": chat("")[:1],
        "trajectories": [{"messages": chat("No.")[1:]}, 5],
    }
    path = jsonl(
        tmp_path / "mixed.jsonl",
        [line, line, group, {"prompt": "x"}, line | {"reward": "high"}, RECORD | {"stepsJson": "[{"}],
    )
    first, again = client.import_trajectories(path, "ada"), client.import_trajectories(path, "ada")
    assert [(made.imported, made.duplicates) for made in (first, again)] == [(3, 0), (0, 3)]
    assert [skipped.row for skipped in first.skipped] == [3, 4, 5, 6]
    found = [(one.scenario_id, one.total_reward, one.messages) for one in everything(client)]
    assert found == [("bull", 1, chat("Yes."))] * 2 + [("bear", None, chat("No."))]
    (tmp_path / "group.json").write_text(json.dumps(group | {"scenarioId": "flat"}, indent=1))
    assert client.import_trajectories(tmp_path / "group.json").imported == 1
    assert client.trajectories(scenario_id="flat").trajectories[0].opening == "Buy?"
    with pytest.raises(InvalidInputError, match="no usable trajectory. Row 1"):
        client.import_trajectories(jsonl(tmp_path / "other.jsonl", [{"prompt": "x"}]))


@pytest.mark.parametrize("form", ["art", "groups", "full"])
def test_an_export_reads_back_as_trajectories_and_as_data(client, tmp_path, form):
    client.import_trajectories(jsonl(tmp_path / "in.jsonl", [RECORD]))
    for reply in ("Yes.", "No."):
        client.add_trajectory("ada", scenario_id="s", messages=chat(reply), total_reward=len(reply))
    before, out = everything(client), tmp_path / "out.jsonl"
    client.start_trajectory("ada")
    assert client.export_trajectories(out, format=form).warnings == ["Left out: 1 still being recorded."]
    rows = client.inspect_data(out).preview
    assert ([row["reward"] for row in rows], [row["group"] for row in rows[1:]]) == ([0.8, 4, 3], ["s", "s"])
    if form == "groups":
        assert json.loads(out.read_text().splitlines()[1])["sharedPrefix"] == chat("")[:1]
    assert client.import_trajectories(out).duplicates == 3
    client.remove_trajectories(everything=True)
    client.import_trajectories(out)
    lost = {"source"} | (set() if form == "full" else {"steps", "step_count", "metadata"})
    assert [one.model_dump(exclude=lost) for one in everything(client)] == [
        one.model_dump(exclude=lost) for one in before
    ]
    client.remove_dataset(client.add_dataset(out))


def test_outcomes_fill_in_rewards_once_and_leave_the_unresolved_unscored(client):
    def bet(name, *actions, **fields):
        steps = [
            {"step_number": number, "action": {"action_type": kind, "parameters": given, "success": kind != "FAIL"}}
            for number, (kind, given) in enumerate(actions)
        ]
        client.add_trajectory("ada", **{"trajectory_id": name, "start_time": TWO_PM, "steps": steps, **fields})

    up, down = {"ticker": "UP"}, {"ticker": "down"}
    bet("calls", ("BUY", {"marketId": 1, "side": "YES"}), ("BUY", {"market_id": "1", "side": "no"}), total_reward=5)
    bet("positions", ("OPEN", up), ("OPEN", up | {"side": "short"}), ("OPEN_SHORT", down), ("FAIL", up))
    bet("waiting", ("BUY", {"marketId": "2", "side": "YES"}), ("OPEN", {"ticker": "ELSE"}))
    bet("later", ("OPEN", up), start_time=TWO_PM + 3_600_000)
    bet("by id", ("OPEN", up))
    client.reward_trajectory("by id", -2)
    outcomes = {
        "stocks": [{"ticker": "UP", "startPrice": 100, "endPrice": 105}, {"ticker": "DOWN", "change_percent": -40}],
        "predictions": [{"marketId": "1", "outcome": True}, {"marketId": "2", "outcome": "UNRESOLVED"}],
    }
    with pytest.raises(InvalidInputError, match="Name its window"):
        client.apply_outcomes(outcomes)
    first, once = client.apply_outcomes(outcomes, window_id=HOUR), everything(client)
    assert (first.steps, first.trajectories, first.unresolved) == (6, 3, 2)
    assert {one.trajectory_id: (one.total_reward, [step.reward for step in one.steps]) for one in once} == {
        "calls": (5, [1, -1]),
        "positions": (1, [0.5, -0.5, 1, None]),
        "waiting": (None, [None, None]),
        "by id": (-2, [0.5]),
        "later": (None, [None]),
    }
    assert (client.apply_outcomes(outcomes | {"windowId": HOUR}).steps, everything(client)) == (0, once)
    assert [(w.window_id[11:], w.trajectories, w.scored) for w in client.trajectory_windows()] == [
        ("15:00", 1, 0),
        ("14:00", 4, 3),
    ]


def test_a_dataset_keeps_one_scale_in_a_group_and_pairs_only_within_a_prompt(client):
    for reply, fields in {
        "best": {"scenario_id": "s", "total_reward": -9, "ai_judge_reward": 0.7},
        "worst": {"scenario_id": "s", "total_reward": 9, "ai_judge_reward": 0.3},
        "late": {"scenario_id": "s", "total_reward": 50},
        "private": {"total_reward": 1, "is_training_data": False},
        "waiting": {},
    }.items():
        client.add_trajectory("ada", messages=chat(reply), start_time=TWO_PM, **fields)
    for reward in (0, 1):
        client.add_trajectory("ada", messages=chat(f"r{reward}", f"p{reward}"), start_time=TWO_PM, total_reward=reward)
    scored, examples, pairs = (client.trajectory_dataset(kind) for kind in ("scored", "chat", "preference"))
    own = client.trajectory_dataset("chat", use_judge=False, min_reward=9)
    assert [(row["reward"], row["group"]) for row in rows_of(client, scored)] == [
        (0.7, "s"),
        (0.3, "s"),
        (0, HOUR),
        (1, HOUR),
    ]
    assert len(scored.warnings) == 3
    assert [row["messages"][1]["content"] for made in (examples, own) for row in rows_of(client, made)] == [
        "best",
        "r1",
        "worst",
        "late",
    ]
    assert rows_of(client, pairs) == [
        {"prompt": chat("")[:1], "chosen": chat("best")[1:], "rejected": chat("worst")[1:]}
    ]
    with pytest.raises(InvalidInputError, match="in no pair"):
        client.trajectory_dataset("preference", min_gap=0.5)
    for made in (scored, examples, pairs, own):
        client.remove_dataset(made.dataset)


@pytest.fixture
def talkers(client):
    with playing(client, ada=lambda _: "Maybe.", bob=lambda _: "Yes."):
        yield


def test_feedback_in_chat_is_kept_as_trajectories_and_follows_changes_of_mind(client, talkers):
    talk, how = client.new_conversation().id, {"max_tokens": 8, "temperature": 0}
    client.chat("ada", "First", conversation=talk, **how)
    client.compare(["ada", "bob", "ada"], "Second", conversation=talk, **how)
    question, first, _, second = client.conversation(talk).turns
    sides = [side.id for side in second.sides]

    def scores():
        return {(one.metadata["turn"], one.metadata["feedback"]): one.total_reward for one in everything(client)}

    assert scores() == {}
    client.pick_reply(talk, sides[0])
    client.pick_reply(talk, sides[1])
    client.rate_reply(talk, first.id, "up")
    assert client.rate_reply(talk, first.id, "down").turns[1].thumb == "down"
    picks = {(sides[0], "passed over"): 0, (sides[1], "picked"): 1, (sides[2], "passed over"): 0}
    assert scores() == picks | {(first.id, "thumb down"): 0}
    client.rate_reply(talk, first.id, None)
    assert client.correct_reply(talk, first.id, "Better.").turns[1].correction == "Better."
    assert scores() == picks | {(first.id, "corrected"): 0, (first.id, "written by the user"): 1}
    for refused in (
        lambda: client.rate_reply(talk, question.id, "up"),
        lambda: client.correct_reply(talk, first.id, " "),
    ):
        with pytest.raises(InvalidInputError):
            refused()

    # Ada's own reply lost, and the one that beat it comes along.
    pairs, examples = (client.trajectory_dataset(kind, archetype="ada") for kind in ("preference", "chat"))
    won = second.sides[1].content
    assert [row["chosen"][0]["content"] for row in rows_of(client, pairs)] == ["Better.", won, won]
    assert [[m.get("weight") for m in row["messages"][1::2]] for row in rows_of(client, examples)] == [
        [None],
        [0, None],
    ]
    client.delete_conversation(talk)
    assert scores() == {}
    for made in (pairs, examples):
        client.remove_dataset(made.dataset)
