"""Liger's or Unsloth's kernels, put into a worker's model and proved. Never for the engine's own process.

What they patch cannot be undone, so any failure here ends the worker, and the engine starts one without them.
"""

import importlib
import os
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from ...schema.errors import GreenroomError
from ..control import HaltedError
from ..fast.forward import difference, trial
from ..lora import OWN

_UNSLOTH_MLPS = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "granite"), "apply_lora_mlp_swiglu"),
    **dict.fromkeys(("gemma", "gemma2"), "apply_lora_mlp_geglu_approx"),
}
"""As its `patch_peft_model` chooses."""


def _unsupported(tree: Any) -> GreenroomError:
    return GreenroomError(f"it has no kernels for {tree.config.model_type} models")


def _liger(tree: Any) -> None:
    liger = importlib.import_module("liger_kernel.transformers.monkey_patch")
    if tree.config.model_type not in liger.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise _unsupported(tree)
    # Its loss would replace the forward pass that TRL and the fast path answer.
    liger._apply_liger_kernel_to_instance(model=tree, fused_linear_cross_entropy=False, cross_entropy=False)


def _unsloth(tree: Any) -> None:
    """Only its fused LoRA MLP. Its own loader replaces the forward pass of every model, the engine's too."""
    if not (name := _UNSLOTH_MLPS.get(tree.config.model_type)):
        raise _unsupported(tree)
    mlps = [layer.mlp for layer in tree.base_model.layers]
    layers = [getattr(mlp, kind) for mlp in mlps for kind in ("gate_proj", "up_proj", "down_proj")]
    if tree.dtype == torch.float32 or not all(hasattr(one, "lora_A") and one.base_layer.bias is None for one in layers):
        raise GreenroomError("it needs 16-bit arithmetic, and an adapter but no bias on all of the MLP's layers")
    os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
    forward = getattr(importlib.import_module("unsloth.kernels"), name)
    for mlp in mlps:
        mlp.forward = MethodType(forward, mlp)


def _left_out(model: Any, expected: torch.Tensor, found: torch.Tensor) -> str | None:
    """In 16 bits the whole gradient is allowed enough error to hide a layer that gets none."""
    sizes = {name: weight.numel() for name, weight in model.named_parameters() if weight.requires_grad}
    plain, patched = (gradient.split(list(sizes.values())) for gradient in (expected, found))
    lost = (name for name, one, other in zip(sizes, plain, patched, strict=True) if one.any() and not other.any())
    return next((f"it would not train {name}" for name in lost), None)


def patch(library: str, model: Any, autocast: Callable[[], Any]) -> None:
    """For a PEFT model that a trainer has taken. An error's text says why not, and follows 'as'."""
    tree, training = model.get_base_model(), model.training
    # A new adapter adds nothing, and would pass with kernels that left it out.
    ups = {weight: weight.data for name, weight in model.named_parameters() if f".lora_B.{OWN}." in name}
    generator = torch.Generator().manual_seed(0)
    for weight in ups:
        weight.data = weight.data + 0.02 * torch.randn(weight.shape, generator=generator).to(weight)
    try:
        with autocast():
            expected = trial(model.eval())
        {"liger": _liger, "unsloth": _unsloth}[library](tree)
        with autocast():
            found = trial(model)
        reason = difference(tree, expected, found) or _left_out(model, expected[1], found[1])
    except (GreenroomError, HaltedError):
        raise
    except (Exception, SystemExit) as error:
        reason = f"it failed ({type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]})"
    if reason:
        raise GreenroomError(reason)
    for weight, data in ups.items():
        weight.data = data
    model.train(training)
