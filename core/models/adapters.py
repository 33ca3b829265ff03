"""Load adapters: plain LoRA as bare matrices that can be batched, anything else as a PEFT model."""

import math
import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, PeftModel, PeftModelForCausalLM, set_peft_model_state_dict
from safetensors.torch import load_file

from ..common.errors import DamagedError
from ..common.operation import OperationContext
from ..store.files import sha256_of
from ..store.tables.versions import CONFIG, WEIGHTS
from . import experts
from .adapter_check import LORA_KEY
from .adapter_names import PREFIX, ModelNames, changes_experts, layer_of, pattern_value
from .folder import tensor_shapes
from .loading import Weights, exclusive, synchronize
from .sharing import share_weights, storage_bytes

# Any other option that is set may change the arithmetic, including ones that a later PEFT adds.
_PLAIN_OPTIONS = frozenset(
    (
        "alpha_pattern", "auto_mapping", "base_model_name_or_path", "eva_config", "exclude_modules", "fan_in_fan_out",
        "inference_mode", "init_lora_weights", "layers_pattern", "layers_to_transform", "lora_alpha", "lora_dropout",
        "megatron_core", "peft_type", "peft_version", "qalora_group_size", "r", "rank_pattern", "revision",
        "target_modules", "task_type", "use_rslora",
    )
)  # fmt: skip
_ALIGNMENT = 32


@dataclass(eq=False)
class Adapter:
    bytes: int
    layers: dict[str, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)
    """A layer's name -> ([in, rank], [rank, out]), the scale folded into the second."""
    tree: Any = None
    note: str | None = None
    digest: str = field(default_factory=lambda: secrets.token_hex(16))
    """Of the files that it came from: the same weights at another alpha are another adapter."""
    sha256: str | None = None
    """Of the weights' file, taken as it was loaded."""
    fleeting: bool = False
    """A running job's weights, which will not come again."""

    @cached_property
    def ranks(self) -> set[int]:
        return {len(up) for _, up in self.layers.values()}


class LoRAPair(NamedTuple):
    """One layer's LoRA, which adds `scale * up @ down` to its weight. `down` is [rank, in], `up` [out, rank]."""

    down: torch.Tensor
    up: torch.Tensor
    scale: float


def lora_pairs(config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, LoRAPair]:
    """Return a plain LoRA's matrices and scales, by the layer's name."""
    pairs = {}
    for name, down in tensors.items():
        if (match := LORA_KEY.fullmatch(name)) and match[2] == "A":
            alpha = pattern_value(config, "alpha_pattern", match[1])
            scale = alpha / (math.sqrt(len(down)) if config.get("use_rslora") else len(down))
            pairs[match[1]] = LoRAPair(down, tensors[name.replace(".lora_A.", ".lora_B.")], scale)
    return pairs


def why_not_stackable(config: dict[str, Any], names: list[str]) -> str | None:
    for option, value in config.items():
        if value and value != "none" and option not in _PLAIN_OPTIONS:
            return f"it uses {option}"
    # An expert sees only the tokens routed to it, so its rows are not the batch's rows.
    odd = next((name for name in names if not LORA_KEY.fullmatch(name) or ".experts" in name), None)
    return odd and f"it holds {odd}"


def expected_bytes(weights: Weights, folder: Path) -> int:
    translation = ModelNames.of_model(weights.model).read(folder, text_only=True)
    shapes = translation.apply(tensor_shapes(folder / WEIGHTS))
    count = sum(map(math.prod, shapes.values()))
    if why_not_stackable(translation.config, list(shapes)):
        return 4 * count + copied_bytes(weights, folder)
    return weights.dtype.itemsize * count


def copied_bytes(weights: Weights, folder: Path | None) -> int:
    """Return the memory of the base's weights that a PEFT model cannot share. `folder` is its adapter's, if saved."""
    needs_floats = folder and changes_experts(tensor_shapes(folder / WEIGHTS))
    return weights.unpacked_bytes + (experts.dequantized_bytes(weights.model, weights.dtype) if needs_floats else 0)


def translated_adapter(
    model: Any, folder: Path, *, text_only: bool = True
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Read an adapter's config and tensors, under a model's names."""
    translation = ModelNames.of_model(model).read(folder, text_only=text_only)
    return translation.config, translation.apply(load_file(folder / WEIGHTS))


def with_adapter(model: Any, config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> Any:
    """Wrap a model, which is changed, in PEFT. The adapter must have been translated for it."""
    if changes_experts(tensors):
        experts.dequantize(model, model.get_input_embeddings().weight.dtype)
    options = LoraConfig.from_peft_type(**LoraConfig.check_kwargs(**config))
    tree = (PeftModelForCausalLM if options.task_type == "CAUSAL_LM" else PeftModel)(model, options)
    set_peft_model_state_dict(tree, tensors)
    return tree


def load_adapter(weights: Weights, folder: Path, task: OperationContext) -> Adapter:
    config, tensors = translated_adapter(weights.model, folder)
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise DamagedError(f"The adapter in {folder} holds NaN or infinite weights. Use another version.")
    sha256 = sha256_of(folder / WEIGHTS)
    if reason := why_not_stackable(config, list(tensors)):
        with exclusive(weights.device, task):
            tree = with_adapter(share_weights(weights.model), config | {"inference_mode": True}, tensors).eval()
        for layer in tree.modules():
            if hasattr(layer, "init_8bit_state"):
                layer.register_forward_pre_hook(_keep_8bit_scales)
        note = f"It decodes alone, as {reason}."
        synchronize(weights.device_bytes)
        return Adapter(storage_bytes(tree, beyond=weights.model), tree=tree, note=note, sha256=sha256)
    adapter = stackable(config, tensors, weights)
    adapter.digest, adapter.sha256 = sha256_of(folder / CONFIG) + sha256, sha256
    return adapter


def stackable(config: dict[str, Any], tensors: dict[str, torch.Tensor], weights: Weights) -> Adapter:
    """Copy plain LoRA matrices, given under PEFT's names, into an adapter that can be batched."""
    places = _places(tensors, weights)

    def place(name: str, scale: float) -> torch.Tensor:
        return places[name].view(tensors[name].T.shape).copy_(tensors[name].T.float() * scale)

    layers = {
        layer: (place(f"{PREFIX}{layer}.lora_A.weight", 1), place(f"{PREFIX}{layer}.lora_B.weight", pair.scale))
        for layer, pair in lora_pairs(config, tensors).items()
    }
    synchronize(weights.device_bytes)
    return Adapter(sum(down.nbytes + up.nbytes for down, up in layers.values()), layers)


def _keep_8bit_scales(layer: Any, _: Any) -> None:
    """Keep an 8-bit layer from starting afresh, and losing its scales, after DoRA has read its weight."""
    if layer.weight.SCB is None:
        layer.weight.CB = None


def _places(tensors: dict[str, torch.Tensor], weights: Weights) -> dict[str, torch.Tensor]:
    """Allocate the matrices in one padded buffer on each device: the kernels read a little past a matrix's end."""
    on_device, places = defaultdict(list), dict[str, torch.Tensor]()
    for name in tensors:
        device = weights.model.get_submodule(layer_of(name)).weight.device if weights.is_spread else weights.device
        on_device[device].append(name)
    for device, names in on_device.items():
        sizes = [tensors[name].numel() + -tensors[name].numel() % _ALIGNMENT for name in names]
        memory = torch.zeros(sum(sizes) + _ALIGNMENT, device=device, dtype=weights.dtype).split([*sizes, _ALIGNMENT])
        places |= {name: part[: tensors[name].numel()] for name, part in zip(names, memory, strict=False)}
    return places
