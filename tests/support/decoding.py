"""Requests put straight to an engine, and PEFT's logits to hold them against."""

import copy

import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit, Linear8bitLt
from peft import PeftModel

from greenroom.core.inference.sequence import Sequence
from greenroom.core.models import experts
from greenroom.core.models.sharing import share_weights
from tests.support.families import whole_model

STEPS = 6


def prompt(number, length=None):
    return torch.randint(256, (length or 3 + 2 * number,), generator=torch.Generator().manual_seed(number)).tolist()


def generate(driver, names, prompts=None, steps=None):
    """Submit one request for each archetype in the same instant, and wait for them all."""
    sequences = []
    for number, name in enumerate(names):
        with driver.busy(name) as (resident, engine):
            tokens = prompts[number] if prompts else prompt(number)
            sequences.append(
                Sequence(list(tokens), len(tokens) + (steps[number] if steps else STEPS), resident.adapter)
            )
    with driver.busy(names[0]):
        engine.submit(*sequences)
        for sequence in sequences:
            sequence.result()
    return sequences


def gap(base, adapter, sequence, rows):
    """The largest difference from the logits of PEFT reading the whole text alone, with no cache."""
    model = whole_model(base, dtype=torch.float32, attn_implementation="eager")
    model = PeftModel.from_pretrained(model, adapter, torch_device="cpu") if adapter else model
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([sequence.tokens[:-1]])).logits[0, -len(rows[sequence]) :]
    return float((torch.stack(rows[sequence]) - expected).abs().max())


def add_cast(driver, adapters, base=None):
    return [driver.add(f"a{number}", base, adapter).name for number, adapter in enumerate(adapters)]


def dequantized(weights):
    """A tree of the base in plain float32 layers."""
    tree = share_weights(weights.model)
    for name, layer in list(tree.named_modules()):
        if isinstance(layer, Linear4bit | Linear8bitLt):
            plain = torch.nn.Linear(layer.in_features, layer.out_features, bias=False)
            plain.weight.data, plain.bias = _float_weight(layer), layer.bias
            tree.set_submodule(name, plain)
    experts.dequantize(tree, torch.float32)
    tree.is_loaded_in_4bit = tree.is_loaded_in_8bit = tree.is_quantized = False
    return torch.nn.Module.float(tree)


def _float_weight(layer):
    if isinstance(layer, Linear8bitLt):
        return layer.state.CB * layer.state.SCB[:, None] / 127
    state = copy.copy(layer.weight.quant_state)
    state.dtype = torch.float32
    return dequantize_4bit(layer.weight.data, state)


def divergence(exact, logits):
    """The mean KL divergence, in nats."""
    expected, found = (each.double().log_softmax(-1) for each in (exact, logits))
    return float((expected.exp() * (expected - found)).sum(-1).mean())
