"""Nothing is removed while something else needs it."""

import threading

import pytest

from greenroom.core.client import Cancel, ConflictError
from greenroom.core.rollouts.environments.registry import list_environments, make_environment
from greenroom.core.schema.archetypes import Archetype
from greenroom.core.schema.automation import AutomationSettings
from greenroom.core.schema.environments import CHARACTER_OPTIONS
from greenroom.core.schema.evaluation import Suite
from greenroom.core.schema.recipe import Recipe
from tests.support.aux_models import fair_judge, hasty, playing, sums, talk
from tests.support.engines import eventually
from tests.support.servers import HANG, Refusal

JUDGED = {"method": "grpo", "rewards": ["judge"], "judge_model": "Wise@1.0.0"}
QUESTIONED = {"method": "grpo", "environment": "deduction", "environment_options": {"investigator": "wise@v1.0.0"}}


@pytest.fixture
def server(client):
    with playing(client, ada=hasty, bob=hasty, wise=fair_judge) as server:
        yield server


@pytest.fixture
def archetypes(store):
    for name in ("ada", "wise"):
        store.archetypes.save(Archetype(name=name, system_prompt="", base="b", quantization="none", created_at=1))


def refused(remove, what, user):
    with pytest.raises(ConflictError, match=f"is in use.*{user}"):
        remove(what)


def add_run(store, status, **keys):
    fields = {"dataset": "d", "dataset_name": "d", "map": {}, "base": "b", "quantization": "none", "system_prompt": ""}
    return store.runs.update(store.runs.add(archetype="ada", recipe=Recipe.parse(keys), **fields).run, status=status)


def add_suite(store, name, **options):
    fields = {"metric": "episodes", "dataset_name": name, "items": 1, "created_at": 1}
    store.suites.save(Suite(archetype="ada", name=name, options=options, **fields))


def users_of(store, kind, name):
    try:
        store.in_use.require_unused(kind, name)
    except ConflictError as error:
        return str(error)
    return ""


def test_a_suites_judge_stays_until_the_suite_has_gone(client, server, tmp_path):
    client.add_suite("ada", "tone", sums(tmp_path), judge_model="wise")
    refused(client.remove_archetype, "wise", "judges for ada, in the suite tone")
    assert client.archetype("wise")
    client.remove_suite("ada", "tone")
    client.remove_archetype("wise")


def test_an_unfinished_trace_set_keeps_its_tasks_its_players_and_its_judge(client, server, tmp_path):
    data = client.add_dataset(sums(tmp_path))
    made = client.new_trace_set(data, ["ada"], samples=2, judge_model="wise", rubric_of="bob")
    refused(client.remove_dataset, data, f"Trace set {made.id}")
    for name in ("ada", "bob", "wise"):
        refused(client.remove_archetype, name, f"Trace set {made.id}")
    assert client.run_trace_set(made.id).scored == 6
    client.remove_archetype("wise")


def test_a_completed_set_can_still_retry_its_failed_traces_once_its_tasks_are_removed(client, server, tmp_path):
    data = client.add_dataset(sums(tmp_path, 2))
    server.script.append(Refusal(400, "no"))
    made = client.run_trace_set(client.new_trace_set(data, ["ada"], samples=1).id)
    assert (made.status, made.failed) == ("completed", 1)
    client.remove_dataset(data)
    assert client.run_trace_set(made.id).played == 2


def test_an_unfinished_batch_keeps_whom_it_asks(client, server, tmp_path):
    made = client.new_batch(sums(tmp_path), ["ada", "bob"])
    refused(client.remove_archetype, "bob", f"Batch {made.id}")
    client.run_batch(made.id)
    client.remove_archetype("bob")


