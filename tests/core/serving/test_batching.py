"""The batched path against PEFT and transformers, in float32."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from greenroom.core.schema.errors import DoesNotFitError, GreenroomError
from greenroom.core.schema.units import GB
from greenroom.core.serving import batcher as batcher_module
from greenroom.core.serving import lanes, products
from greenroom.core.serving.generation import Generation
from tests.support.models import make_adapter, make_base

STEPS = 6
DEVICES = ["cpu", pytest.param("auto", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def float32(hand):
    hand.set(dtype="float32")


@pytest.fixture
def seen(monkeypatch):
    """Every row of logits that the batcher samples from, by request; and the size of each batch."""
    rows, sizes, sample = {}, [], batcher_module.sample

    def spy(logits, generations):
        sizes.append(len(generations))
        for generation, row in zip(generations, logits, strict=True):
            rows.setdefault(generation, []).append(row.float().cpu())
        return sample(logits, generations)

    monkeypatch.setattr(batcher_module, "sample", spy)
    return rows, sizes


@pytest.fixture(scope="module")
def twelve(tiny_base, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return [make_adapter(tiny_base, root / str(seed), seed) for seed in range(12)]


def prompt(number, length=None):
    return torch.randint(256, (length or 3 + 2 * number,), generator=torch.Generator().manual_seed(number)).tolist()


def generate(hand, names, prompts=None, steps=None):
    """Submit one request for each archetype in the same instant, and wait for them all."""
    generations = []
    for number, name in enumerate(names):
        with hand.busy(name) as (resident, batcher):
            tokens = prompts[number] if prompts else prompt(number)
            generations.append(
                Generation(list(tokens), len(tokens) + (steps[number] if steps else STEPS), resident.adapter)
            )
    with hand.busy(names[0]):
        batcher.submit(*generations)
        for generation in generations:
            list(generation.stream())
    return generations


def gap(base, adapter, generation, rows):
    """The largest difference from the logits of PEFT reading the whole text alone, with no cache."""
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    model = PeftModel.from_pretrained(model, adapter, torch_device="cpu") if adapter else model
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([generation.tokens[:-1]])).logits[0, -len(rows[generation]) :]
    return float((torch.stack(rows[generation]) - expected).abs().max())


def add_cast(hand, adapters, base=None):
    return [hand.add(f"a{number}", base, adapter).name for number, adapter in enumerate(adapters)]


@pytest.mark.parametrize("device", DEVICES)
def test_twelve_adapters_on_one_base_each_get_pefts_logits_in_one_batch(hand, twelve, seen, device):
    hand.set(device=device)
    rows, sizes = seen
    generations = generate(hand, add_cast(hand, twelve))
    status = hand.engine.monitor.status()
    assert (len(status.bases), len(status.loaded)) == (1, 12)
    assert len({archetype.versions[0].sha256 for archetype in hand.engine.store.archetypes.all()}) == 12
    assert sizes.count(12) == STEPS - 1
    assert max(gap(hand.base, *pair, rows) for pair in zip(twelve, generations, strict=True)) < 1e-4
    assert min(gap(hand.base, None, generation, rows) for generation in generations) > 0.1


def test_many_rows_on_one_adapter_get_its_logits(hand, twelve, seen):
    generations = generate(hand, add_cast(hand, twelve[:1]) * 10, steps=range(2, 12))
    assert max(gap(hand.base, twelve[0], generation, seen[0]) for generation in generations) < 1e-4


def test_swapping_two_adapters_fails_that_comparison(hand, twelve, seen):
    names = add_cast(hand, twelve)
    names[3], names[7] = names[7], names[3]
    gaps = [gap(hand.base, *pair, seen[0]) for pair in zip(twelve, generate(hand, names), strict=True)]
    assert [number for number, found in enumerate(gaps) if found >= 1e-4] == [3, 7]


@pytest.mark.parametrize("stacked", [products.Gathered, products.SideBySide])
def test_mixed_kinds_of_adapter_join_and_leave_without_disturbing_each_other(
    hand, tmp_path, seen, monkeypatch, stacked
):
    monkeypatch.setattr(products, "best_for", lambda _: stacked)
    monkeypatch.setattr(lanes, "PROMPT_CHUNK", 16)
    hand.set(max_batch_size=4)
    kinds = [
        {"r": 2, "target_modules": ["q_proj", "v_proj"]},
        {"r": 8, "use_rslora": True},
        {"rank_pattern": {"q_proj": 6}, "alpha_pattern": {"down_proj": 3}},
        {"target_modules": ["lm_head", "o_proj"]},
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
    ]
    adapters = [*(make_adapter(hand.base, tmp_path / str(n), n, **kind) for n, kind in enumerate(kinds)), None]
    names = add_cast(hand, adapters) * 2
    prompts = [prompt(number, length) for number, length in enumerate([5, 150, 1, 60, 9, 20, 33] * 2)]
    generations = generate(hand, names, prompts, [90, 4, 30, 8, 5, 3, 12, 2, 20, 7, 70, 2, 2, 9])
    assert max(gap(hand.base, *pair, seen[0]) for pair in zip(adapters * 2, generations, strict=True)) < 1e-4
    assert sum("decodes alone" in message for message in hand.activity("load")) == 2


@pytest.mark.parametrize(
    ("kind", "options", "why_not"),
    [
        ("qwen3", {}, None),
        ("qwen2", {}, None),
        ("gemma3_text", {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}, None),
        ("mistral", {"sliding_window": 4}, None),
        ("gpt2", {"head_dim": ..., "num_key_value_heads": ...}, None),
        ("bloom", {"head_dim": ..., "num_key_value_heads": ...}, ""),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
    ],
)
def test_other_architectures_are_batched_or_step_aside_with_a_reason(hand, tmp_path, seen, kind, options, why_not):
    base = make_base(tmp_path / kind, kind, **options)
    adapters = [make_adapter(base, tmp_path / str(seed), seed) for seed in range(3)]
    generations = generate(hand, add_cast(hand, adapters, base))
    assert max(gap(base, *pair, seen[0]) for pair in zip(adapters, generations, strict=True)) < 1e-4
    note = hand.engine.monitor.status().bases[0].notes[-1]
    assert "in one batch" in note if why_not is None else "one by one" in note and why_not in note


def test_running_out_of_memory_requeues_and_changes_no_reply(hand, twelve, monkeypatch):
    names = add_cast(hand, twelve[:4])
    expected, step = [generation.tokens for generation in generate(hand, names)], lanes.BatchedLane.step

    def cramped(lane):
        if len(lane.members) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return step(lane)

    monkeypatch.setattr(lanes.BatchedLane, "step", cramped)
    assert [generation.tokens for generation in generate(hand, names)] == expected


def test_a_request_that_fails_spoils_no_other(hand):
    hand.add("a")
    (alone,) = generate(hand, ["a"])
    good, bad = Generation(prompt(0), alone.limit), Generation([10**6], 5)
    with hand.busy("a") as (_, batcher):
        batcher.submit(good, bad)
        with pytest.raises(GreenroomError, match="IndexError"):
            list(bad.stream())
        list(good.stream())
    assert good.tokens == alone.tokens


def test_requests_wait_for_cache_memory_and_one_that_cannot_fit_is_refused(hand, seen):
    hand.add("a")
    hand.load("a")
    token_bytes = 2 * 2 * 32 * 4
    hand.set(available_vram_gb=(hand.engine.monitor.status().bases[0].bytes + 150 * token_bytes) / GB)
    assert [generation.finish for generation in generate(hand, ["a"] * 5)] == ["length"] * 5
    assert max(seen[1]) == 2
    with pytest.raises(DoesNotFitError, match="KV cache"):
        hand.chat("a", max_tokens=500)
    assert hand.engine.monitor.status().devices[0].owners["cache"] == 0


def test_a_chat_goes_before_background_work(hand, seen):
    hand.set(max_batch_size=1)
    hand.add("a")
    background, chat = Generation(prompt(0), 8, interactive=False), Generation(prompt(1), 8)
    with hand.busy("a") as (_, batcher):
        batcher.submit(background, chat)
        list(background.stream())
    assert list(seen[0]) == [chat, background]


def test_an_opening_is_read_once_for_one_adapter_and_never_shared_with_another(hand, twelve, seen, monkeypatch):
    first, second = add_cast(hand, twelve[:2])
    hand.load(first), hand.load(second)
    read, forward = [], lanes.BatchedLane._forward

    def counted(lane, row, tokens, positions):
        read.append(len(tokens[0]))
        return forward(lane, row, tokens, positions)

    monkeypatch.setattr(lanes.BatchedLane, "_forward", counted)
    whole, branch = prompt(0, 40), prompt(0, 40)[:30] + prompt(1, 5)
    generations = generate(hand, [first, first, first, second], [whole, whole, branch, whole])
    assert [length for length in read if length > 1][-3:] == [40, 5, 40]
    for generation, adapter in zip(generations, [*[twelve[0]] * 3, twelve[1]], strict=True):
        assert gap(hand.base, adapter, generation, seen[0]) < 1e-4
