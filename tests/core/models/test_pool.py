"""Eviction and sharing, with real weights."""

import shutil
import threading
import weakref

import psutil
import pytest

from greenroom.core.common.errors import ConflictError, DamagedError, DoesNotFitError, InvalidInputError
from greenroom.core.common.operation import OperationContext
from greenroom.core.common.units import GB, MB
from greenroom.core.hardware.system import DeviceSample
from greenroom.core.models.memory import estimate as advice
from greenroom.core.schema.archetypes import ArchetypeChanges
from greenroom.core.schema.chat import ChatRequest
from greenroom.core.schema.models import EstimateRequest
from greenroom.core.schema.names import Target
from tests.support.engines import eventually
from tests.support.models import SMOLLM, make_adapter, make_base


@pytest.fixture(scope="module")
def three_bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    return {name: make_base(root / f"base-{name}", seed=seed) for seed, name in enumerate("abc")}


@pytest.fixture
def room_for_two(driver, three_bases):
    for name, base in three_bases.items():
        driver.add(name, base)
    driver.load("a")
    size = driver.engine.monitor.status().bases[0].bytes
    driver.set(available_vram_gb=2.6 * size / GB)
    driver.load("b")


def test_the_least_recently_used_idle_base_goes_with_its_reason(driver, room_for_two):
    driver.chat("a")
    driver.load("c")
    assert driver.loaded() == ["a", "c"]
    (reason,) = driver.activity("evict")
    assert "Evicted base-b with b@base, idle" in reason
    assert "to make room for base-c" in reason


def test_a_busy_base_stays_although_it_is_the_oldest(driver, room_for_two):
    with driver.busy("a"):
        driver.chat("b")
        driver.load("c")
        assert driver.loaded() == ["a", "c"]
        with driver.busy("c"), pytest.raises(DoesNotFitError, match="In use or pinned: base-a, base-c"):
            driver.load("b")
        with pytest.raises(ConflictError, match="answering a request"):
            driver.engine.model_manager.unload(Target("a"))
        assert driver.engine.model_manager.unload(None).busy == ["a@base", "base-a"]
    assert driver.loaded() == ["a"]


def test_a_pin_holds_until_it_is_cleared(driver, room_for_two):
    driver.load("a", pin=True)
    driver.chat("b")
    driver.load("c")
    assert driver.loaded() == ["a", "c"]
    driver.load("a", pin=False)
    driver.chat("c")
    driver.load("b")
    assert driver.loaded() == ["b", "c"]


def test_what_cannot_run_evicts_nothing(driver, room_for_two, tmp_path, three_bases):
    driver.add("huge", make_base(tmp_path / "huge", num_hidden_layers=12))
    with pytest.raises(DoesNotFitError, match="Nothing was evicted"):
        driver.load("huge")
    with pytest.raises(InvalidInputError, match="context of 2,048 tokens"):
        driver.chat("c", "x" * 3000)
    cut = shutil.copytree(three_bases["c"], tmp_path / "cut")
    driver.add("cut", cut)
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-1000])
    with pytest.raises(DamagedError, match="incomplete"):
        driver.load("cut")
    assert driver.loaded() == ["a", "b"]
    assert driver.activity("evict") == []


def test_the_estimate_names_what_would_be_evicted(driver, room_for_two, three_bases):
    engine = driver.engine
    request = EstimateRequest(model=str(three_bases["c"]), quantization="none", context_length=16)
    fit = advice.estimate(engine.bases, engine.pool, engine.settings(), request)
    assert (fit.fits, fit.evicts) == (True, ["base-a"])
    assert driver.loaded() == ["a", "b"]


@pytest.mark.parametrize("quantization", ["4bit", "8bit", "none"])
def test_the_estimate_is_near_the_measurement(driver, quantization):
    engine = driver.engine
    request = EstimateRequest(model=str(driver.base), quantization=quantization)
    estimate = advice.estimate(engine.bases, engine.pool, engine.settings(), request).weight_bytes
    driver.add("a", quantization=quantization)
    assert driver.chat("a").tokens > 0
    assert engine.monitor.status().bases[0].bytes == pytest.approx(estimate, rel=0.05)


def test_the_idle_time_out_spares_the_busy_and_the_pinned(driver, three_bases):
    for name, base in three_bases.items():
        driver.add(name, base)
    driver.load("a", pin=True)
    driver.load("b")
    with driver.busy("c"):
        driver.set(idle_timeout_seconds=0.01)
        eventually(lambda: driver.loaded() == ["a", "c"])
    eventually(lambda: driver.loaded() == ["a"])
    assert "idle time-out" in eventually(lambda: driver.activity("evict"))[0]


def test_requests_that_race_load_a_base_once(driver):
    for name in "abcd":
        driver.add(name)
    threads = [threading.Thread(target=driver.chat, args=(name,)) for name in "abcdabcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    status = driver.engine.monitor.status()
    assert len(status.bases) == 1
    assert [item.requests for item in status.loaded] == [2] * 4
    assert len(driver.activity("load")) == 5


def test_a_base_goes_with_its_last_archetype_and_nothing_keeps_its_tensors(driver, tmp_path, rows_csv):
    driver.add("a", adapter=make_adapter(driver.base, tmp_path / "adapter"), quantization="4bit")
    driver.add("b", quantization="4bit")
    driver.train("b", rows_csv, max_steps=2)
    driver.chat("a"), driver.chat("b")
    with driver.busy("a") as (resident, _):
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in resident.stage.weights.model.parameters()]
    del _
    driver.engine.model_manager.unload(Target("a"))
    assert all(storage() is not None for storage in storages)
    driver.engine.model_manager.unload(Target("b"))
    assert driver.engine.monitor.status().bases == []
    assert not any(storage() is not None for storage in storages)


@pytest.mark.real_model
@pytest.mark.slow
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


def test_a_batch_across_bases_takes_them_in_turn(driver, three_bases):
    driver.set(max_loaded_bases=1)
    for name, base in three_bases.items():
        driver.add(name, base)
    requests = [
        ChatRequest(target=name, messages=[{"role": "user", "content": "hi"}], max_tokens=4) for name in "abcab"
    ]
    assert [(reply.archetype, reply.error) for reply in driver.engine.chat.send_all(requests, OperationContext())] == [
        (name, None) for name in "abcab"
    ]


def test_unloading_by_name_frees_the_base_that_a_run_left(driver, rows_csv):
    driver.add("a")
    driver.train("a", rows_csv, max_steps=1)
    assert driver.engine.model_manager.unload(Target("a")).unloaded == ["tiny-llama"]


def test_a_pin_that_cannot_follow_an_edit_is_reported(driver):
    driver.add("a")
    driver.load("a", pin=True)
    driver.engine.archetypes.edit("a", ArchetypeChanges(quantization="8bit"))
    assert "no longer pinned" in driver.activity("warning")[0]


def test_a_base_in_ram_still_answers_once_a_gpu_is_in_use(driver):
    driver.add("a")
    driver.load("a")
    driver.engine.pool.devices.read = lambda: [DeviceSample("GPU-a", "A card", "gpu", GB, GB)]
    assert driver.chat("a").tokens > 0
