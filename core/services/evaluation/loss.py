"""Measures a version's loss on given tokens, by the plain forward pass over the weights that serve."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from ...common.errors import DamagedError, InvalidInputError
from ...data.lengths import measure
from ...data.rendering import IGNORED, Example
from ...inference.lora import LoRAManager
from ...models.bases import Base
from ...models.loaded import LoadedAdapter
from ...models.pool import ModelPool
from ...models.sharing import share_weights

# The logits as they come, in float32, and their log-softmax.
_BYTES_FOR_A_LOGIT = 12


@contextlib.contextmanager
def measuring(
    pool: ModelPool, base: Base, resident: LoadedAdapter
) -> Iterator[Callable[[Sequence[Example]], tuple[float, int]]]:
    """Yield a function from a row's sequences to the mean loss of their labelled tokens, and the number of those."""
    weights, adapter, shape = resident.stage.weights, resident.adapter, base.folder.shape
    tree = adapter.tree if adapter else None
    if tree is None:
        tree = share_weights(weights.model, for_serving=True)
        LoRAManager(weights.device, tree).select_one(adapter)
    trims = "logits_to_keep" in inspect.signature(weights.model.forward).parameters

    @torch.inference_mode()
    def total(example: Example) -> float:
        length, first = measure(example)
        kept = length - first + 1
        logit_bytes = _BYTES_FOR_A_LOGIT * shape.vocabulary * (kept if trims else length)
        resize(logit_bytes + shape.cache_bytes(length, weights.dtype.itemsize))
        ids = torch.tensor([example.input_ids], device=weights.device)
        logits = tree(input_ids=ids, use_cache=False, **({"logits_to_keep": kept} if trims else {})).logits[0, -kept:-1]
        labels = torch.tensor(example.labels[first:], device=logits.device)
        return float(torch.nn.functional.cross_entropy(logits.float(), labels, ignore_index=IGNORED, reduction="sum"))

    def loss_of(examples: Sequence[Example]) -> tuple[float, int]:
        count = sum(label != IGNORED for example in examples for label in example.labels)
        if not count:
            raise InvalidInputError("Its reply is not within max_length or the context.")
        loss = sum(total(example) for example in examples if max(example.labels) != IGNORED) / count
        if not math.isfinite(loss):
            raise DamagedError(f"The loss of {resident.role.label} is not a number. Try the dtype setting float32.")
        return loss, count

    with pool.reserve(resident.stage, "cache", f"The benchmark of {resident.role.label}") as resize:
        yield loss_of
