"""Engines in the test's own process, stopped at exact places."""

import threading

import pytest

from greenroom.core.app import Engine
from greenroom.core.common.errors import CancelledError
from greenroom.core.common.home import Home
from greenroom.core.common.operation import OperationContext
from greenroom.core.schema.archetypes import Benchmark
from greenroom.core.schema.automation import STEPS, AutomationSettings
from greenroom.core.schema.evaluation import NewSuite
from greenroom.core.schema.releases import PinRequest
from greenroom.core.schema.trajectories import NewTrajectory
from greenroom.core.services.automation import status as loop_status
from greenroom.core.services.automation.service import MOST_CRASHES, Automation
from greenroom.core.services.automation.training_plan import choose_passes, choose_start
from greenroom.core.training.queue import JobQueue
from tests.support.automation import QUICK, held_out, trajectories
from tests.support.aux_models import talk
from tests.support.driver import EngineDriver
from tests.support.engines import eventually
from tests.support.models import make_adapter
from tests.support.runs import at_step


class Theatre:
    def __init__(self, folder, base):
        self._home = Home.find(folder / "home")
        self.engine = engine = Engine(self._home)
        driver = EngineDriver(engine, base)
        driver.set(device="cpu")
        driver.add("ada")
        engine.suites.add("ada", NewSuite(name="letters", dataset=driver.dataset(held_out(folder))), OperationContext())
        for fields in trajectories():
            engine.store.trajectories.add(NewTrajectory(archetype="ada", **fields))
        engine.automation.configure("ada", QUICK)

    def restart(self):
        self.engine.close()
        self.engine = Engine(self._home)

    def wait(self):
        return self.engine.automation.wait(self.engine.store.cycles.latest("ada").cycle, OperationContext())

    def trail(self):
        return [entry.action for entry in self.engine.releases.history("ada")]


@pytest.fixture
def theatre(tmp_path, tiny_base):
    theatre = Theatre(tmp_path, tiny_base)
    yield theatre
    theatre.engine.close()


def test_stopped_before_and_after_every_record_it_does_nothing_twice(theatre, monkeypatch):
    record, submit, places, stopped = Automation._record, JobQueue.submit, [], threading.Semaphore(0)

    def stop(automation, place):
        automation._closed = True
        places.append(place)
        stopped.release()

    def dying_record(automation, cycle, outcome):
        if (cycle.next_step, "before") not in places:
            return stop(automation, (cycle.next_step, "before"))
        record(automation, cycle, outcome)
        return stop(automation, (cycle.next_step, "after"))

    def dying_submit(jobs, request, *, automatic):
        submit(jobs, request, automatic=automatic)
        eventually(lambda: theatre.engine.jobs is jobs)
        stop(theatre.engine.automation, "submitted")
        next(iter(theatre.engine.automation._workers.values())).task.stop.wait()
        raise CancelledError("Stopped.")

    monkeypatch.setattr(Automation, "_record", dying_record)
    monkeypatch.setattr(JobQueue, "submit", dying_submit)
    at_step(
        monkeypatch,
        20,
        lambda: (stop(theatre.engine.automation, "training"), theatre.engine.jobs._job.halt("interrupted")),
    )
    theatre.engine.automation.begin("ada")
    while ("deploy", "after") not in places:
        assert stopped.acquire(timeout=180), places
        theatre.restart()
    assert {*places} == {"submitted", "training", *((step, side) for step in STEPS for side in ("before", "after"))}
    cycle, store = theatre.wait(), theatre.engine.store
    assert (cycle.status, [step.name for step in cycle.steps]) == ("deployed", list(STEPS))
    assert (len(store.runs.all()), len(store.versions.of("ada")), len(store.datasets.all())) == (1, 1, 2)
    assert sorted(one.version for one in store.archetypes.benchmarks("ada")) == ["base", "v1.0.0"]
    assert (theatre.trail(), cycle.verdict.comparisons[0].attempt) == (["deploy"], 1)


def test_a_pause_and_a_cancel_outlast_a_restart(theatre, monkeypatch):
    at_step(monkeypatch, 2, lambda: theatre.engine.jobs.pause(1))
    theatre.engine.automation.begin("ada")
    assert theatre.wait().status == "paused"
    theatre.restart()
    theatre.engine.automation._tend()
    assert (theatre.wait().status, theatre.engine.store.runs.get(1).status) == ("paused", "paused")
    assert not theatre.engine.automation.is_working()
    theatre.engine.automation.close()
    theatre.engine.automation.cancel(1)
    theatre.restart()
    assert (theatre.wait().status, theatre.engine.store.runs.get(1).status) == ("cancelled", "cancelled")


