"""Quotas and caps, against a server that keeps its own count."""

import contextlib
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from greenroom.core.app import Engine
from greenroom.core.common.errors import CancelledError, ConflictError, InvalidInputError, UnavailableError
from greenroom.core.common.home import Home
from greenroom.core.common.operation import OperationContext
from greenroom.core.rollouts.aux_models import AuxModelClient, CallEstimate
from greenroom.core.rollouts.budget import project
from greenroom.core.rollouts.caps import change_caps
from greenroom.core.schema.archetypes import NewArchetype
from greenroom.core.schema.backends import QUOTA_PRESETS, BackendChanges, NewBackend
from greenroom.core.schema.budget import BudgetKeys, CapReachedError
from greenroom.core.schema.chat import Sampling
from greenroom.core.schema.names import Target
from greenroom.core.schema.recipe import Recipe
from greenroom.core.serving.request import GenerationRequest
from tests.support.engines import eventually
from tests.support.provider import Provider
from tests.support.servers import DONE, DROP, HANG, Refusal, piece


class World:
    """An engine and providers on one clock, which moves only when it is told to."""

    def __init__(self, home, stack):
        self.now, self.home, self._stack = time.time(), home, stack
        self.engine = self.start(home)
        stack.callback(lambda: self.engine.close())

    def start(self, home):
        engine = Engine(Home.find(home))
        engine.backends.clock = lambda: self.now
        return engine

    def restart(self):
        self.engine.close()
        self.engine = self.start(self.home)

    def provider(self, name="far", prices=None, **quota):
        server = Provider(clock=lambda: self.now, **quota)
        self._stack.callback(server.stop)
        self.engine.backends.add(NewBackend(name=name, url=server.url, timeout_seconds=3600, **quota, **prices or {}))
        self.engine.archetypes.add(NewArchetype(name=name, backends=[name], system_prompt="Judge."))
        return server

    def run(self, **caps):
        facts = {"dataset": "", "dataset_name": "", "map": {}, "base": "", "quantization": "none", "system_prompt": ""}
        with self.engine.store.database.transaction():
            run = self.engine.store.runs.add(archetype="ada", recipe=Recipe(**caps), **facts).run
            return self.engine.store.runs.update(run, status="paused").run

    def spent(self, run):
        return self.engine.store.runs.get(run).spent

    def ask(self, text="hello", *, model="far", run=None, task=None):
        aux_client = AuxModelClient(self.engine.store, self.engine.dispatcher, task or OperationContext(), run)
        return aux_client.ask(model, [{"role": "user", "content": text}], Sampling(max_tokens=8))

    def ask_until_stopped(self, run=None):
        """From many threads. Returns why each stopped."""

        def work(number):
            with pytest.raises(CapReachedError) as stopped:
                for _ in range(100):
                    self.ask("é" * 20 * number, run=run)
            return str(stopped.value)

        with ThreadPoolExecutor(12) as threads:
            return list(threads.map(work, range(12)))

    def waits(self, run):
        return [line for line in self.engine.store.runs.detail(run).log if "Waiting for the quota" in line.text]


@pytest.fixture
def world(tmp_path):
    with contextlib.ExitStack() as stack:
        yield World(tmp_path / "home", stack)


@pytest.mark.parametrize("quota", [{"requests_per_minute": 7}, {"tokens_per_minute": 2000}])
def test_many_threads_and_their_retries_keep_within_a_minutes_quota(world, quota):
    remote_engine = world.provider(**quota)
    remote_engine.script.extend([Refusal(503, retry_after="0"), Refusal(500, retry_after="0")])
    with ThreadPoolExecutor(24) as threads:
        answers = [threads.submit(world.ask, "é" * 15 * number) for number in range(24)]
        began = world.now
        while not all(answer.done() for answer in answers):
            world.now += 7
            time.sleep(0.01)
    assert [answer.result() for answer in answers] == ["ok"] * 24
    assert (remote_engine.excess, len(remote_engine.charged)) == ([], 26)
    assert remote_engine.charged[-1][0] > began + 180


