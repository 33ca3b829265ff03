"""The runners, tried on a small random model on a real device, for `greenroom doctor`."""

import torch
from bitsandbytes.nn import Linear4bit
from transformers import LlamaConfig, LlamaForCausalLM

from ..common.errors import GreenroomError
from ..common.operation import OperationContext
from ..models.loading import Weights, choose_dtype, exclusive, make_ready, torch_device
from . import failed_trials
from .device import open_device
from .runners.select import Trials, candidates

_SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}


def _small_base(device_id: str, dtype_setting: str) -> Weights:
    device = torch_device(device_id)
    dtype, _ = choose_dtype(dtype_setting, device)
    with exclusive(device, OperationContext()):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=512, num_hidden_layers=2, **_SIZES)).to(dtype)
        for name, layer in list(model.model.layers.named_modules()):
            if isinstance(layer, torch.nn.Linear):
                sizes = (layer.in_features, layer.out_features)
                model.model.layers.set_submodule(name, Linear4bit(*sizes, False, dtype, quant_type="nf4"))
        return make_ready(model.to(device), dtype, True, [])


def try_runners(device_id: str, dtype_setting: str) -> str:
    """Say which runners work. Raises if one that this device ought to run does not.

    Failures on record are forgotten, so that a base which is loaded later has its trial again.
    """
    failed_trials.forget_all()
    weights, passed, absent = _small_base(device_id, dtype_setting), [], []
    device = open_device(weights.device)
    with torch.inference_mode(), device.stream():
        trials = Trials(weights, device, OperationContext())
        for candidate in candidates(weights, device):
            if candidate.why_not:
                absent.append(f" Not available: {candidate.name}, as {candidate.why_not}.")
            elif isinstance(reason := trials.run(candidate), str):
                raise GreenroomError(f"Models will not use {candidate.name}, as {reason}. They take a slower path.")
            else:
                passed.append(candidate.name)
    return f"These give the plain forward pass's logits: {', '.join(passed)}.{''.join(absent)}"
