"""Eviction and sharing, with real weights."""

import shutil
import threading
import weakref

import psutil
import pytest

from greenroom.core.hardware.reading import Reading
from greenroom.core.models import advice
from greenroom.core.schema.archetypes import ArchetypeChanges
from greenroom.core.schema.chat import ChatRequest
from greenroom.core.schema.errors import ConflictError, DamagedError, DoesNotFitError, InvalidInputError
from greenroom.core.schema.models import EstimateRequest
from greenroom.core.schema.names import Target
from greenroom.core.schema.task import Task
from greenroom.core.schema.units import GB, MB
from tests.support.engines import eventually
from tests.support.models import SMOLLM, make_adapter, make_base


@pytest.fixture(scope="module")
def three_bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    return {name: make_base(root / f"base-{name}", seed=seed) for seed, name in enumerate("abc")}


@pytest.fixture
def room_for_two(hand, three_bases):
    for name, base in three_bases.items():
        hand.add(name, base)
    hand.load("a")
    size = hand.engine.monitor.status().bases[0].bytes
    hand.set(available_vram_gb=2.6 * size / GB)
    hand.load("b")


def test_the_least_recently_used_idle_base_goes_with_its_reason(hand, room_for_two):
    hand.chat("a")
    hand.load("c")
    assert hand.loaded() == ["a", "c"]
    (reason,) = hand.activity("evict")
    assert "Evicted base-b with b@base, idle" in reason
    assert "to make room for base-c" in reason


def test_a_busy_base_stays_although_it_is_the_oldest(hand, room_for_two):
    with hand.busy("a"):
        hand.chat("b")
        hand.load("c")
        assert hand.loaded() == ["a", "c"]
        with hand.busy("c"), pytest.raises(DoesNotFitError, match="In use or pinned: base-a, base-c"):
            hand.load("b")
        with pytest.raises(ConflictError, match="answering a request"):
            hand.engine.residency.unload(Target("a"))
        assert hand.engine.residency.unload(None).busy == ["a@base", "base-a"]
    assert hand.loaded() == ["a"]


def test_a_pin_holds_until_it_is_cleared(hand, room_for_two):
    hand.load("a", pin=True)
    hand.chat("b")
    hand.load("c")
    assert hand.loaded() == ["a", "c"]
    hand.load("a", pin=False)
    hand.chat("c")
    hand.load("b")
    assert hand.loaded() == ["b", "c"]


def test_what_cannot_run_evicts_nothing(hand, room_for_two, tmp_path, three_bases):
    hand.add("huge", make_base(tmp_path / "huge", num_hidden_layers=12))
    with pytest.raises(DoesNotFitError, match="Nothing was evicted"):
        hand.load("huge")
    with pytest.raises(InvalidInputError, match="context of 2,048 tokens"):
        hand.chat("c", "x" * 3000)
    cut = shutil.copytree(three_bases["c"], tmp_path / "cut")
    hand.add("cut", cut)
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-1000])
    with pytest.raises(DamagedError, match="incomplete"):
        hand.load("cut")
    assert hand.loaded() == ["a", "b"]
    assert hand.activity("evict") == []


def test_the_estimate_names_what_would_be_evicted(hand, room_for_two, three_bases):
    engine = hand.engine
    request = EstimateRequest(model=str(three_bases["c"]), quantization="none", context_length=16)
    fit = advice.estimate(engine.bases, engine.pool, engine.settings(), request)
    assert (fit.fits, fit.evicts) == (True, ["base-a"])
    assert hand.loaded() == ["a", "b"]


@pytest.mark.parametrize("quantization", ["4bit", "8bit", "none"])
def test_the_estimate_is_near_the_measurement(hand, quantization):
    engine = hand.engine
    request = EstimateRequest(model=str(hand.base), quantization=quantization)
    estimate = advice.estimate(engine.bases, engine.pool, engine.settings(), request).weight_bytes
    hand.add("a", quantization=quantization)
    assert hand.chat("a").tokens > 0
    assert engine.monitor.status().bases[0].bytes == pytest.approx(estimate, rel=0.05)