def test_a_judge_at_work_stays_and_so_does_the_judged(client, server, tmp_path):
    for answer in ("good", "bad"):
        client.add_trajectory("ada", messages=talk(answer, str(tmp_path)))
    server.script.append([HANG])
    cancel = Cancel()
    judging = threading.Thread(target=client.judge, args=("ada", "wise"), kwargs={"cancel": cancel})
    judging.start()
    try:
        eventually(lambda: server.asked("wise"))
        for name in ("ada", "wise"):
            refused(client.remove_archetype, name, "wise is judging the trajectories of ada")
    finally:
        cancel.cancel()
        judging.join()
    client.remove_archetype("wise")


def test_automation_that_is_on_keeps_its_last_suite(client, server, tmp_path):
    client.add_suite("ada", "one", sums(tmp_path))
    client.add_suite("ada", "two", sums(tmp_path, 4))
    client.configure_pipeline("ada", enabled=True)
    client.wait_for_cycle(eventually(lambda: client.cycles("ada"))[0].cycle)
    client.remove_suite("ada", "one")
    refused(lambda suite: client.remove_suite("ada", suite), "two", "The automation of ada")


@pytest.mark.parametrize("status", ["queued", "training", "paused", "interrupted", "failed"])
@pytest.mark.parametrize("keys", [JUDGED, QUESTIONED, {"stages": [{"method": "sft"}, JUDGED]}])
def test_a_run_that_can_go_on_keeps_its_judge_and_its_characters(store, archetypes, status, keys):
    run = add_run(store, status, **keys).run
    assert f"Run {run} is {status}" in users_of(store, "archetype", "wise")
    assert f"Run {run} is {status}" in users_of(store, "version", "wise@v1.0.0")
    assert not users_of(store, "version", "wise@v1.0.1")
    assert bool(users_of(store, "archetype", "ada")) == (status != "failed")
    store.runs.update(run, status="cancelled")
    assert not users_of(store, "archetype", "wise")


def test_a_failed_run_of_a_removed_archetype_keeps_nothing(store, archetypes):
    add_run(store, "failed", **JUDGED)
    store.archetypes.remove("ada")
    assert not users_of(store, "archetype", "wise")


@pytest.mark.parametrize("settings", [{"judge_model": "wise@v1.0.0"}, {"recipe": {"stages": [QUESTIONED]}}])
def test_automation_keeps_the_models_that_it_names(store, archetypes, settings):
    store.cycles.save_settings("ada", AutomationSettings(**settings))
    assert "for ada, in its automation" in users_of(store, "archetype", "wise")
    assert "for ada, in its automation" in users_of(store, "version", "wise@v1.0.0")


def test_a_cycle_keeps_its_data_its_versions_and_its_suites(store, archetypes):
    add_suite(store, "game", environment="market")
    cycle = store.cycles.add("ada", trigger="manual", dataset="d", version="v1.0.2", recipe={"start_from": "v1.0.1"})
    needed = [("dataset", "d"), ("version", "ada@v1.0.1"), ("version", "ada@v1.0.2"), ("suite", "ada/game")]
    assert all(f"Cycle {cycle.cycle}" in users_of(store, *thing) for thing in needed)
    store.cycles.update(cycle.cycle, status="held")
    assert not any(users_of(store, *thing) for thing in needed)


def test_what_goes_with_an_archetype_does_not_keep_it_and_many_users_are_counted(store, archetypes):
    store.cycles.save_settings("ada", AutomationSettings(judge_model="ada@base"))
    for number in range(7):
        add_suite(store, f"s{number}", environment="deduction", environment_options={"judge": "wise"})
    assert not users_of(store, "archetype", "ada")
    assert users_of(store, "archetype", "wise").endswith("in the suite s4. Remove that first. It has 2 more users.")


def test_every_option_that_names_a_character_is_known(store):
    listed = {
        one.name: [o.name for o in one.options if "archetype" in o.description]
        for one in list_environments(store.plugins)
    }
    assert {name: tuple(options) for name, options in listed.items() if options} == CHARACTER_OPTIONS
    for name, options in CHARACTER_OPTIONS.items():
        environment = make_environment(name, {option: option for option in options}, store.plugins)
        assert {demand.model for demand in environment.demands(environment.tasks(1, 0)[0])} == set(options)
