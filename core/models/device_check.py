"""Check a real device's 4-bit arithmetic, and measure its speed."""

import functools
import time

import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit

from ..common.errors import GreenroomError
from ..common.operation import OperationContext
from . import cpu_layout
from .loading import choose_dtype, exclusive, torch_device
from .sharing import share_weights

_SIZE = 256
_TOLERANCE = 0.03


def try_device(device_id: str, dtype_setting: str) -> str:
    """Check a 4-bit layer's outputs and gradients against its dequantized weights, and describe the result."""
    device = torch_device(device_id)
    dtype, reason = choose_dtype(dtype_setting, device)
    with exclusive(device, OperationContext()):
        layer = Linear4bit(_SIZE, _SIZE, bias=False, compute_dtype=dtype, quant_type="nf4").to(device).eval()
        inputs = torch.randn(4, _SIZE, device=device, dtype=dtype)
    weight = dequantize_4bit(layer.weight.data, layer.weight.quant_state).float()
    _, notes = cpu_layout.arrange(layer, device, dtype)
    served = share_weights(layer, for_serving=True)(inputs)
    share_weights(layer)(inputs.requires_grad_()).sum().backward()
    for what, found, expected in (
        ("outputs", served, inputs.detach().float() @ weight.T),
        ("gradients", inputs.grad, weight.sum(dim=0).expand(4, -1)),
    ):
        if found is None or not (found.float() - expected).norm() <= _TOLERANCE * expected.norm():
            raise GreenroomError(f"4-bit {what} are wrong on this device. Use 8-bit or unquantized models.")
    return " ".join([reason, "4-bit outputs and gradients match their dequantized weights.", *notes])


@functools.cache
def product_speed(device_id: str, dtype_setting: str) -> float:
    """Measure floating-point operations a second in a matrix product, at the best of a few tries."""
    device = torch_device(device_id)
    size = 4096 if device.type == "cuda" else 512
    matrix, times = torch.ones(size, size, device=device, dtype=choose_dtype(dtype_setting, device)[0]), []
    for _ in range(8):
        started = time.perf_counter()
        # Reading a value waits for a GPU to finish.
        float((matrix @ matrix)[0, 0])
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