def test_the_idle_time_out_spares_the_busy_and_the_pinned(hand, three_bases):
    for name, base in three_bases.items():
        hand.add(name, base)
    hand.load("a", pin=True)
    hand.load("b")
    with hand.busy("c"):
        hand.set(idle_timeout_seconds=0.01)
        eventually(lambda: hand.loaded() == ["a", "c"])
    eventually(lambda: hand.loaded() == ["a"])
    assert "idle time-out" in eventually(lambda: hand.activity("evict"))[0]


def test_requests_that_race_load_a_base_once(hand):
    for name in "abcd":
        hand.add(name)
    threads = [threading.Thread(target=hand.chat, args=(name,)) for name in "abcdabcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    status = hand.engine.monitor.status()
    assert len(status.bases) == 1
    assert [item.requests for item in status.loaded] == [2] * 4
    assert len(hand.activity("load")) == 5


def test_a_base_goes_with_its_last_archetype_and_nothing_keeps_its_tensors(hand, tmp_path, rows_csv):
    hand.add("a", adapter=make_adapter(hand.base, tmp_path / "adapter"), quantization="4bit")
    hand.add("b", quantization="4bit")
    hand.train("b", rows_csv, max_steps=2)
    hand.chat("a"), hand.chat("b")
    with hand.busy("a") as (resident, _):
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in resident.stage.weights.model.parameters()]
    del _
    hand.engine.residency.unload(Target("a"))
    assert all(storage() is not None for storage in storages)
    hand.engine.residency.unload(Target("b"))
    assert hand.engine.monitor.status().bases == []
    assert not any(storage() is not None for storage in storages)


@pytest.mark.real_model
def test_five_load_and_unload_cycles_leave_memory_flat(client):
    client.update_settings(device="cpu")
    client.add_archetype("real", base=SMOLLM, quantization="4bit")
    engine, loaded, unloaded = psutil.Process(client.info().pid), [], []
    for _ in range(5):
        assert client.chat("real", "Hello", max_tokens=4).tokens > 0
        size = client.status().bases[0].bytes
        loaded.append(engine.memory_info().rss)
        client.unload("real")
        unloaded.append(engine.memory_info().rss)
    print("MB loaded:", [rss // MB for rss in loaded], "unloaded:", [rss // MB for rss in unloaded])
    assert all(before - after > 0.9 * size for before, after in zip(loaded, unloaded, strict=True))
    assert unloaded[-1] - unloaded[0] < 0.2 * size


def test_a_batch_across_bases_takes_them_in_turn(hand, three_bases):
    hand.set(max_loaded_bases=1)
    for name, base in three_bases.items():
        hand.add(name, base)
    requests = [
        ChatRequest(target=name, messages=[{"role": "user", "content": "hi"}], max_tokens=4) for name in "abcab"
    ]
    assert [(reply.archetype, reply.error) for reply in hand.engine.chat.send_all(requests, Task())] == [
        (name, None) for name in "abcab"
    ]


def test_unloading_by_name_frees_the_base_that_a_run_left(hand, rows_csv):
    hand.add("a")
    hand.train("a", rows_csv, max_steps=1)
    assert hand.engine.residency.unload(Target("a")).unloaded == ["tiny-llama"]


def test_a_pin_that_cannot_follow_an_edit_is_reported(hand):
    hand.add("a")
    hand.load("a", pin=True)
    hand.engine.cast.edit("a", ArchetypeChanges(quantization="8bit"))
    assert "no longer pinned" in hand.activity("warning")[0]


def test_a_base_in_ram_still_answers_once_a_gpu_is_in_use(hand):
    hand.add("a")
    hand.load("a")
    hand.engine.pool.devices.read = lambda: [Reading("GPU-a", "A card", "gpu", GB, GB)]
    assert hand.chat("a").tokens > 0
