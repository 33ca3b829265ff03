"""The fast path against TRL's own forward pass."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from greenroom.core.data.rendering import IGNORED, Example
from greenroom.core.inference.mixers import Heads
from greenroom.core.training.ops import tree
from greenroom.core.training.ops.packing import pack
from greenroom.core.training.ops.tree import PrefixTreeAttention
from tests.support.families import FAMILIES, family_adapter
from tests.support.models import make_adapter, make_base
from tests.support.runs import SYSTEM, off_by, reward_by_ids

# The window is shorter than the system prompt, and Gemma's second layer has none.
ARCHITECTURES = {
    "llama": {"attention_bias": True},
    "qwen3": {},
    "gemma3_text": {
        "sliding_window": 24,
        "layer_types": ["sliding_attention", "full_attention"],
        "final_logit_softcapping": 5.0,
        "query_pre_attn_scalar": 9,
    },
}


def both_paths(train_by, method, **keys):
    keys |= {"max_steps": 2, "validation_split": 0, "num_samples": 0, "max_grad_norm": 0, "start_from": "v1.0.0"}
    fast, plain = (train_by("a", method, fast_path=on, **keys) for on in (True, False))
    assert (fast.error, plain.error) == (None, None)
    assert "is on" in fast.fast_path
    assert "the recipe says so" in plain.fast_path
    return fast, plain


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_loss_and_gradients_match_the_plain_path(driver, train_by, gradients, tmp_path, kind, method, device):
    driver.set(dtype="float32", device=device)
    base = make_base(tmp_path / kind, kind, **ARCHITECTURES[kind])
    driver.add("a", base, make_adapter(base, tmp_path / "adapter"), system_prompt=SYSTEM)
    fast, plain = both_paths(train_by, method, **({"temperature": 0.7, "beta": 0.1} if method == "grpo" else {}))
    assert [metric.loss for metric in fast.metrics] == pytest.approx([m.loss for m in plain.metrics], abs=1e-4)
    assert off_by(gradients[0], gradients[2]) < 1e-4
    # By then the policy has left the reference.
    assert off_by(gradients[1], gradients[3]) < 5e-3


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("family", "method"),
    [
        pytest.param(*case, marks=[] if case[1] == "sft" or case == ("ministral3", "grpo") else pytest.mark.slow)
        for case in itertools.product(FAMILIES, ("sft", "dpo", "grpo"))
    ],
)
def test_todays_families_match_it_in_four_bits(
    driver, train_by, gradients, family_base, tmp_path, monkeypatch, family, method, device
):
    driver.set(dtype="float32", device=device)
    # So that a micro-batch's rows take several calls of a recurrence.
    monkeypatch.setitem(tree._RECURRENT_TOKENS, "cpu", 400)
    base = family_base(family)
    driver.add("a", base, family_adapter(base, tmp_path / "adapter"), quantization="4bit", system_prompt=SYSTEM)
    keys = reward_by_ids(driver.engine.store.home.root) if method == "grpo" else {}
    fast, plain = both_paths(train_by, method, gradient_checkpointing=family in ("gemma4", "qwen3.6-moe"), **keys)
    assert fast.metrics[0].loss == pytest.approx(plain.metrics[0].loss, abs=1e-4)
    assert off_by(gradients[0], gradients[2]) < 1e-3


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("quantization", "dtype", "options", "limit"),
    [
        ("4bit", "float32", {}, 1e-4),
        ("4bit", "bfloat16", {}, 0.1),
        ("8bit", "float32", {}, 0.3),
        ("none", "float32", {"use_dora": True}, 1e-4),
    ],
)
def test_it_matches_in_every_precision(
    driver, train_by, gradients, tmp_path, quantization, dtype, options, limit, device
):
    driver.set(dtype=dtype, device=device)
    adapter = make_adapter(driver.base, tmp_path / "adapter", **options)
    driver.add("a", adapter=adapter, quantization=quantization, system_prompt=SYSTEM)
    both_paths(train_by, "sft", gradient_checkpointing=quantization == "4bit")
    assert off_by(gradients[0], gradients[2]) < limit


def test_dropout_gives_the_plain_gradients_where_the_masks_are_the_same(driver, gradients, tmp_path, monkeypatch):
    driver.set(dtype="float32")
    driver.add("a", adapter=make_adapter(driver.base, tmp_path / "adapter"))
    # The two paths see tensors of different shapes, so a random mask would differ.
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda _, inputs: inputs * (torch.arange(inputs.shape[-1]) % 2))
    (tmp_path / "rows.csv").write_text("prompt,response\nWhy?,Because\nHow?,So\n")
    for on in (True, False):
        keys = {"max_steps": 1, "lora_dropout": 0.5, "validation_split": 0, "start_from": "v1.0.0"}
        driver.train("a", tmp_path / "rows.csv", fast_path=on, **keys)
    assert off_by(*gradients) < 1e-4


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("gemma2", {"attn_logit_softcapping": 20.0}, "its attention uses softcap"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "it has conv layers"),
        ("granite", {"logits_scaling": 3.0}, "log-probabilities were off"),
    ],
)
def test_a_model_that_it_cannot_take_trains_on_the_plain_path(driver, train_by, tmp_path, kind, options, reason):
    driver.set(dtype="float32")
    driver.add("a", make_base(tmp_path / kind, kind, **options))
    asked, plain = (train_by("a", "sft", max_steps=2, fast_path=on) for on in (True, False))
    assert (asked.status, asked.loss) == ("completed", pytest.approx(plain.loss))
    assert reason in asked.fast_path
    assert asked.fast_path in [line.text for line in asked.log]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=60), min_size=1, max_size=6), st.sampled_from([None, 3])
)
def test_any_rows_are_attended_as_if_alone(rows, window):
    packing = pack([Example(row, [IGNORED, *row[1:]]) for row in rows])
    assert len(packing.tokens) == len({tuple(row[:end]) for row in rows for end in range(1, len(row))})
    states = torch.randn(3, 2, 60, 2, 4, generator=torch.Generator().manual_seed(0))

    def inputs(tokens, positions):
        return states[:, tokens, list(positions)].transpose(1, 2)[:, None]

    heads = Heads(*states[:, packing.tokens, packing.positions], 0.5, window, None, 0.0)
    found = PrefixTreeAttention(packing, torch.device("cpu")).attend("a layer", heads)
    expected = []
    for row in rows:
        behind = torch.arange(len(row) - 1)[:, None] - torch.arange(len(row) - 1)
        visible = (behind >= 0) & (behind < (window or 99))
        alone = torch.nn.functional.scaled_dot_product_attention(*inputs(row[:-1], range(len(row) - 1)), visible)
        expected.append(alone[0].transpose(0, 1))
    places, wanted = zip(*(list(packing.predictions)[answer] for answer in packing.answers), strict=True)
    assert list(wanted) == [token for row in rows for token in row[1:]]
    torch.testing.assert_close(found[list(places)], torch.cat(expected))
