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
    """`thinned` is the input after dropout, or None for the input itself."""

    @staticmethod
    def forward(
        context: Any,
        inputs: torch.Tensor,
        thinned: torch.Tensor | None,
        down: torch.Tensor,
        up: torch.Tensor,
        scale: float,
        base: Any,
    ) -> torch.Tensor:
        dtype, source = inputs.dtype, (inputs if thinned is None else thinned).flatten(0, -2)
        down, up = down.to(dtype), up.to(dtype)
        narrow = source @ down.T
        output = inputs.new_empty(*inputs.shape[:-1], len(up))
        flat = torch.mm(inputs.flatten(0, -2), _weight(base, dtype).T, out=output.view(-1, len(up)))
        flat.addmm_(narrow, up.T, alpha=scale)
        if base.bias is not None:
            flat.add_(base.bias)
        context.save_for_backward(source, narrow, down, up)
        context.scale, context.base, context.shape, context.is_thinned = scale, base, inputs.shape, thinned is not None
        return output

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        source, narrow, down, up = context.saved_tensors
        gradient = gradient.flatten(0, -2)
        through = (gradient @ up).mul_(context.scale)
        of_inputs = of_thinned = None
        if context.needs_input_grad[0]:
            of_inputs = gradient @ _weight(context.base, gradient.dtype)
            if context.is_thinned:
                of_thinned = (through @ down).view(context.shape)
            else:
                of_inputs.addmm_(through, down)
            of_inputs = of_inputs.view(context.shape)
        # Autograd raises these two to the masters' precision.
        return of_inputs, of_thinned, through.T @ source, gradient.T @ narrow.mul(context.scale), None, None


def _forward(layer: Any, inputs: torch.Tensor) -> Any:
    if layer.disable_adapters:
        return layer.base_layer(inputs)
    (name,) = layer.active_adapters
    thinned = layer.lora_dropout[name](inputs)
    matrices = layer.lora_A[name].weight, layer.lora_B[name].weight
    return _FusedLoRALinear.apply(  # type: ignore[no-untyped-call]
        inputs, None if thinned is inputs else thinned, *matrices, layer.scaling[name], layer.base_layer
    )


def fuse(model: Any) -> list[Any]:
    """Returns the layers changed, whose `forward` can be deleted again. Others, such as 8-bit ones, stay PEFT's."""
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
