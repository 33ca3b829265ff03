"""The prompt cache: what it saves, that it is never stale, and that it gives way."""

import json
import shutil

import pytest
import torch

from greenroom.core.common.units import GB
from greenroom.core.inference.kv_cache import DenseKVCache
from tests.support.decoding import add_cast, gap, generate, prompt
from tests.support.runs import play

pytestmark = pytest.mark.usefixtures("float32")
BLOCK_BYTES = 16 * 2 * 2 * 32 * 4
SYSTEM = "Answer briefly, and mind your manners. " * 8


def cached_bytes(driver):
    return driver.engine.monitor.status().devices[0].owners["cache"]


def test_a_system_prompt_and_earlier_turns_are_read_once(driver, twelve, seen, path):
    (name,) = add_cast(driver, twelve[:1])
    (first,) = generate(driver, [name], [prompt(0, 100)], [30])
    (other_question,) = generate(driver, [name], [prompt(0, 100)[:70] + prompt(1, 9)])
    (next_turn,) = generate(driver, [name], [first.tokens + prompt(2, 9)])
    assert [each.num_cached_tokens for each in (first, other_question, next_turn)] == [0, 64, 128]
    assert max(gap(driver.base, twelve[0], each, seen[0]) for each in (other_question, next_turn)) < 1e-4


def test_the_same_weights_at_another_alpha_share_nothing_and_a_copy_shares_all(driver, twelve, seen, path, tmp_path):
    louder = shutil.copytree(twelve[0], tmp_path / "louder")
    config = json.loads((louder / "adapter_config.json").read_text())
    (louder / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 16}))
    adapters = [twelve[0], louder, None, twelve[0]]
    sequences = [generate(driver, [name], [prompt(0, 50)])[0] for name in add_cast(driver, adapters)]
    assert [each.num_cached_tokens for each in sequences] == [0, 0, 0, 48]
    assert max(gap(driver.base, *pair, seen[0]) for pair in zip(adapters, sequences, strict=True)) < 1e-4


def test_a_deploy_and_a_rollback_never_meet_a_stale_cache(client, tiny_base, twelve, rows_csv):
    client.add_archetype("a", base=tiny_base, adapter=twelve[0], system_prompt=SYSTEM, quantization="none")
    version = client.wait_for_run(client.train("a", rows_csv, max_steps=4, learning_rate=0.01).run).version

    def ask():
        return client.chat("a", "hello", temperature=0, max_tokens=16)

    old = [ask(), ask()]
    client.deploy(f"a@{version}", force=True)
    new = [ask(), ask()]
    client.rollback("a")
    back = ask()
    assert old[0].cached_tokens == new[0].cached_tokens == 0
    assert min(reply.cached_tokens for reply in (old[1], new[1], back)) > len(SYSTEM)
    assert old[0].text == old[1].text == back.text != new[0].text == new[1].text
    assert [reply.version for reply in (*new, back)] == [version, version, "v1.0.0"]


def test_it_is_on_the_ledger_within_its_setting_and_goes_with_its_base(driver):
    driver.add("a")
    generate(driver, ["a"], [prompt(0, 100)])
    assert 6 * BLOCK_BYTES <= cached_bytes(driver) <= 16 * BLOCK_BYTES
    driver.set(prefix_cache_gb=4.5 * BLOCK_BYTES / GB)
    generate(driver, ["a"], [prompt(1, 100)])
    assert cached_bytes(driver) <= 4.5 * BLOCK_BYTES
    assert [generate(driver, ["a"], [prompt(number, 100)])[0].num_cached_tokens for number in (1, 0)] == [64, 0]
    assert driver.engine.model_manager.unload(None).unloaded == ["a@base", "tiny-llama"]
    assert cached_bytes(driver) == 0


def test_it_gives_way_before_any_adapter_and_evicts_nothing_itself(driver, twelve):
    names = add_cast(driver, twelve[:3])
    driver.load(names[0])
    generate(driver, names[1:2], [prompt(0, 400)])
    used = sum(size for owner, size in driver.engine.monitor.status().devices[0].owners.items() if owner != "other")
    driver.set(available_vram_gb=(used + 100) / GB)
    driver.load(names[2])
    assert (driver.loaded(), cached_bytes(driver)) == (names, 0)
    (again,) = generate(driver, names[1:2], [prompt(0, 400)[:200]])
    assert again.num_cached_tokens == 0 and cached_bytes(driver) > 0
    assert driver.loaded() == names and not driver.activity("evict")


def test_a_runs_past_weights_do_not_crowd_it(driver):
    driver.add("a")
    generate(driver, ["a"], [prompt(0, 100)])
    assert play(driver, driver.add("learner").name, max_steps=3).error is None
    assert generate(driver, ["a"], [prompt(0, 100)])[0].num_cached_tokens == 96
    with driver.busy("a") as (_, engine):
        assert engine._cores["main"].scheduler.kv.pools[0].blocks.num_cached == 6


def test_running_out_of_memory_for_it_costs_no_reply(driver, no_kernels, monkeypatch):
    def cramped(cache, capacity):
        if capacity > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        resize(cache, capacity)

    driver.add("a")
    driver.load("a")
    resize = DenseKVCache.resize
    monkeypatch.setattr(DenseKVCache, "resize", cramped)
    first, other, again = (generate(driver, ["a"], [prompt(number, 40)])[0] for number in (0, 1, 0))
    assert (other.finish, again.num_cached_tokens, again.tokens) == ("length", 0, first.tokens)
