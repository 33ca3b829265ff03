"""The batched lane is used only on a model where it has just given the plain forward pass's numbers."""

from typing import Any

import torch

from ..models.loading import Weights
from ..models.runtime import is_out_of_memory, poisons_cuda
from . import attention
from .generation import Generation
from .lanes import BatchedLane
from .stack import AdapterStack

_PROMPT_LENGTHS = (9, 4)
_STEPS = 2


def why_not_by_design(tree: Any) -> str | None:
    """What keeps a model from attention of our own, in serving or in training."""
    config = tree.config.get_text_config()
    if kinds := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(kinds))} layers"
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "its position encoding depends on the longest sequence in a batch"
    return None


def why_not_by_layers(tree: Any, windows: list[int | None]) -> str | None:
    """After a trial, given the window of each layer that came to our attention function."""
    config = tree.config.get_text_config()
    if len(windows) != config.num_hidden_layers:
        return "not all of its layers use transformers' attention interface"
    # A trial is shorter than any window, so the numbers alone would not show one being ignored.
    layer_types = getattr(config, "layer_types", None)
    slides = "sliding_attention" in layer_types if layer_types else getattr(config, "sliding_window", None)
    return "its layers do not pass on their sliding window" if slides and not any(windows) else None


def switch_to_batching(tree: Any, stack: AdapterStack, weights: Weights) -> str | None:
    """Give the tree our attention, or leave it as it was and return the reason."""
    if reason := why_not_by_design(tree):
        return reason
    config, plain = tree.config.get_text_config(), tree.config._attn_implementation
    numbers = torch.Generator().manual_seed(0)
    texts = [torch.randint(config.vocab_size, (n + _STEPS,), generator=numbers) for n in _PROMPT_LENGTHS]
    expected = torch.stack(
        [tree(input_ids=text[None].to(weights.device), use_cache=False).logits[0, -1] for text in texts]
    )
    tree.config._attn_implementation = attention.NAME
    try:
        reason = _compare(BatchedLane(tree, stack, weights.device, 0), texts, expected.float(), tree, weights)
    except Exception as error:
        if is_out_of_memory(error) or poisons_cuda(error):
            raise
        reason = f"the batched path failed on it ({error})"
    if reason:
        tree.config._attn_implementation = plain
    return reason


def _compare(
    lane: BatchedLane, texts: list[torch.Tensor], expected: torch.Tensor, tree: Any, weights: Weights
) -> str | None:
    for text in texts:
        lane.join(Generation(text[:-_STEPS].tolist(), len(text)))
    for _ in range(_STEPS):
        for member, text in zip(lane.members, texts, strict=True):
            member.tokens.append(int(text[len(member.tokens)]))
        logits = lane.step().float()
    if reason := why_not_by_layers(tree, list(lane.cache.windows.values())):
        return reason
    exact = weights.dtype == torch.float32 and not getattr(tree, "is_loaded_in_8bit", False)
    error = float((logits - expected).norm() / expected.norm())
    return None if error <= (1e-3 if exact else 0.15) else f"the batched path's logits were off by {error:.1%}"
