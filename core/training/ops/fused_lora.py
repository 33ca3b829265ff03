"""A LoRA layer as one operation: products in the base's precision over float32 masters, added in place."""

from functools import partial
from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit
from peft.tuners.lora import LoraLayer


def _weight(base: Any, dtype: torch.dtype) -> torch.Tensor:
    weight = base.weight
    plain: torch.Tensor = dequantize_4bit(weight.data, weight.quant_state) if type(base) is Linear4bit else weight
    return plain.to(dtype)


class _FusedLoRALinear(torch.autograd.Function):
    """Computes x Wᵀ + scale · x Aᵀ Bᵀ. `x_dropped` is the input after dropout, or None for the input itself."""

    @staticmethod
    def forward(
        context: Any,
        inputs: torch.Tensor,
        x_dropped: torch.Tensor | None,
        a: torch.Tensor,
        b: torch.Tensor,
        scale: float,
        base: Any,
    ) -> torch.Tensor:
        dtype, source = inputs.dtype, (inputs if x_dropped is None else x_dropped).flatten(0, -2)
        a, b = a.to(dtype), b.to(dtype)
        xa = source @ a.T
        output = inputs.new_empty(*inputs.shape[:-1], len(b))
        flat = torch.mm(inputs.flatten(0, -2), _weight(base, dtype).T, out=output.view(-1, len(b)))
        flat.addmm_(xa, b.T, alpha=scale)
        if base.bias is not None:
            flat.add_(base.bias)
        context.save_for_backward(source, xa, a, b)
        context.scale, context.base, context.shape = scale, base, inputs.shape
        context.has_dropout = x_dropped is not None
        return output

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        source, xa, a, b = context.saved_tensors
        gradient = gradient.flatten(0, -2)
        grad_xa = (gradient @ b).mul_(context.scale)
        grad_inputs = grad_x_dropped = None
        if context.needs_input_grad[0]:
            grad_inputs = gradient @ _weight(context.base, gradient.dtype)
            if context.has_dropout:
                grad_x_dropped = (grad_xa @ a).view(context.shape)
            else:
                grad_inputs.addmm_(grad_xa, a)
            grad_inputs = grad_inputs.view(context.shape)
        # Autograd raises these two to the masters' precision.
        return grad_inputs, grad_x_dropped, grad_xa.T @ source, gradient.T @ xa.mul(context.scale), None, None


def _forward(layer: Any, inputs: torch.Tensor) -> Any:
    if layer.disable_adapters:
        return layer.base_layer(inputs)
    (name,) = layer.active_adapters
    x_dropped = layer.lora_dropout[name](inputs)
    matrices = layer.lora_A[name].weight, layer.lora_B[name].weight
    return _FusedLoRALinear.apply(  # type: ignore[no-untyped-call]
        inputs, None if x_dropped is inputs else x_dropped, *matrices, layer.scaling[name], layer.base_layer
    )


def fuse(model: Any) -> list[Any]:
    """Fuse the plain LoRA layers, and return them so that `forward` can be deleted. 8-bit ones stay PEFT's."""
    layers = [
        layer
        for layer in model.modules()
        if isinstance(layer, LoraLayer)
        and type(layer.base_layer) in (torch.nn.Linear, Linear4bit)
        and not (layer.lora_variant or any(layer.lora_bias.values()))
        and not any(parameter.requires_grad for parameter in layer.base_layer.parameters())
    ]
    for layer in layers:
        layer.forward = partial(_forward, layer)
    return layers
