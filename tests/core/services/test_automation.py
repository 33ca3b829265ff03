import pytest

from greenroom.core.client import Client, ConflictError, InvalidInputError, NotFoundError
from greenroom.core.common.windows import HOUR, now_ms
from greenroom.core.schema.automation import STEPS
from tests.support.automation import QUICK, prepare, trajectories
from tests.support.aux_models import fair_judge, hasty, playing, talk
from tests.support.engines import eventually, kill_engine

ENDLESS = {"max_steps": 10**6, "num_samples": 0, "validation_split": 0}


def go_round(client, name="ada", **options):
    return client.wait_for_cycle(client.start_cycle(name, **options).cycle)


def ended(client, name="ada"):
    return eventually(lambda: [cycle for cycle in client.cycles(name, limit=1) if cycle.ended], 180)[0]


def step(cycle, name):
    return cycle.steps[STEPS.index(name)]


def test_unattended_a_better_version_is_deployed_and_one_from_shuffled_labels_is_refused(client, tiny_base, tmp_path):
    prepare(client, tiny_base, tmp_path)
    leak = client.add_trajectory(
        "ada", messages=[{"role": "system", "content": "Hi."}, *talk("A", "90  AAAA")], total_reward=1
    )
    client.add_trajectory("ada", messages=talk("wrong", "30 aaaa"), total_reward=0)
    assert client.cycles("ada") == []
    client.configure_pipeline("ada", enabled=True)
    first = ended(client)
    assert (first.status, first.trigger, first.version) == ("deployed", "interval", "v1.0.0"), first.reason
    assert [one.name for one in first.steps] == list(STEPS)
    (scores,) = first.verdict.comparisons
    assert (scores.against_score, scores.score >= 0.9, first.verdict.warnings) == (0, True, [])
    reply = client.chat("ada", "97 mmmm", temperature=0, max_tokens=4)
    assert (reply.version, reply.text) == ("v1.0.0", "M")
    assert step(first, "select").warnings == [
        "Left out: 1 with a score under 0.7.",
        "Left out: 1 with a prompt that is in a suite.",
    ]
    assert not client.trajectory(leak.trajectory_id).used_in_training
    found = client.pipeline("ada")
    assert (found.stage, found.data.used, found.readiness.trajectories) == ("serve", 48, 0)
    assert found.next_cycle_at == first.finished_at + 24 * 3600
    assert go_round(client).status == "not_ready"

    client.remove_trajectories(archetype="ada")
    for fields in trajectories(shuffled=True):
        client.add_trajectory("ada", **fields)
    client.configure_pipeline("ada", interval_hours=0.001)
    (second,) = eventually(lambda: [one for one in client.cycles("ada") if one.ended and one.version == "v1.0.1"], 180)
    assert (second.status, second.trigger, second.verdict.outcome) == ("refused", "interval", "failed")
    assert (second.steps[-1].name, client.archetype("ada").live_version) == ("gate", "v1.0.0")


def test_a_first_version_from_shuffled_labels_is_refused_though_it_beats_the_base(client, tiny_base, tmp_path):
    prepare(client, tiny_base, tmp_path)
    client.remove_trajectories(archetype="ada")
    for fields in trajectories(shuffled=True):
        client.add_trajectory("ada", **fields)
    client.edit_gate("ada", confidence=0.6)
    cycle = go_round(client)
    (scores,) = cycle.verdict.comparisons
    assert scores.against_score == 0 < scores.interval[0]
    assert (cycle.status, client.archetype("ada").live_version) == ("refused", "base")
    assert "better than guessing" in cycle.verdict.reason
    by_hand = client.deploy("ada@v1.0.0")
    assert not by_hand.deployed and "better than guessing" in by_hand.reason


def test_readiness_gives_its_reasons_and_a_forced_first_version_is_still_gated(client, tiny_base):
    client.add_archetype("ada", base=tiny_base, system_prompt="", quantization="none")
    found = client.pipeline("ada")
    assert (found.settings.enabled, found.next_cycle_at, found.readiness.quality) == (False, None, None)
    assert [one.ok for one in found.readiness.conditions] == [False] * 4
    assert "even when forced" in go_round(client, force=True).reason
    acts = {"step_number": 0, "llm_calls": [{"user_prompt": "Go", "response": " "}], "action": {"action_type": "BUY"}}
    client.add_trajectory("ada", steps=[acts], total_reward=1, start_time=now_ms() - 48 * HOUR)
    client.add_trajectory("ada", messages=talk("yes"), total_reward=1)
    client.add_trajectory("ada", messages=talk("unscored"), start_time=0)
    client.add_trajectory("ada", messages=talk("private"), total_reward=1, is_training_data=False)
    found = client.pipeline("ada")
    assert (found.readiness.trajectories, found.readiness.groups, found.readiness.quality) == (2, 2, 5 / 7)
    assert "1 with empty text, 1 with an action with no result" in found.readiness.unmet
    assert found.data.model_dump() == {"total": 4, "scored": 3, "used": 0, "last_day": 2, "last_week": 3}
    assert {one.name: one.ok for one in found.health}.items() >= {("Database", True), ("Runs", True)}

    client.configure_pipeline("ada", min_trajectories=2, min_groups=2, min_quality=0.7, recipe={"max_steps": 1})
    waiting = go_round(client)
    assert (waiting.status, waiting.run) == ("not_ready", None)
    assert waiting.reason.startswith("Not ready. It has no suite")
    forced = go_round(client, force=True)
    assert (forced.status, forced.version, forced.verdict.outcome) == ("refused", "v1.0.0", "not_shown")
    assert client.archetype("ada").live_version == "base"


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"intervall_hours": 1}, "Did you mean 'interval_hours'"),
        ({"interval_hours": 0}, "interval_hours"),
        ({"recipe": {"lerning_rate": 1}}, "learning_rate"),
        ({"recipe": {"start_from": "live"}}, "continue_from"),
        ({"method": "dpo", "recipe": {"beta": 0}}, "beta of 0"),
        ({"strategy": "test"}, "needs callers"),
        ({"judge_model": "nobody"}, "no archetype"),
    ],
)
def test_a_bad_setting_is_refused_at_once(client, tiny_base, changes, complaint):
    client.add_archetype("ada", base=tiny_base)
    with pytest.raises((InvalidInputError, NotFoundError), match=complaint):
        client.configure_pipeline("ada", enabled=True, **changes)
    assert not client.pipeline("ada").settings.enabled


