"""Copy a model's modules while sharing its frozen tensors."""

import copy
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from bitsandbytes.functional import QuantState
from bitsandbytes.nn import Int8Params, Params4bit

from .cpu_layout import shorten_calls, unpack_tree
from .skinny_gemm import spread_over_threads


@torch.inference_mode(False)
def share_weights(model: Any, *, for_serving: bool = False) -> Any:
    """Return a copy on the same tensors, which can be wrapped, cast or trained without changing any other.

    Only our own serving code understands the packed layout, so every other user gets the plain one.
    """
    shared: dict[int, Any] = {id(item): item for item in itertools.chain(_side_data(model), model.buffers())}
    # Wrappers of its own, so that `parameter.data = ...` in one tree does not reach the others.
    shared.update({id(parameter): _rewrap(parameter) for parameter in model.parameters()})
    tree = copy.deepcopy(model, shared)
    if for_serving:
        shorten_calls(tree)
        spread_over_threads(tree)
    else:
        unpack_tree(tree)
    return tree


def _rewrap(parameter: Any) -> Any:
    if isinstance(parameter, Params4bit):
        wrapper = copy.copy(parameter)
        wrapper.module = None
        return wrapper
    if isinstance(parameter, Int8Params):
        return Int8Params(parameter.data, requires_grad=False, CB=parameter.CB, SCB=parameter.SCB)
    return torch.nn.Parameter(parameter.data, requires_grad=False)


def _side_data(model: Any) -> Iterator[Any]:
    """Yield what quantized layers keep outside their parameters."""
    for module in model.modules():
        yield from (value for value in vars(module).values() if isinstance(value, QuantState))
        if hasattr(module, "init_8bit_state"):
            yield from (module.state.CB, module.state.SCB)
    yield from (parameter.quant_state for parameter in model.parameters() if isinstance(parameter, Params4bit))


def _storages(model: Any) -> dict[tuple[torch.device, int], int]:
    items = itertools.chain(model.parameters(), model.buffers(), _side_data(model))
    tensors = (item.absmax if isinstance(item, QuantState) else item for item in items if item is not None)
    storages = (tensor.untyped_storage() for tensor in tensors)
    return {(storage.device, storage.data_ptr()): storage.nbytes() for storage in storages}


def device_bytes(model: Any) -> dict[torch.device, int]:
    sizes: Counter[torch.device] = Counter()
    for (device, _), size in _storages(model).items():
        sizes[device] += size
    return sizes


def storage_bytes(model: Any, *, beyond: Any = None) -> int:
    """Return the memory that a model's tensors take, leaving out those that it shares with `beyond`."""
    shared = _storages(beyond) if beyond is not None else {}
    return sum(size for address, size in _storages(model).items() if address not in shared)
