"""The batched paths against PEFT and transformers, in float32."""

import pytest
import torch

from greenroom.core.common.errors import DoesNotFitError, GreenroomError, InvalidInputError
from greenroom.core.common.units import GB
from greenroom.core.inference import lora_ops
from greenroom.core.inference.runners import cpu, transformers
from greenroom.core.inference.runners import torch as torch_runner
from greenroom.core.inference.scheduler import StepLimits
from greenroom.core.inference.sequence import Sequence
from greenroom.core.models.adapters import Adapter
from tests.support.decoding import add_cast, gap, generate, prompt
from tests.support.models import make_adapter, make_base

DEVICES = ["cpu", pytest.param("auto", marks=pytest.mark.gpu)]
pytestmark = pytest.mark.usefixtures("float32")


@pytest.mark.parametrize("device", DEVICES)
def test_twelve_adapters_on_one_base_each_get_pefts_logits_in_one_batch(driver, twelve, seen, device, path):
    driver.set(device=device)
    rows, sizes = seen
    sequences = generate(driver, add_cast(driver, twelve))
    status = driver.engine.monitor.status()
    assert (len(status.bases), len(status.loaded)) == (1, 12)
    assert len({archetype.versions[0].sha256 for archetype in driver.engine.store.archetypes.all()}) == 12
    assert 12 in sizes
    assert max(gap(driver.base, *pair, rows) for pair in zip(twelve, sequences, strict=True)) < 1e-4
    assert min(gap(driver.base, None, sequence, rows) for sequence in sequences) > 0.1


def test_many_rows_on_one_adapter_get_its_logits(driver, twelve, seen, path):
    sequences = generate(driver, add_cast(driver, twelve[:1]) * 10, steps=range(2, 12))
    assert max(gap(driver.base, twelve[0], sequence, seen[0]) for sequence in sequences) < 1e-4


def test_swapping_two_adapters_fails_that_comparison(driver, twelve, seen):
    names = add_cast(driver, twelve)
    names[3], names[7] = names[7], names[3]
    gaps = [gap(driver.base, *pair, seen[0]) for pair in zip(twelve, generate(driver, names), strict=True)]
    assert [number for number, found in enumerate(gaps) if found >= 1e-4] == [3, 7]


@pytest.mark.parametrize("stacked", [lora_ops.EmbeddingBagLoRA, lora_ops.MaskedConcatLoRA])
def test_mixed_kinds_of_adapter_join_and_leave_without_disturbing_each_other(
    driver, tmp_path, seen, monkeypatch, stacked, path
):
    monkeypatch.setattr(lora_ops, "best_for", lambda _: stacked)
    for module in (torch_runner, transformers):
        monkeypatch.setattr(module, "torch_limits", lambda _: StepLimits(512, 16))
    driver.set(max_batch_size=4)
    kinds = [
        {"r": 2, "target_modules": ["q_proj", "v_proj"]},
        {"r": 8, "use_rslora": True},
        {"rank_pattern": {"q_proj": 6}, "alpha_pattern": {"down_proj": 3}},
        {"target_modules": ["lm_head", "o_proj"]},
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
    ]
    adapters = [*(make_adapter(driver.base, tmp_path / str(n), n, **kind) for n, kind in enumerate(kinds)), None]
    names = add_cast(driver, adapters) * 2
    prompts = [prompt(number, length) for number, length in enumerate([5, 150, 1, 60, 9, 20, 33] * 2)]
    sequences = generate(driver, names, prompts, [90, 4, 30, 8, 5, 3, 12, 2, 20, 7, 70, 2, 2, 9])
    assert max(gap(driver.base, *pair, seen[0]) for pair in zip(adapters * 2, sequences, strict=True)) < 1e-4
    assert sum("decodes alone" in message for message in driver.activity("load")) == 2


@pytest.mark.parametrize(
    ("kind", "options", "why_not"),
    [
        ("gemma3_text", {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}, None),
        ("mistral", {"sliding_window": 4}, None),
        ("gpt2", {"head_dim": ..., "num_key_value_heads": ...}, None),
        ("bloom", {"head_dim": ..., "num_key_value_heads": ...}, ""),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
    ],
)
def test_other_architectures_are_batched_or_step_aside_with_a_reason(driver, tmp_path, seen, kind, options, why_not):
    base = make_base(tmp_path / kind, kind, **options)
    adapters = [make_adapter(base, tmp_path / str(seed), seed) for seed in range(3)]
    sequences = generate(driver, add_cast(driver, adapters, base))
    assert max(gap(base, *pair, seen[0]) for pair in zip(adapters, sequences, strict=True)) < 1e-4
    note = driver.engine.monitor.status().bases[0].notes[-1]
    assert "in one batch" in note if why_not is None else "one by one" in note and why_not in note


def test_running_out_of_memory_requeues_and_changes_no_reply(driver, twelve, monkeypatch, path):
    names = add_cast(driver, twelve[:4])
    expected = [sequence.tokens for sequence in generate(driver, names)]

    def cramped(forward):
        def step(runner, batch, previous):
            if len(batch.sequences) > 2 or batch.num_tokens > 100:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return forward(runner, batch, previous)

        return step

    (long,) = generate(driver, names[:1], [prompt(0, 300)])
    for runner in (cpu.CPURunner, torch_runner.TorchRunner, transformers.BatchedHFRunner):
        monkeypatch.setattr(runner, "forward", cramped(runner.forward))
    assert [sequence.tokens for sequence in generate(driver, names)] == expected
    assert generate(driver, names[:1], [prompt(0, 300)])[0].tokens == long.tokens