def test_a_wait_is_logged_ends_with_its_task_costs_nothing_and_outlasts_a_restart(world):
    remote_engine, run = world.provider(requests_per_minute=2), world.run()
    assert [world.ask(run=run), world.ask(run=run)] == ["ok", "ok"]
    world.restart()
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(world.ask, run=run, task=(task := OperationContext()))
        eventually(lambda: world.waits(run))
        task.stop.set()
        assert isinstance(waiting.exception(), CancelledError)
    assert (world.spent(run).calls, world.spent(run).tokens) == (2, remote_engine.tokens)
    world.now += 61
    assert (world.ask(run=run), remote_engine.excess) == ("ok", [])


@pytest.mark.parametrize(("key", "limit"), [("requests_per_day", 20), ("tokens_per_day", 6000)])
def test_a_days_quota_is_used_up_but_never_passed_even_after_a_restart(world, key, limit):
    remote_engine = world.provider(**{key: limit})
    reasons = world.ask_until_stopped()
    assert all(f"--{key.replace('_', '-')} N" in reason and "again in 24 h" in reason for reason in reasons)
    world.restart()
    world.ask_until_stopped()
    shown = world.engine.backends.describe()[0]
    assert (shown.day_requests, shown.day_tokens) == (len(remote_engine.charged), remote_engine.tokens)
    assert 0.95 * limit < (remote_engine.tokens if "tokens" in key else len(remote_engine.charged)) <= limit
    world.now += 86401
    assert (world.ask(), remote_engine.excess) == ("ok", [])


def test_a_call_that_a_crash_cut_short_still_counts(world, tmp_path):
    remote_engine, run = world.provider(requests_per_day=1), world.run()
    remote_engine.script.append([HANG])
    with ThreadPoolExecutor(1) as thread:
        thread.submit(world.ask, run=run, task=(task := OperationContext()))
        remote_engine.hanging.wait()
        # The home as a killed engine would leave it.
        with world.engine.store.database.transaction():
            world.home = shutil.copytree(world.home, tmp_path / "left", ignore=shutil.ignore_patterns("*-shm"))
        task.stop.set()
    world.restart()
    with pytest.raises(CapReachedError, match="1 of 1 requests"):
        world.ask()
    assert (world.spent(run).calls, world.spent(run).unreported_calls) == (1, 1)
    assert world.spent(run).tokens >= remote_engine.tokens


@pytest.mark.parametrize(("what", "cap"), [("calls", 15), ("tokens", 5000), ("cost", 0.01)])
def test_a_runs_cap_holds_from_many_threads_until_it_is_raised(world, what, cap):
    remote_engine = world.provider(prices={"input_price": 2, "output_price": 10})
    run = world.run(**{f"cap_{what}": cap})
    for allowed in (cap, 2 * cap):
        change_caps(world.engine.store, run, BudgetKeys(**{f"cap_{what}": allowed}))
        assert all(f"run resume {run} --set cap_{what}=N" in reason for reason in world.ask_until_stopped(run))
        spent, replies = world.spent(run), 2 * len(remote_engine.charged)
        assert (spent.calls, spent.tokens) == (len(remote_engine.charged), remote_engine.tokens)
        assert spent.cost == pytest.approx((2 * (remote_engine.tokens - replies) + 10 * replies) / 1e6)
        assert 0.9 * allowed < getattr(spent, what) <= allowed
        world.restart()
    world.engine.store.runs.update(run, status="completed")
    with pytest.raises(ConflictError, match="is completed"):
        change_caps(world.engine.store, run, BudgetKeys(cap_calls=1))


