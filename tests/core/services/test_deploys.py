"""Deploys, splits and their record, in an engine of the test's own."""

import json
import shutil
import sqlite3
import time

import pytest

from greenroom.core.app import Engine
from greenroom.core.common.errors import CancelledError, DamagedError, InvalidInputError
from greenroom.core.common.home import Home
from greenroom.core.common.operation import OperationContext
from greenroom.core.schema.archetypes import AdapterUpload, DeployRequest
from greenroom.core.schema.evaluation import Verdict
from greenroom.core.schema.releases import PinRequest
from greenroom.core.schema.trajectories import NewTrajectory
from greenroom.core.store.database import MIGRATIONS, Database
from tests.support.driver import EngineDriver
from tests.support.engines import eventually
from tests.support.splits import callers_on


def add_version(driver, folder):
    config = json.loads((folder / "adapter_config.json").read_text())
    upload = AdapterUpload(config=config, weights=driver.upload(folder / "adapter_model.safetensors"))
    return driver.engine.archetypes.add_version("ada", upload, driver.engine.releases.deploy_if_first)


@pytest.fixture
def ada(driver, three_adapters):
    """v1.0.0 is live, and v1.0.1 and v1.0.2 wait."""
    driver.add("ada")
    return [add_version(driver, folder) for folder in three_adapters]


@pytest.fixture
def deploy(engine, ada):
    def deploy(version, automatic=False, task=None, **fields):
        request = DeployRequest(version=version, **fields)
        return engine.releases.deploy("ada", request, task or OperationContext(), automatic=automatic)

    return deploy


@pytest.fixture
def gate(engine, monkeypatch):
    """Gives the gate's outcome as `says`, lists whom it compared with in `asked`, and calls `meanwhile` once."""

    def gate(name, version, task, automatic):
        live = engine.store.archetypes.get(name).live_version
        gate.asked.append(live)
        meanwhile, gate.meanwhile = gate.meanwhile, lambda: None
        meanwhile()
        reason = f"{gate.says} against {live}."
        return Verdict(archetype=name, version=version, against=live, outcome=gate.says, reason=reason, has_suite=True)

    gate.says, gate.asked, gate.meanwhile = "passed", [], lambda: None
    monkeypatch.setattr(engine.gate, "evaluate", gate)
    return gate


def trail(engine):
    return [(e.action, e.version, e.actor, e.verdict) for e in reversed(engine.releases.history("ada"))]


def test_without_a_suite_a_user_is_warned_and_automation_is_refused(engine, deploy):
    assert not deploy("v1.0.1", automatic=True, force=True).deployed
    assert not deploy("v1.0.1", automatic=True).deployed
    done = deploy("v1.0.1", note="It reads better.")
    assert (done.deployed, done.warnings) == (True, ["Nothing has shown that it is better than v1.0.0."])
    assert deploy("v1.0.1", automatic=True).reason == "It is already live."
    assert trail(engine) == [
        ("deploy", "v1.0.0", "engine", ""),
        ("refuse", "v1.0.1", "automation", "not shown"),
        ("deploy", "v1.0.1", "user", "not shown"),
    ]
    why = engine.releases.describe("ada").why
    assert (why.previous, why.note, "no suite" in why.reason) == ("v1.0.0", "It reads better.", True)


@pytest.mark.parametrize("outcome", ["failed", "not_shown"])
def test_a_refusal_holds_for_every_strategy_until_it_is_forced(engine, deploy, gate, outcome):
    gate.says = outcome
    assert not any(deploy("v1.0.1", strategy=strategy).deployed for strategy in ("immediate", "gradual", "test"))
    assert deploy("v1.0.1", strategy="gradual", force=True).forced
    assert len(gate.asked) == 3
    # Having a share is no way round the gate.
    assert not deploy("v1.0.1", strategy="gradual", percent=50).deployed
    assert not deploy("v1.0.1").deployed
    assert deploy("v1.0.1", strategy="gradual", percent=5).deployed
    assert engine.releases.in_use("ada") == {"v1.0.0", "v1.0.1"}
    assert ("split", "v1.0.1", "user", "forced") in trail(engine)