def test_a_cycle_judges_closed_windows_and_fills_in_those_that_came_after_their_outcomes(client, tmp_path):
    market = f"m-{tmp_path.name}"
    with playing(client, ada=hasty, wise=fair_judge) as server:
        client.apply_outcomes({"archetype": "ada", "predictions": [{"marketId": market, "outcome": "YES"}]})
        client.apply_outcomes({"archetype": "ada", "predictions": [{"marketId": market}]})
        bet = {"step_number": 0, "action": {"action_type": "BET", "parameters": {"marketId": market, "side": "NO"}}}
        client.add_trajectory("ada", trajectory_id="late", steps=[bet])
        for name, start in {"good": 0, "bad": 1, "good now": now_ms() + HOUR, "bad now": now_ms() + HOUR}.items():
            client.add_trajectory("ada", trajectory_id=name, messages=talk(name, market), start_time=start)
        client.add_trajectory("ada", trajectory_id="open", messages=talk("good", market), start_time=now_ms() + HOUR)
        client.configure_pipeline("ada", judge_model="wise")
        cycle = go_round(client)
        assert step(cycle, "backfill").reason == "Outcomes gave a reward to 1 step in 1 trajectory."
        assert client.trajectory("late").total_reward == -1
        assert {one.trajectory_id: one.score for one in client.verdicts("ada")} == {"good": 0.9, "bad": 0.1}
        assert (go_round(client).status, len(server.asked("wise"))) == ("not_ready", 1)
        assert {one.name: one.ok for one in client.pipeline("ada").health}["Backend far"]


def test_a_pause_is_respected_and_either_cancel_ends_the_cycle(client, tiny_base, tmp_path):
    prepare(client, tiny_base, tmp_path, recipe=ENDLESS)
    number = client.start_cycle("ada").cycle
    (job,) = eventually(lambda: [job for job in client.pipeline("ada").jobs if job.step])
    assert (job.automatic, job.stuck, client.start_cycle("ada").cycle) == (True, False, number)
    client.pause_run(job.run)
    assert client.wait_for_cycle(number).status == "paused"
    assert (client.start_cycle("ada").status, client.run(job.run).active) == ("running", True)
    client.pause_run(job.run)
    assert client.wait_for_cycle(number).status == "paused"
    client.cancel_run(job.run)
    assert ended(client).reason == f"Run {job.run} was cancelled."

    number = client.start_cycle("ada").cycle
    run = eventually(lambda: client.cycle(number).run)
    client.cancel_cycle(number)
    assert (client.wait_for_cycle(number).status, client.run(run).status) == ("cancelled", "cancelled")
    assert client.pipeline("ada").readiness.trajectories == 48
    with pytest.raises(ConflictError, match="has ended"):
        client.cancel_cycle(number)


@pytest.mark.slow
def test_a_killed_engine_resumes_its_run_and_stays_up_for_the_cycle_with_no_window(home, tiny_base, tmp_path):
    with Client.connect(transient=True) as client:
        recipe = QUICK["recipe"] | {"max_steps": 60, "save_steps": 5}
        prepare(client, tiny_base, tmp_path, recipe=recipe, strategy="gradual", percent=25)
        client.start_cycle("ada")
        eventually(lambda: any(run.step > 5 for run in client.runs()), 180)
        kill_engine(client, home)
    with Client.connect(transient=True) as client:
        assert client.cycle(1).status == "running"
    eventually(lambda: not (home / "engine.json").exists(), 180)
    assert "Cycle 1 of ada ended. ada@v1.0.0 is in a gradual release" in (home / "logs" / "engine.log").read_text()
    with Client.connect() as client:
        (cycle,), (run,) = client.cycles("ada"), client.runs()
        assert (cycle.status, cycle.run, len(client.archetype("ada").versions)) == ("deployed", run.run, 1)
        assert any("interrupted" in line.text for line in client.run(run.run).log)
        assert client.release("ada").split.percent == 25
