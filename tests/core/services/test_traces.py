import ast
import csv
import io
import json

import pytest

from greenroom.core.client import Cancel, GreenroomError, InvalidInputError
from tests.support.aux_models import ADDER, calling, careful, fair_judge, hasty, playing, plug_in, sums
from tests.support.servers import HANG, Refusal

SUMS = {"samples": 2, "tools": ["tool_add"], "rewards": ["exact"]}


@pytest.fixture
def server(client, shared_home):
    plug_in(shared_home)
    with playing(client, ada=careful, bob=hasty, wise=fair_judge) as server:
        yield server


@pytest.fixture
def trace(client, server, tmp_path):
    def run(targets=("ada", "bob"), data=None, cancel=None, **options):
        made = client.new_trace_set(data or sums(tmp_path), targets, **SUMS | options)
        return client.run_trace_set(made.id, cancel=cancel)

    return run


def test_tools_are_called_nudges_given_and_tries_stored_as_trajectories(client, server, trace):
    found = trace()
    assert (found.status, found.total, found.scored, found.problems) == ("completed", 12, 12, [])
    assert [(s.target, s.completed, s.reward) for s in found.standings] == [("ada@base", 6, 1), ("bob@base", 6, 0)]
    ada, _, bob, *_ = client.traces(found.id)
    assert [turn["role"] for turn in ada.messages] == ["assistant", "tool", "assistant"]
    assert [turn["role"] for turn in bob.messages] == ["assistant", "user", "assistant"]
    assert (ada.answer, ada.turns, bob.answer) == ("10", 2, "0")
    assert server.asked("ada")[0]["tools"][0]["function"]["name"] == "tool_add"
    stored = client.trajectory(ada.trajectory)
    assert (stored.source, stored.archetype, stored.total_reward) == ("trace", "ada", 1)
    assert stored.scenario_id == client.trajectory(bob.trajectory).scenario_id
    assert (stored.steps[1].action.action_type, stored.steps[1].action.result) == ("tool_add", "10")
    client.delete_trace_set(found.id)
    assert client.trajectories().total == 12


def test_a_trace_ends_after_eight_turns_and_hears_of_its_mistakes(client, server, trace):
    server.players |= {"ada": lambda _: calling("tool_add", '{"a": '), "bob": lambda _: calling("tool_add", {"a": "x"})}
    ada, bob = client.traces(trace(samples=1, limit=1).id)
    assert (ada.turns, ada.completed, ada.reward, len(server.asked("ada"))) == (8, False, 0, 8)
    assert "not a JSON object" in ada.messages[1]["content"]
    assert "valid integer" in bob.messages[1]["content"]
    assert not client.trajectory(bob.trajectory).steps[1].action.success


def test_without_markers_any_reply_is_final(client, trace):
    (bob,) = client.traces(trace(["bob"], samples=1, limit=1, markers=[]).id)
    assert (bob.turns, bob.completed, bob.answer) == (1, True, "Let me think.")


def test_the_judge_is_weighed_with_other_rewards_and_its_failure_is_no_zero(client, server, trace):
    server.players |= {"bob": lambda _: "Final answer: good", "wise": lambda _: "No."}
    found = trace(limit=1, judge_model="wise", reward_weights=[0.5, 2])
    assert (found.played, found.scored) == (4, 0)
    assert "could not be used" in found.problems[0]
    server.players["wise"] = fair_judge
    found = client.run_trace_set(found.id)
    ada, _, bob, _ = client.traces(found.id)
    assert (ada.reward, bob.reward, bob.rewards) == (pytest.approx(0.7), 1.8, {"exact": 0, "judge": 0.9})
    assert (bob.explanation, found.problems) == ("It said Final answer: good", [])
    assert client.trajectory(bob.trajectory).total_reward == 1.8
    assert len(server.asked("bob")) == 2


def test_a_reward_that_raises_costs_only_that_trace(client, trace, shared_home):
    reward = """
def reward_ratio(completions, source, turns):
    assert set(source) == {"book"} and set(turns) == {2}
    return [100 / int(completion[0]["content"]) for completion in completions]
"""
    plug_in(shared_home, ADDER + reward)
    ada, bob = client.traces(trace(samples=1, limit=1, rewards=["reward_ratio"]).id)
    assert (ada.reward, bob.reward) == (10, None)
    assert "ZeroDivisionError" in bob.explanation