def test_what_changes_while_the_gate_runs_is_heeded(engine, deploy, gate):
    gate.meanwhile = lambda: engine.releases.rollback("ada", None)
    done = deploy("v1.0.1")
    assert (gate.asked, done.previous, done.reason) == (["v1.0.0", "base"], "base", "passed against base.")
    gate.meanwhile = lambda: engine.releases.pin("ada", PinRequest(pinned=True))
    assert deploy("v1.0.2", automatic=True).reason == "ada@v1.0.1 is pinned."
    task = OperationContext()
    gate.meanwhile = task.stop.set
    with pytest.raises(CancelledError):
        deploy("v1.0.2", task=task)
    assert engine.releases.in_use("ada") == {"v1.0.1"}


def test_automation_leaves_alone_what_the_user_has_decided(engine, deploy, gate):
    releases = engine.releases
    assert deploy("v1.0.1", automatic=True, strategy="gradual").deployed
    deploy("v1.0.1", strategy="gradual", percent=40)
    assert deploy("v1.0.1", automatic=True, strategy="gradual").reason == "It already answers 40% of callers."
    assert "still being tried" in deploy("v1.0.2", automatic=True).reason
    assert releases.rollback("ada", None).version == "v1.0.0"
    assert "rolled back" in deploy("v1.0.1", automatic=True).reason
    assert deploy("v1.0.2", automatic=True).deployed
    releases.rollback("ada", None)
    assert releases.rolled_back("ada") == {"v1.0.1", "v1.0.2"}
    releases.pin("ada", PinRequest(pinned=True))
    assert "rolled back before" in deploy("v1.0.2").warnings[0]
    assert (releases.rolled_back("ada"), releases.is_pinned("ada")) == ({"v1.0.1"}, True)


def test_a_split_ends_by_completing_by_another_deploy_or_by_a_rollback_to_any_version(engine, deploy, driver):
    driver.load("ada")
    deploy("v1.0.1", strategy="test", callers=["qa"])
    assert [driver.chat("ada", user=user).version for user in ("qa", "QA", None)] == ["v1.0.1", "v1.0.0", "v1.0.0"]
    deploy("v1.0.2", strategy="gradual")
    assert [item.version for item in engine.monitor.status().loaded] == ["v1.0.0"]
    assert deploy("v1.0.2", strategy="gradual", percent=100).summary.startswith("ada@v1.0.2 is live.")
    deploy("v1.0.1", strategy="gradual")
    engine.releases.rollback("ada", "base")
    release = engine.releases.describe("ada")
    assert (release.live, release.split, release.rolled_back) == ("base", None, ["v1.0.1", "v1.0.2"])
    assert [entry[0] for entry in trail(engine)[1:]] == [
        *("split", "end", "split", "deploy", "split", "withdraw", "rollback")
    ]


def test_a_caller_keeps_its_side_through_a_widening_and_a_restart(tmp_path, tiny_base, three_adapters):
    def on_candidate():
        return {n for n in range(100) if driver.chat("ada", user=f"user-{n}", max_tokens=1).version == "v1.0.1"}

    def share(percent):
        request = DeployRequest(version="v1.0.1", strategy="gradual", percent=percent)
        return driver.engine.releases.deploy("ada", request, OperationContext())

    driver = EngineDriver(Engine(Home.find(tmp_path / "home")), tiny_base)
    try:
        driver.add("ada", adapter=three_adapters[0])
        add_version(driver, three_adapters[1])
        share(10)
        few = on_candidate()
        driver.engine.close()
        driver = EngineDriver(Engine(Home.find(tmp_path / "home")), tiny_base)
        assert share(10).reason == "It already answers 10% of callers."
        assert on_candidate() == few
        share(50)
        many = on_candidate()
        assert (few < many, 4 <= len(few) <= 18, 38 <= len(many) <= 62) == (True, True, True)
        split = driver.engine.releases.describe("ada").split
        assert (split.candidate.requests, split.live.requests + split.candidate.requests) == (
            2 * len(few) + len(many),
            300,
        )
    finally:
        driver.engine.close()


