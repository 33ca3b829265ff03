"""Today's families in one batch: recurrent layers, sliding windows, shared keys, attention sinks and experts."""

import pytest

from greenroom.core.inference.runners import transformers
from greenroom.core.inference.scheduler import StepLimits
from tests.support.decoding import add_cast, gap, generate, prompt
from tests.support.families import FAMILIES, family_adapter

pytestmark = pytest.mark.usefixtures("float32")


def pools(driver, name):
    with driver.busy(name) as (_, engine):
        return engine._cores["main"].scheduler.kv.pools


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", FAMILIES)
def test_mixed_adapters_get_transformers_logits_in_one_batch(
    driver, family_base, tmp_path, seen, monkeypatch, family, device
):
    driver.set(device=device)
    monkeypatch.setattr(transformers, "torch_limits", lambda _: StepLimits(70, 40))
    base = family_base(family)
    adapters = [
        family_adapter(base, tmp_path / "wide", rank=8),
        family_adapter(base, tmp_path / "thin", 1, 2),
        None,
    ] * 2
    names = add_cast(driver, adapters[:3], base) * 2
    prompts = [prompt(number, length) for number, length in enumerate([150, 1, 33, 9, 70, 2])]
    sequences = generate(driver, names, prompts, [20, 60, 30, 12, 25, 40])
    assert "in one batch" in driver.engine.monitor.status().bases[0].notes[-1] and 6 in seen[1]
    assert max(gap(base, *pair, seen[0]) for pair in zip(adapters, sequences, strict=True)) < 2e-4
    assert gap(base, None, sequences[0], seen[0]) > 0.1


@pytest.mark.parametrize(("family", "cached"), [("qwen3.5", [0, 192, 0, 96]), ("gemma4", [0, 192, 96, 96])])
def test_later_turns_and_shared_openings_are_not_computed_again(driver, family_base, seen, family, cached):
    (name,), first, found = add_cast(driver, [None], base := family_base(family)), prompt(0, 203), []
    for tokens in (first, first[:200] + prompt(1, 30), first[:100] + prompt(2, 20), first[:100] + prompt(3, 20)):
        (sequence,) = generate(driver, [name], [tokens])
        found.append(sequence.num_cached_tokens)
        assert gap(base, None, sequence, seen[0]) < 2e-4
    assert found == cached


@pytest.mark.parametrize(("family", "cached"), [("qwen3.5", 80), ("gpt-oss", 99)])
def test_a_group_reads_its_prompt_once(driver, family_base, seen, family, cached):
    group = generate(driver, add_cast(driver, [None], base := family_base(family)) * 3, [prompt(0, 100)] * 3)
    assert [sequence.num_cached_tokens for sequence in group] == [0, cached, cached]
    assert gap(base, None, group[-1], seen[0]) < 2e-4


@pytest.mark.parametrize(
    ("family", "block_bytes", "blocks"),
    [
        # One layer's keys and values, and two layers' states.
        ("qwen3.5", [16 * 2 * 64 * 4, 2 * (3 * 192 + 4 * 16 * 32) * 4], [25, 1]),
        # Of four layers, the last two read the first two's.
        ("gemma4", [16 * 2 * 128 * 4, 16 * 2 * 64 * 4], [25, 4]),
    ],
)
def test_each_kind_of_layer_holds_only_its_own_kind_of_state(
    driver, family_base, monkeypatch, family, block_bytes, blocks
):
    (name,), used, forward = add_cast(driver, [None], family_base(family)), [], transformers.BatchedHFRunner.forward
    generate(driver, [name])
    own = pools(driver, name)
    monkeypatch.setattr(
        transformers.BatchedHFRunner,
        "forward",
        lambda *given: used.append([pool.blocks.num_used for pool in own]) or forward(*given),
    )
    generate(driver, [name], [prompt(0, 380)], [10])
    assert ([pool._block_bytes for pool in own], used[-1]) == (block_bytes, blocks)
    held = sum(pool.blocks.capacity * size for pool, size in zip(own, block_bytes, strict=True))
    assert driver.engine.monitor.status().devices[0].owners["cache"] == held


def test_the_rows_to_keep_can_be_a_list_as_they_must_on_a_spread_base(driver, family_base, seen):
    (name,) = add_cast(driver, [None], base := family_base("gemma4"))
    with driver.busy(name) as (_, engine):
        engine._selection.main._is_spread = True
    assert max(gap(base, None, sequence, seen[0]) for sequence in generate(driver, [name] * 2)) < 2e-4