def test_a_failed_trace_spoils_no_other_and_is_played_again(client, server, trace):
    server.players["bob"] = lambda _: Refusal(400, "Not today.")
    found = trace()
    assert (found.status, found.scored, found.failed, client.trajectories().total) == ("completed", 6, 6, 6)
    assert "Not today." in found.problems[0]
    assert "6 failed traces left out" in client.export_traces(found.id, io.BytesIO()).warnings[0]
    server.players["bob"] = hasty
    found = client.run_trace_set(found.id)
    assert (found.scored, found.failed, client.trajectories().total, len(server.asked("ada"))) == (12, 0, 12, 12)


def test_cancelling_keeps_what_is_done_and_resuming_does_the_rest(client, server, trace):
    client.update_settings(max_batch_size=1)
    cancel = Cancel()
    server.players["bob"] = lambda _: cancel.cancel() or [HANG]
    found = trace(cancel=cancel)
    assert (found.status, found.played, found.failed, client.trajectories().total) == ("stopped", 2, 0, 2)
    server.players["bob"] = hasty
    found = client.run_trace_set(found.id)
    assert (found.status, found.scored, client.trajectories(state="scored").total) == ("completed", 12, 12)
    assert len(server.asked("ada")) == 12


def test_the_csv_is_npcpys_and_reads_back_as_pairs(client, trace, tmp_path):
    made = client.export_traces(trace(samples=1).id, out := tmp_path / "traces.csv")
    with out.open(encoding="utf-8-sig", newline="") as file:
        first = next(csv.DictReader(file))
    assert ast.literal_eval(first.pop("task_metadata")) == {"answer": "10", "source": "book"}
    assert first == {
        "agent_name": "ada",
        "task_prompt": "Add 0 and 10",
        "final_output": "Final answer: 10",
        "total_iterations": "2",
        "completed": "True",
        "reward": "1.0",
    }
    assert (made.rows, client.inspect_data(out).dialect) == (6, "npcpy traces")
    assert client.export_data(out, io.BytesIO(), kind="preference").rows == 3


def test_conversations_are_tasks_with_their_last_reply_as_the_response(client, trace, tmp_path):
    turns = [{"role": "user", "content": "Add 1 and 2"}, {"role": "assistant", "content": "3"}]
    (data := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns}))
    assert [one.reward for one in client.traces(trace(data=data, samples=1).id)] == [1, 0]


def test_pairs_stay_within_a_task_and_train_a_version(client, trace, tiny_base):
    client.add_archetype("pupil", base=tiny_base, quantization="none")
    made = client.train_on_traces(trace().id, "pupil", max_steps=1, num_samples=0, max_length=2000)
    pairs = client.inspect_data(made.dataset).preview
    assert (made.pairs, len(pairs)) == (3, 3)
    for pair in pairs:
        (asked,) = pair["prompt"]
        assert pair["chosen"][-1]["content"] == f"Final answer: {int(asked['content'].split()[1]) + 10}"
        assert pair["rejected"][-1]["content"].endswith(" 0")
    run = client.wait_for_run(made.run.run)
    assert (run.status, run.recipe.method, run.version) == ("completed", "dpo", "v1.0.0")


def test_a_local_model_samples_differently_but_repeatably(client, trace, tiny_base):
    client.add_archetype("pupil", base=tiny_base, quantization="none")
    options = {"limit": 1, "max_turns": 2, "max_tokens": 6, "temperature": 1, "seed": 1}
    first, second = ([one.messages for one in client.traces(trace(["pupil"], **options).id)] for _ in range(2))
    assert first == second
    assert first[0] != first[1]
    assert len(first[0]) == 3


def test_equal_rewards_give_no_pair(client, trace):
    with pytest.raises(InvalidInputError, match="gives no pair"):
        client.train_on_traces(trace(["ada"]).id, "ada")


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"max_turns": 9}, "less than or equal to 8"),
        ({"rewards": ["exat"]}, "Did you mean 'exact'"),
        ({"rewards": ["judge"]}, "needs a model"),
        ({"tools": ["add"]}, "Did you mean 'tool_add'"),
        ({"targets": ["ada", "ada@base"]}, "named twice"),
        ({"targets": ["eve"]}, "eve"),
    ],
)
def test_mistakes_are_refused_before_anything_is_played(client, server, trace, options, why):
    with pytest.raises(GreenroomError, match=why):
        trace(**options)
    assert client.trace_sets() == server.asked("ada") == []