def test_a_conversation_stays_on_one_side_and_its_thumbs_are_that_sides_rewards(engine, deploy, driver):
    deploy("v1.0.1", strategy="gradual", percent=50)
    conversations, sides = engine.store.conversations, []
    for _ in range(6):
        number = conversations.add("").id
        (side,) = {driver.chat("ada", conversation=number, max_tokens=2).version for _ in range(3)}
        sides.append(side)
        driver.chat("ada@v1.0.1", conversation=number, max_tokens=2)
        turns = conversations.get(number).turns
        conversations.rate(number, turns[1].id, "up" if side == "v1.0.0" else "down")
        # It was asked for by its number, so the split did not choose it.
        conversations.rate(number, turns[-1].id, "up")
    split = engine.releases.describe("ada").split
    assert [(side.requests, side.rewards, side.mean_reward) for side in (split.live, split.candidate)] == [
        (3 * sides.count("v1.0.0"), sides.count("v1.0.0"), 1),
        (3 * sides.count("v1.0.1"), sides.count("v1.0.1"), 0),
    ]


@pytest.mark.parametrize("falls_back", [False, True])
def test_a_candidate_that_fails_is_rolled_back_but_not_for_its_callers_mistakes(
    engine, deploy, driver, ada, falls_back
):
    driver.set(rl_fallback_to_base=falls_back)
    deploy("v1.0.1", strategy="gradual", percent=50)
    split = engine.releases.describe("ada").split
    old, new = (next(callers_on(split, candidate=side)) for side in (False, True))
    hung_up = OperationContext()
    hung_up.stop.set()
    for _ in range(10):
        driver.chat("ada", user=old, max_tokens=1)
        with pytest.raises(InvalidInputError):
            driver.chat("ada", "x" * 3000, user=new)
        with pytest.raises(CancelledError):
            driver.chat("ada", user=new, task=hung_up)
    split = engine.releases.describe("ada").split
    assert (split.live.requests, split.candidate.requests, split.errors_p) == (10, 0, 1)

    (engine.store.versions.folder(ada[1]) / "adapter_model.safetensors").unlink()

    def is_back():
        driver.chat("ada", user=old, max_tokens=1)
        try:
            return driver.chat("ada", user=new, max_tokens=1).version == "v1.0.0"
        except DamagedError:
            return False

    eventually(is_back)
    release = engine.releases.describe("ada")
    assert (release.split, release.rolled_back, trail(engine)[-1]) == (
        *(None, ["v1.0.1"], ("withdraw", "v1.0.1", "engine", "")),
    )
    assert f"It failed {release.last_split.candidate.errors}" in release.last_split.ending
    problems = {used.problem for used in engine.releases.usage("ada").weights} - {None}
    assert problems == ({"base answered on local in place of v1.0.1."} if falls_back else set())


def test_late_rewards_roll_a_candidate_back_but_one_callers_cannot(engine, deploy):
    deploy("v1.0.1", strategy="gradual")
    trajectories = engine.store.trajectories

    def play(rounds, agent):
        for number in rounds:
            for version, reward in (("v1.0.0", 250), ("v1.0.1", -40)):
                step = {"step_number": 0, "llm_calls": [{"model": f"ada@{version}", "user_prompt": "", "response": ""}]}
                new = NewTrajectory(archetype="ada", agent_id=f"{version} {agent(number)}", steps=[step])
                trajectories.add(new)
                trajectories.set_reward(new.trajectory_id, reward)
            engine.releases.describe("ada")

    play(range(20), lambda _: "grumpy")
    split = engine.releases.describe("ada").split
    assert (split.candidate.rewards, split.candidate.mean_reward, split.rewards_p > 0.05) == (20, -40, True)
    play(range(5), str)
    assert "a mean of -40" in eventually(lambda: engine.releases.describe("ada").last_split).ending


