"""bitsandbytes can repack a 4-bit weight at its first evaluation, after which gradients are silently wrong."""

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, has_avx512bf16
from bitsandbytes.nn import Linear4bit
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from greenroom.core.models.sharing import share_weights
from greenroom.core.schema.training import Recipe
from greenroom.core.training.trainers.lora import attach_adapter
from tests.support.models import make_base

TOKENS = torch.randint(256, (4, 24), generator=torch.Generator().manual_seed(0))


def gradient(model):
    model.train().zero_grad()
    tokens = TOKENS.to(model.device)
    model(input_ids=tokens, labels=tokens).loss.backward()
    return torch.cat([parameter.grad.flatten().cpu() for parameter in model.parameters() if parameter.requires_grad])


def evaluate(model):
    with torch.no_grad():
        model.eval()(input_ids=TOKENS.to(model.device))


def dequantized_twin(model, base, dtype):
    """The same adapter over plain float32 layers, quantized and dequantized by a load of their own."""
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantized = AutoModelForCausalLM.from_pretrained(base, dtype=dtype, device_map="cpu", quantization_config=nf4)
    plain = AutoModelForCausalLM.from_pretrained(base, dtype=dtype).float()
    for name, layer in quantized.named_modules():
        if isinstance(layer, Linear4bit):
            plain.get_submodule(name).weight.data = dequantize_4bit(layer.weight.data, layer.weight.quant_state).float()
    twin = get_peft_model(plain, model.peft_config["default"])
    twin.load_state_dict({name: value for name, value in model.named_parameters() if value.requires_grad}, strict=False)
    return twin


def trainable(resident):
    model = attach_adapter(resident.stage.weights, Recipe(lora_r=4))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.02)
    return model


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [("cpu", "float32", 1e-4), ("cpu", "bfloat16", 0.1), pytest.param("auto", "bfloat16", 0.1, marks=pytest.mark.gpu)],
)
def test_4bit_gradients_match_before_and_after_a_chat_and_an_evaluation(driver, device, dtype, tolerance):
    driver.set(device=device, dtype=dtype)
    driver.add("a", quantization="4bit")
    with driver.busy("a") as (resident, _):
        model = trainable(resident)
        expected = gradient(dequantized_twin(model, driver.base, getattr(torch, dtype)))
        before = gradient(model)
        said = driver.chat("a").text
        evaluate(model)
        after = gradient(model)
        built_after_chat = gradient(trainable(resident))
    assert distance(before, expected) < tolerance
    assert distance(after, before) < 1e-3
    assert distance(built_after_chat, before) < 1e-3
    assert driver.chat("a").text == said


@pytest.mark.skipif(not has_avx512bf16(), reason="only such processors repack")
def test_the_same_check_fails_if_bitsandbytes_is_left_to_repack(driver):
    driver.set(dtype="bfloat16")
    driver.add("a", quantization="4bit")
    with driver.busy("a") as (resident, _):
        model = trainable(resident)
        before = gradient(model)
        for layer in model.modules():
            if isinstance(layer, Linear4bit):
                layer.support_avx512bf16_for_cpu = True
        evaluate(model)
        assert distance(gradient(model), before) > 0.5


def test_the_serving_layout_gives_the_training_layouts_logits(driver, tmp_path):
    base = make_base(tmp_path / "biased", "qwen2")
    tensors = {name: tensor + name.endswith("bias") for name, tensor in load_file(base / "model.safetensors").items()}
    save_file(tensors, base / "model.safetensors")
    # Our own kernels would leave the weights unpacked.
    driver.set(dtype="bfloat16", tuned_path=False)
    driver.add("a", base, quantization="4bit")
    with driver.busy("a") as (resident, _), torch.no_grad():
        trees = (share_weights(resident.stage.weights.model, for_serving=serving) for serving in (True, False))
        assert distance(*(tree(input_ids=TOKENS).logits.float() for tree in trees)) < 0.05