def test_use_that_is_not_reported_counts_as_the_most_possible_and_a_refusal_as_none(world):
    remote_engine, run = world.provider(), world.run()
    remote_engine.script.extend([Refusal(400), [piece(content="ok"), piece("stop"), DONE], [piece(content="o"), DROP]])
    with pytest.raises(InvalidInputError):
        world.ask(run=run)
    assert (world.spent(run).calls, world.spent(run).tokens) == (1, 0)
    world.ask(run=run)
    with pytest.raises(UnavailableError):
        world.ask(run=run)
    assert (world.spent(run).calls, world.spent(run).unreported_calls) == (3, 2)
    assert world.spent(run).tokens >= remote_engine.tokens


def test_a_full_quota_passes_to_the_next_backend_but_a_runs_cap_does_not(world):
    world.provider(requests_per_minute=1, requests_per_day=2)
    spare = world.provider("spare", requests_per_day=2)
    world.engine.archetypes.add(NewArchetype(name="both", backends=["far", "spare"]))
    run = world.run(cap_calls=1)
    world.ask(model="both", run=run)
    with pytest.raises(CapReachedError, match=r"^Run"):
        world.ask(model="both", run=run)
    chat = GenerationRequest(Sampling(), [{"role": "user", "content": "hello"}])
    assert (
        "no room in its quota" in world.engine.dispatcher.reply(Target.parse("both"), chat, OperationContext()).fallback
    )
    world.now += 61
    for _ in range(2):
        world.ask(model="both")
    assert len(spare.charged) == 2
    with pytest.raises(CapReachedError, match=r"of far is spent.*of spare is spent"):
        world.ask(model="both")
    world.engine.backends.edit("far", BackendChanges(requests_per_minute=0, requests_per_day=0, tokens_per_minute=100))
    with pytest.raises(InvalidInputError, match="far allows 100 a minute"):
        world.ask("long " * 200)


def test_a_local_model_counts_and_costs_nothing(world, tiny_base):
    world.engine.archetypes.add(NewArchetype(name="near", base=str(tiny_base), quantization="none", system_prompt=""))
    run = world.run(cap_calls=1, cap_cost=0.01)
    world.ask(model="near", run=run)
    spent = world.spent(run)
    assert (spent.calls, spent.cost, spent.unreported_calls) == (1, 0, 0)
    question = GenerationRequest(Sampling(max_tokens=1), [{"role": "user", "content": "hello"}])
    assert (
        0
        <= spent.tokens
        - world.engine.dispatcher.reply(Target.parse("near"), question, OperationContext()).prompt_tokens
        <= 8
    )
    with pytest.raises(CapReachedError):
        world.ask(model="near", run=run)


def test_a_run_is_projected_against_quotas_prices_and_caps(world):
    world.provider(prices={"input_price": 1, "output_price": 6}, **QUOTA_PRESETS["mindflayer"])
    world.provider("free")

    def projected(episodes, *more, **caps):
        easy = CallEstimate("far", 3.5 * episodes, 2000 * episodes)
        budget, findings = project(world.engine.store, Recipe(**caps), 10, episodes, [easy, *more])
        return budget, [finding.code for finding in findings]

    budget, codes = projected(400)
    assert (budget.calls, budget.tokens, budget.cost, codes) == (1400, 800_000, pytest.approx(1.6), [])
    assert (budget.quotas[0].share_of_day, budget.quotas[0].least_seconds) == (0.4, 180)
    assert projected(1000)[1] == []
    world.ask()
    assert projected(1000)[1] == ["beyond_quota"]
    assert projected(400, CallEstimate("free", 1, 1), cap_cost=1)[1] == ["beyond_cap", "no_prices"]
    assert projected(1, CallEstimate("nobody", 1, 1))[1] == ["unknown_model"]


def test_a_cap_on_cost_lets_nothing_go_to_a_backend_with_no_prices(world):
    server = world.provider()
    (finding,) = project(world.engine.store, Recipe(cap_cost=1), 1, 1, [CallEstimate("far", 1, 1)])[1]
    assert finding.severity == "error"
    with pytest.raises(CapReachedError, match="far has no prices"):
        world.ask(run=world.run(cap_cost=1))
    assert not server.bodies("chat/completions")