def test_usage_is_checked_by_the_hash_of_the_adapter_that_generated(engine, deploy, driver, ada):
    assert engine.releases.usage("ada").verified is None
    driver.chat("ada"), driver.chat("ada@base")
    usage = engine.releases.usage("ada")
    assert usage.verified
    assert [(w.version, w.sha256, w.replies, w.recent) for w in usage.weights] == [
        *(("base", None, 1, 0), ("v1.0.0", ada[0].sha256, 1, 1))
    ]
    driver.load("ada@v1.0.2")
    deploy("v1.0.1")
    assert engine.releases.usage("ada").verified is None
    residents = {resident.role.version: resident for resident in engine.pool.residents("ada")}
    residents["v1.0.1"].adapter = residents["v1.0.2"].adapter
    assert driver.chat("ada").adapter_sha256 == ada[2].sha256
    usage = engine.releases.usage("ada")
    assert (usage.verified, "v1.0.1 do not have its hash" in usage.summary) == (False, True)

    assert deploy("v1.0.2", strategy="gradual", percent=99).deployed
    driver.set(use_rl_model=False)
    assert driver.chat("ada").version == "base"
    assert "in place of v1.0.1. The use_rl_model setting" in engine.releases.usage("ada").summary


def test_only_a_true_first_version_goes_live_by_itself(engine, driver, three_adapters):
    driver.add("ada")
    assert add_version(driver, three_adapters[0]).live
    engine.releases.rollback("ada", None)
    engine.store.database.execute("DELETE FROM versions")
    assert not add_version(driver, three_adapters[1]).live


def test_deployments_from_before_the_audit_trail_show_in_it(tmp_path):
    (old := tmp_path / "old").mkdir()
    for script in sorted(MIGRATIONS.glob("*.sql"))[:7]:
        shutil.copy(script, old)
    home = Home.find(tmp_path / "home")
    home.root.mkdir(exist_ok=True)
    Database(home.root / "greenroom.db", old).close()
    body = {"name": "ada", "system_prompt": "", "base": "b", "quantization": "none", "created_at": 0}
    rows = [
        ("v1.0.0", "deploy", "It is the first version, and is not benchmarked."),
        ("v1.0.1", "deploy", "Forced. It scored 0.0%."),
        ("v1.0.0", "rollback", "Rolled back from v1.0.1."),
    ]
    connection = sqlite3.connect(home.root / "greenroom.db", isolation_level=None)
    connection.execute("INSERT INTO archetypes VALUES ('ada', ?)", [json.dumps(body)])
    connection.executemany("INSERT INTO deployments VALUES (NULL, 'ada', ?, ?, ?, 1)", rows)
    connection.close()
    engine = Engine(home)
    try:
        assert trail(engine) == [
            ("deploy", "v1.0.0", "engine", ""),
            ("deploy", "v1.0.1", "user", "forced"),
            ("rollback", "v1.0.0", "user", ""),
        ]
        release = engine.releases.describe("ada")
        assert (release.live, release.rolled_back, release.why.previous) == ("v1.0.0", ["v1.0.1"], "v1.0.1")
    finally:
        engine.close()


def test_a_gradual_release_that_passed_the_gate_is_completed_in_time(engine, deploy, gate):
    def after(hours, requests):
        """Return what is live once the release has gone on for so long."""
        with engine.store.database.transaction():
            split = engine.store.releases.split("ada")
            split.started_at, split.candidate.requests = time.time() - 3600 * hours, requests
            engine.store.releases.save_split(split)
        engine.releases._settle("ada")
        return engine.store.archetypes.get("ada").live_version

    deploy("v1.0.1", strategy="gradual", force=True)
    assert after(1000, 1000) == "v1.0.0"
    deploy("v1.0.2", strategy="gradual", complete_after_hours=0)
    assert after(1000, 1000) == "v1.0.0"
    assert "goes live after 24 hours" in deploy("v1.0.1", strategy="gradual").reason
    assert after(23, 1000) == after(25, 99) == "v1.0.0"
    assert after(25, 100) == "v1.0.1" and engine.store.releases.split("ada") is None

    deploy("v1.0.2", strategy="gradual", automatic=True, complete_after_hours=1e-6)
    eventually(lambda: engine.store.archetypes.get("ada").live_version == "v1.0.2")
    assert engine.releases.history("ada")[0].actor == "engine"
