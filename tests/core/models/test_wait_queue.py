"""Work that needs the memory of a reply under way waits its turn."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from greenroom.core.common.errors import CancelledError, DoesNotFitError
from greenroom.core.common.operation import OperationContext, Progress, in_background
from greenroom.core.common.units import GB
from greenroom.core.models.memory import estimate
from greenroom.core.schema.chat import Sampling
from greenroom.core.schema.models import EstimateRequest
from greenroom.core.schema.names import Target
from greenroom.core.serving.request import GenerationRequest
from tests.support.engines import eventually
from tests.support.models import make_base


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    return {name: make_base(root / f"base-{name}", seed=seed) for seed, name in enumerate("ab")}


@pytest.fixture
def size(driver, bases):
    """The bytes of each of two bases."""
    driver.set(dtype="float32")
    for name, base in bases.items():
        driver.add(name, base)
    driver.load("a")
    return driver.engine.monitor.status().bases[0].bytes


@pytest.fixture(params=["budget", "count"])
def room_for_one(request, driver, size):
    driver.set(**{"available_vram_gb": 1.8 * size / GB} if request.param == "budget" else {"max_loaded_bases": 1})


@contextlib.contextmanager
def answering(driver, name, text="hello"):
    """Hold a reply at its first token until the block ends."""
    begun, go_on, router = threading.Event(), threading.Event(), driver.engine.local_backend
    question = GenerationRequest(
        Sampling(max_tokens=4, temperature=0),
        [{"role": "user", "content": text}],
        on_start=lambda _: (begun.set(), go_on.wait()),
    )
    reply = in_background(
        lambda: router.reply(router.resolve(Target(name)), question, OperationContext()), name="reply"
    )
    try:
        eventually(lambda: begun.is_set() or reply.done())
        yield
    finally:
        go_on.set()
    assert reply.result(60).tokens


def waiting(work):
    """Start work, and return its task and its future once it has said that it waits."""
    news = []
    task = OperationContext(news.append)
    outcome = in_background(lambda: work(task), name="waiter")
    eventually(lambda: Progress(message="Waiting for memory") in news or outcome.done())
    assert not outcome.done(), outcome.result()
    return task, outcome


def test_a_second_base_waits_and_later_requests_for_the_first_do_not_pass_it(driver, room_for_one):
    with answering(driver, "a"):
        replies = [waiting(lambda task, name=name: driver.chat(name, task=task))[1] for name in "bab"]
    assert [reply.result(60).archetype for reply in replies] == list("bab")
    loads = [line.split()[1] for line in driver.activity("load") if line.startswith("Loaded base-")]
    assert loads[:3] == ["base-a", "base-b", "base-a"]


def test_a_waiter_that_is_cancelled_holds_up_nobody(driver, room_for_one):
    with answering(driver, "a"):
        task, load = waiting(lambda task: driver.engine.model_manager.load(Target("b"), None, task))
        task.stop.set()
        with pytest.raises(CancelledError):
            load.result(60)
        assert driver.load("a").archetype == "a"


def test_what_no_wait_would_help_is_refused_at_once(driver, room_for_one):
    driver.load("a", pin=True)
    with answering(driver, "a"), pytest.raises(DoesNotFitError, match="In use or pinned: base-a"):
        driver.chat("b")


def test_an_estimate_and_a_run_count_on_their_turn(driver, size, bases, rows_csv):
    driver.set(max_loaded_bases=1)
    engine, request = driver.engine, EstimateRequest(model=str(bases["b"]), quantization="none", context_length=16)
    with answering(driver, "a"):
        assert estimate.estimate(engine.bases, engine.pool, engine.settings(), request).evicts == ["base-a"]
        run = driver.start("b", rows_csv, max_steps=1)
        eventually(lambda: engine.pool._wait_queue._waiting or not engine.store.runs.get(run).active)
    assert driver.wait(run).status == "completed"


def test_a_cache_waits_for_the_replies_of_another_base(driver, size):
    driver.load("b")
    # At 512 bytes a token, there is room for one of these prompts.
    driver.set(available_vram_gb=(2 * size + 512 * 600) / GB)
    with answering(driver, "a", "x" * 300):
        reply = in_background(lambda: driver.chat("b", "x" * 300), name="waiter")
        engine = driver.engine.local_backend._engines[driver.engine.pool.residents("b")[0].stage]
        eventually(lambda: reply.done() or any(core.scheduler._retry_in for core in engine._cores.copy().values()))
    assert reply.result(60).tokens


def test_many_clients_of_two_bases_are_all_answered(driver, room_for_one):
    with ThreadPoolExecutor(12) as clients:
        replies = clients.map(lambda name: driver.chat(name, max_tokens=4), names := "abbaab" * 4)
        assert "".join(reply.archetype for reply in replies) == names