def test_a_cycle_that_keeps_taking_the_engine_down_is_given_up(theatre):
    theatre.engine.automation.close()
    cycles = theatre.engine.store.cycles
    number = cycles.add("ada", trigger="interval").cycle
    for _ in range(MOST_CRASHES):
        cycles.count_try(number, 0)
    theatre.restart()
    assert (theatre.wait().status, theatre.engine.store.runs.all()) == ("failed", [])


def test_a_silent_run_is_stuck_and_a_pin_holds_the_version_that_passes(theatre, monkeypatch):
    engine, hung, freed = theatre.engine, threading.Event(), threading.Event()
    at_step(monkeypatch, 3, lambda: (hung.set(), freed.wait()))
    monkeypatch.setattr(loop_status, "STUCK_SECONDS", 0)
    monkeypatch.setattr(loop_status, "STUCK_STEPS", 0)
    engine.releases.pin("ada", PinRequest(pinned=True))
    engine.automation.begin("ada")
    eventually(hung.is_set)
    (found,) = loop_status.pipeline_status(engine.store, engine.automation, engine.backends, "ada")
    working = engine.automation.is_working()
    freed.set()
    assert working
    assert (found.stage, found.jobs[0].step, found.jobs[0].stuck, found.health[-1].ok) == ("train", 3, True, False)
    cycle = theatre.wait()
    assert (cycle.status, cycle.verdict.outcome, theatre.trail()) == ("held", "passed", ["pin"])


@pytest.mark.parametrize(("method", "kind"), [("dpo", "preference"), ("grpo", "scored")])
def test_other_methods_get_data_of_their_kind_from_the_newest(theatre, method, kind):
    engine = theatre.engine
    for number in range(8):
        fields = {"messages": talk("ab"[number % 2], f"new {number // 2}"), "scenario_id": f"new {number // 2}"}
        engine.store.trajectories.add(NewTrajectory(archetype="ada", total_reward=number % 2, **fields))
    recipe = {"max_steps": 1, "num_samples": 0}
    engine.automation.configure("ada", {"method": method, "max_examples": 8, "recipe": recipe})
    engine.automation.begin("ada")
    cycle = theatre.wait()
    assert (cycle.status, engine.library.open(cycle.dataset, {}, OperationContext()).kind) == ("refused", kind), (
        cycle.reason
    )
    assert (engine.store.cycles.counts("ada").used, engine.automation.steps.readiness("ada").trajectories) == (
        8,
        0,
    )


def test_selection_continues_the_best_version_that_was_not_rolled_back(driver, tiny_base, tmp_path):
    store, settings = driver.engine.store, AutomationSettings()
    driver.add("ada")
    assert choose_start(store, "ada", 5000, settings, set()) == ("base", "The first version starts from the base.")
    data = driver.dataset(held_out(tmp_path))
    driver.engine.suites.add("ada", NewSuite(name="held-out", dataset=data), OperationContext())
    about = {"archetype": "ada", "metric": "exact", "n": 9, "interval": (0, 1), "dataset": data, "dataset_name": ""}
    store.archetypes.add_benchmark(Benchmark(version="base", score=0.3, map={}, time=0, **about))
    for score in (0.5, 0.9, 0.1):
        made = store.versions.add("ada", make_adapter(tiny_base, tmp_path / "adapter"), "x", base=str(tiny_base))
        store.archetypes.add_benchmark(Benchmark(version=made.version, score=score, map={}, time=0, **about))
    cases = [(999, set()), (1000, set()), (1000, {"v1.0.1"}), (1000, {"v1.0.0", "v1.0.1"})]
    starts = [choose_start(store, "ada", count, settings, barred)[0] for count, barred in cases]
    assert starts == ["base", "v1.0.1", "v1.0.0", "base"]
    assert choose_start(store, "ada", 1000, AutomationSettings(recipe={"launcher": "tinker"}), set())[0] == "base"

    # Neither a score that it alone has, nor one on items that it was trained on, makes a version the one to continue.
    store.archetypes.add_benchmark(Benchmark(version="v1.0.2", score=9, map={}, time=1, **about | {"metric": "loss"}))
    assert store.archetypes.get("ada").best_version == "v1.0.1"
    store.archetypes.add_benchmark(Benchmark(version="v1.0.2", score=1, overlap=9, map={}, time=2, **about))
    assert choose_start(store, "ada", 1000, settings, set())[0] == "v1.0.1"


def test_few_rows_get_more_passes_unless_the_recipe_says():
    passes = [choose_passes(AutomationSettings(), rows)[0].get("num_train_epochs") for rows in (5, 100, 2000)]
    assert passes == [10, 8, None]
    assert choose_passes(AutomationSettings(recipe={"max_steps": 5}), 5) == ({}, "")
