"""The CPU runner and the torch runner: their numbers, their memory, and when they step aside."""

import itertools
from array import array

import pytest
import torch
from bitsandbytes.nn import Linear4bit
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from greenroom.core.inference.device import ComputeDevice
from greenroom.core.inference.forward_batch import ForwardBatch
from greenroom.core.inference.runners import cpu
from greenroom.core.inference.runners.torch import TorchOps
from greenroom.core.inference.sequence import Sequence
from greenroom.core.kernels import reference
from greenroom.core.kernels.cpu import support
from greenroom.core.models import merge_projections
from greenroom.core.models.sharing import share_weights, storage_bytes
from tests.support.decoding import add_cast, dequantized, divergence, gap, generate, prompt
from tests.support.models import make_adapter, make_base, vary_gains

needs_kernels = pytest.mark.skipif(bool(support.why_not_on_this_processor()), reason="needs AVX2")
TUNED = ["the CPU runner", "the torch runner"]
FAMILIES = {
    # Rows longer than a panel, a vocabulary that ends mid-vector, and five query heads to a key head.
    "llama": {"intermediate_size": 1216, "vocab_size": 291, "num_attention_heads": 20, "num_key_value_heads": 4},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32, "num_key_value_heads": 4},
}


@pytest.fixture(scope="module", params=FAMILIES)
def cast(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    options = {"hidden_size": 320, "initializer_range": 0.05, "attention_bias": True} | FAMILIES[request.param]
    base = vary_gains(make_base(root / "base", request.param, **options))
    return base, [make_adapter(base, root / "wide", r=20), make_adapter(base, root / "few", 1, r=3), None]


@pytest.mark.parametrize("path", TUNED, indirect=True)
@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
def test_each_family_gets_pefts_logits(driver, float32, cast, seen, path, device):
    driver.set(device=device)
    base, adapters = cast
    sequences = generate(driver, add_cast(driver, adapters, base), [prompt(0, 170), prompt(1, 1), prompt(2, 33)])
    assert max(gap(base, *pair, seen[0]) for pair in zip(adapters, sequences, strict=True)) < 1e-4


@pytest.mark.parametrize("path", TUNED, indirect=True)
@pytest.mark.parametrize(("quantization", "dtype"), [("4bit", "bfloat16"), ("4bit", "float32"), ("8bit", "float32")])
def test_quantized_logits_are_as_near_the_exact_ones_as_the_plain_paths(driver, cast, seen, path, quantization, dtype):
    driver.set(dtype=dtype)
    base, (adapter, *_) = cast
    driver.add("a", base, adapter, quantization=quantization)
    (sequence,) = generate(driver, ["a"], [prompt(0, 20)], [30])
    with driver.busy("a") as (resident, _), torch.no_grad():
        trees = (dequantized(resident.stage.weights), share_weights(resident.stage.weights.model))
        tokens = torch.tensor([sequence.tokens[:-1]])
        exact, plain = (PeftModel.from_pretrained(tree, adapter)(input_ids=tokens).logits[0, 19:] for tree in trees)
    # Below this, both are the rounding of float32.
    floor = 1e-10
    assert divergence(exact, torch.stack(seen[0][sequence])) <= max(floor, 2 * divergence(exact, plain))


@pytest.mark.parametrize("path", TUNED, indirect=True)
def test_yarn_reaches_past_the_models_own_context(driver, float32, tmp_path, seen, path):
    driver.add("a", make_base(tmp_path / "qwen", "qwen3", max_position_embeddings=64), context_length=256)
    (sequence,) = generate(driver, ["a"], [prompt(0, 200)])
    with driver.busy("a") as (resident, _), torch.no_grad():
        assert resident.stage.weights.model.model.rotary_emb.rope_type == "yarn"
        expected = share_weights(resident.stage.weights.model)(input_ids=torch.tensor([sequence.tokens[:-1]])).logits
    assert (torch.stack(seen[0][sequence]) - expected[0, 199:]).abs().max() < 1e-4


@needs_kernels
@pytest.mark.parametrize("saved_as", [torch.bfloat16, torch.float32])
def test_a_float32_output_layer_is_halved_only_if_no_bit_is_lost(driver, float32, tmp_path, seen, saved_as):
    base = make_base(tmp_path / "base", "llama")
    tensors = {name: each.to(saved_as) for name, each in load_file(base / "model.safetensors").items()}
    save_file(tensors, base / "model.safetensors")
    driver.add("a", base, quantization="none")
    (sequence,) = generate(driver, ["a"], [prompt(0, 20)])
    with driver.busy("a") as (resident, _), torch.no_grad():
        weights, copy = resident.stage.weights, tensors["lm_head.weight"].nbytes if saved_as == torch.bfloat16 else 0
        expected = share_weights(weights.model)(input_ids=torch.tensor([sequence.tokens[:-1]])).logits
        assert resident.stage.allocation.bytes == weights.bytes + copy
    assert (torch.stack(seen[0][sequence]) - expected[0, 19:]).abs().max() < 1e-5


@needs_kernels
def test_the_kernels_give_the_same_bits_whatever_the_company_the_chunks_and_the_threads(driver, twelve):
    driver.add("a", adapter=twelve[0], quantization="4bit")
    tokens, threads = prompt(0, 200), torch.get_num_threads()
    with driver.busy("a") as (resident, _), torch.inference_mode():
        runner = cpu.CPURunner(resident.stage.weights, ComputeDevice(torch.device("cpu")))
        runner.cache.resize(4 * 13)

        def sequence(number, tokens, adapter=None):
            return Sequence(tokens, 999, adapter, block_table=array("q", range(13 * number, 13 * number + 13)))

        alone = runner.forward(ForwardBatch([], {sequence(0, tokens, resident.adapter): 200}), None)[0]

        @settings(max_examples=25)
        @given(st.sets(st.integers(1, 199), max_size=4), st.lists(st.integers(1, 150), max_size=3), st.integers(1, 3))
        def check(cuts, rollout_context, count):
            torch.set_num_threads(count)
            for segment in runner.cache._segments:
                segment.fill_(torch.nan)
            own = sequence(0, tokens, resident.adapter)
            for own.num_computed_tokens, end in itertools.pairwise([0, *sorted(cuts), 200]):
                others = {
                    sequence(number, prompt(1, length)): length for number, length in enumerate(rollout_context, 1)
                }
                logits = runner.forward(ForwardBatch([], {**others, own: end - own.num_computed_tokens}), None)
            assert len(logits) == len(rollout_context) + 1 and torch.equal(logits[-1], alone)

        try:
            check()
        finally:
            torch.set_num_threads(threads)


@pytest.mark.parametrize("quantization", ["none", "4bit", "8bit"])
def test_fused_projections_are_views_of_the_layers_own_weights(driver, float32, cast, no_kernels, quantization):
    driver.add("a", cast[0], quantization=quantization)
    with driver.busy("a") as (resident, _), torch.no_grad():
        weights = resident.stage.weights
        attention = share_weights(weights.model, for_serving=True).model.layers[1].self_attn
        layers, inputs = [attention.q_proj, attention.k_proj, attention.v_proj], torch.randn(3, 320)
        weight = merge_projections.fused(layers)
        assert storage_bytes(share_weights(weights.model), beyond=weights.model) == 0
        layers[1].weight.data.zero_()
        expected = torch.cat([layer(inputs) for layer in layers], dim=1)
        # bitsandbytes rounds an 8-bit layer's inputs too.
        assert torch.allclose(reference.linear(inputs, weight), expected, atol=0.05 if quantization == "8bit" else 1e-4)
        assert merge_projections.fused(layers[::-1]) is None


@pytest.mark.parametrize("path", TUNED, indirect=True)
def test_a_checkpoint_with_quantized_scales_keeps_its_numbers(driver, float32, tmp_path, seen, path):
    base = make_base(tmp_path / "base")
    nested = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="fp4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(base, device_map="cpu", quantization_config=nested)
    model.save_pretrained(tmp_path / "saved")
    for file in (tmp_path / "saved").iterdir():
        file.replace(base / file.name)
    for layer in model.modules():
        if isinstance(layer, Linear4bit):
            layer.support_avx512bf16_for_cpu = False
    (sequence,) = generate(driver, add_cast(driver, [None], base))
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([sequence.tokens[:-1]])).logits[0, 2:]
    assert (torch.stack(seen[0][sequence]) - expected).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("options", "reason", "taken"),
    [
        ({"head_dim": 8}, "multiples of 16", "the torch runner"),
        ({"hidden_act": "gelu"}, "its activation is gelu", "transformers' layers"),
    ],
)
@needs_kernels
def test_a_path_that_does_not_suit_a_model_says_why(driver, tmp_path, options, reason, taken):
    driver.add("a", make_base(tmp_path / "base", **options))
    assert driver.chat("a").tokens
    *_, why, verdict = driver.engine.monitor.status().bases[0].notes
    assert reason in why and taken in verdict


@needs_kernels
def test_paths_that_give_wrong_numbers_step_aside_and_doctor_says_so(driver, float32, twelve, seen, monkeypatch):
    def checks():
        return {check.name.partition(" on ")[0]: check for check in driver.doctor()}

    assert "the CPU runner, the torch runner, transformers' layers" in checks()["Fast paths"].detail
    # Kernels that forget the adapter, and a torch runner with the wrong activation.
    monkeypatch.setattr(cpu.CPURunner, "_adapter_table", lambda *_: 0)
    monkeypatch.setattr(TorchOps, "swiglu", lambda _, both: torch.mul(*both.relu().chunk(2, dim=-1)))
    (sequence,) = generate(driver, add_cast(driver, twelve[:1]))
    assert gap(driver.base, twelve[0], sequence, seen[0]) < 1e-4
    notes = driver.engine.monitor.status().bases[0].notes
    assert sum("its logits were off by" in note for note in notes) == 2 and "transformers' layers" in notes[-1]
    assert not checks()["Fast paths"].ok