def test_a_request_that_fails_spoils_no_other(driver, path):
    driver.add("a")
    (alone,) = generate(driver, ["a"])
    misfit = Adapter(0, {"model.layers.1.mlp.up_proj": (torch.zeros(5, 2), torch.zeros(2, 5))})
    good, beyond, bad = Sequence(prompt(0), alone.limit), Sequence([10**6], 5), Sequence(prompt(1), 9, misfit)
    with driver.busy("a") as (_, engine):
        engine.submit(good, beyond, bad)
        with pytest.raises(InvalidInputError, match="tokens from 0 to 287"):
            beyond.result()
        with pytest.raises(GreenroomError, match="does not fit the base|cannot be multiplied|size"):
            bad.result()
        good.result()
    assert good.tokens == alone.tokens


def test_requests_take_turns_with_scarce_cache_memory_and_one_that_outgrows_it_is_told(driver, seen, path):
    driver.add("a")
    driver.set(prefix_cache_gb=0)
    expected = [sequence.tokens for sequence in generate(driver, ["a"] * 5, steps=[50] * 5)]
    token_bytes = 2 * 2 * 32 * 4
    driver.set(available_vram_gb=(driver.engine.monitor.status().bases[0].bytes + 150 * token_bytes) / GB)
    seen[1].clear()
    assert [sequence.tokens for sequence in generate(driver, ["a"] * 5, steps=[50] * 5)] == expected
    assert max(seen[1]) == 5 and seen[1].count(5) < 20
    # Only what is used is reserved.
    assert driver.chat("a", max_tokens=2000, stop=[driver.chat("a").text[-1]]).finish_reason == "stop"
    with pytest.raises(DoesNotFitError, match="KV cache"):
        generate(driver, ["a"], steps=[500])
    assert driver.engine.monitor.status().devices[0].owners["cache"] == 0


def test_a_chat_goes_before_background_work(driver, seen):
    driver.set(max_batch_size=1)
    driver.add("a")
    background, chat = Sequence(prompt(0), 8, interactive=False), Sequence(prompt(1), 8)
    with driver.busy("a") as (_, engine):
        engine.submit(background, chat)
        background.result()
    assert list(seen[0]) == [chat, background]


def test_an_opening_is_read_once_for_one_adapter_and_never_shared_with_another(driver, twelve, seen, path):
    first, second = add_cast(driver, twelve[:2])
    driver.set(prefix_cache_gb=0)
    whole, branch = prompt(0, 40), prompt(0, 40)[:30] + prompt(1, 5)
    sequences = generate(driver, [first, first, first, second], [whole, whole, branch, whole])
    assert [sequence.num_cached_tokens for sequence in sequences] == [0, 39, 30, 0]
    for sequence, adapter in zip(sequences, [*[twelve[0]] * 3, twelve[1]], strict=True):
        assert gap(driver.base, adapter, sequence, seen[0]) < 1e-4


def test_a_long_prompt_stalls_neither_a_reply_nor_a_shorter_prompt(driver, twelve, seen, path, monkeypatch):
    names, order, accept = add_cast(driver, twelve[:3]), [], Sequence.accept
    monkeypatch.setattr(Sequence, "accept", lambda self, *drawn: order.append(self) or accept(self, *drawn))
    reply, long, short = generate(driver, names, [prompt(0, 3), prompt(1, 2000), prompt(2, 20)], [40, 2, 2])
    before = order[: order.index(long)]
    assert before.count(reply) >= 6 and before.count(short) == 2
    assert gap(driver.base, twelve[1], long, seen[0]) < 1e-3


def test_an_adapter_that_decodes_alone_reads_its_prompt_in_chunks_too(driver, tmp_path, seen):
    dora = make_adapter(driver.base, tmp_path / "dora", use_dora=True)
    reply, long = generate(driver, add_cast(driver, [None, dora]), [prompt(0, 3), prompt(1, 1000)], [3, 2])
    assert list(seen[0]) == [reply, long] and seen[1][:3] == [1, 1, 1]
    assert gap(driver.base, dora, long, seen[0]) < 1e-3


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_base_spread_over_gpus_gives_pefts_logits(driver, tmp_path, seen):
    base = make_base(tmp_path / "deep", num_hidden_layers=40, initializer_range=0.02)
    driver.set(device="auto", dtype="float32", available_vram_gb=0.9 * (base / "model.safetensors").stat().st_size / GB)
    adapters = [make_adapter(base, tmp_path / str(seed), seed, r=1, target_modules=["v_proj"]) for seed in range(2)]
    sequences = generate(driver, add_cast(driver, adapters, base))
    assert any("spread:" in note for note in driver.engine.monitor.status().bases[0].notes)
    assert max(gap(base, *pair, seen[0]) for pair in zip(adapters, sequences, strict=True)) < 1e-3
