import pytest

from greenroom.core.client import Cancel
from tests.support.aux_models import document, fair_judge, hasty, playing, talk
from tests.support.servers import HANG, saying

HOUR = 3_600_000


@pytest.fixture
def server(client):
    with playing(client, ada=hasty, wise=fair_judge) as server:
        yield server


@pytest.fixture
def record(client, server, tmp_path):
    """With a question of the test's own, since verdicts are cached."""

    def add(name, scenario=None, **fields):
        messages = talk(name, str(tmp_path))
        client.add_trajectory("ada", trajectory_id=name, scenario_id=scenario, messages=messages, **fields)

    return add


def test_groups_are_scored_and_the_lone_one_is_not(client, server, record):
    client.edit_archetype("ada", rubric={"goal": "Make money."})
    record("good", "a", final_pnl=12.5)
    record("bad", "a")
    record("lone", "b")
    plan = client.plan_judging("ada", "wise")
    assert (plan.trajectories, plan.groups, plan.alone, plan.calls) == (3, 2, 1, 1)
    done = client.judge("ada", "wise")
    assert [(one.trajectory_id, one.score) for one in done.verdicts] == [("lone", None), ("good", 0.9), ("bad", 0.1)]
    assert (done.scored, done.unscored, done.stopped) == (2, 1, False)
    assert client.verdicts("ada") == done.verdicts[1:]
    assert client.trajectory("good").ai_judge_reasoning == "It said good"
    assert client.trajectory("lone").ai_judge_reward is None
    (body,) = server.asked("wise")
    assert "Make money." in body["messages"][0]["content"]
    assert "12.5" in body["messages"][1]["content"]


def test_a_latecomer_is_compared_with_those_already_judged(client, server, record):
    record("bad 1", "a")
    record("bad 2", "a")
    client.judge("ada", "wise")
    record("good", "a")
    assert [one.trajectory_id for one in client.judge("ada", "wise").verdicts] == ["good"]
    assert len(document(server.asked("wise")[-1]["messages"])["trajectories"]) == 3
    assert client.judge("ada", "wise").trajectories == 0
    assert client.judge("ada", "wise", again=True).scored == 3


def test_one_window_can_be_judged_alone(client, record):
    for number in range(4):
        record(f"try {number}", start_time=number // 2 * HOUR)
    done = client.judge("ada", "wise", window="1970-01-01T01:00")
    assert {(one.trajectory_id, one.group) for one in done.verdicts} == {
        (f"try {n}", "1970-01-01T01:00") for n in (2, 3)
    }
    assert client.plan_judging("ada", "wise").trajectories == 2


def test_a_failure_spoils_no_other_group_and_a_cancel_keeps_what_is_scored(client, server, record):
    client.update_settings(max_batch_size=1)
    for number in range(6):
        record(f"good {number}", f"scenario {number // 2}")
    server.script += [saying("No."), saying("Still no.")]
    cancel = Cancel()

    def judge_then_hang(messages):
        if len(server.asked("wise")) == 3:
            return fair_judge(messages)
        cancel.cancel()
        return [HANG]

    server.players["wise"] = judge_then_hang
    done = client.judge("ada", "wise", cancel=cancel)
    assert (done.scored, done.unscored, done.stopped) == (2, 2, True)
    server.players["wise"] = fair_judge
    assert client.judge("ada", "wise").scored == 4


def test_a_judge_that_never_answers_in_form_is_given_up(client, server, record):
    client.update_settings(max_batch_size=1)
    server.players["wise"] = lambda _: "No."
    for number in range(24):
        record(f"try {number}", f"scenario {number // 2}")
    done = client.judge("ada", "wise")
    assert (done.unscored, done.stopped, len(server.asked("wise"))) == (20, True, 20)
    assert "10 groups in a row" in done.warnings[-1]
