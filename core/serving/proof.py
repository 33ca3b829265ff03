"""A fast path is used only on a model where it has just given the plain forward pass's numbers."""

from typing import Any

import torch

from ..models import family
from ..models.adapters import Adapter, stackable
from ..models.loading import Weights
from ..models.sharing import borrow
from .generation import Generation
from .lanes import Lane
from .stack import AdapterStack

_PROMPT_LENGTHS = (17, 4)
_STEPS = 2


def why_not_by_design(tree: Any) -> str | None:
    """What keeps a model from attention of our own, in serving or in training."""
    config = tree.config.get_text_config()
    if kinds := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(kinds))} layers"
    if family.varies_with_length(config):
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


def trial_adapter(weights: Weights, numbers: torch.Generator) -> Adapter | None:
    """On the last layer, where it is strong enough to be missed and cannot upset the rest."""
    if family.why_not_known(weights.model):
        return None
    tensors = {}
    for name in (*family.QKV, *family.OUT, *family.GATE_UP, *family.DOWN):
        path = f"model.layers.{len(weights.model.model.layers) - 1}.{name}"
        layer = weights.model.get_submodule(path)
        for letter, shape in (("A", (2, layer.in_features)), ("B", (layer.out_features, 2))):
            matrix = torch.randn(shape, generator=numbers, dtype=torch.float32)
            tensors[f"base_model.model.{path}.lora_{letter}.weight"] = matrix * shape[1] ** -0.5
    return stackable({"lora_alpha": 1}, tensors, weights)


class Proof:
    """Two short texts, one with an adapter, and their logits from transformers with no cache."""

    def __init__(self, weights: Weights) -> None:
        tree, numbers = borrow(weights.model, for_serving=True), torch.Generator().manual_seed(0)
        stack, vocabulary = AdapterStack(tree, weights.device), tree.config.get_text_config().vocab_size
        self._texts = [torch.randint(vocabulary, (n + _STEPS,), generator=numbers).tolist() for n in _PROMPT_LENGTHS]
        self._adapters, expected = (None, trial_adapter(weights, numbers)), []
        for text, adapter in zip(self._texts, self._adapters, strict=True):
            stack.select_one(adapter)
            expected.append(tree(input_ids=torch.tensor([text], device=weights.device), use_cache=False).logits[0, -1])
        self._expected = torch.stack(expected).float()
        exact = weights.dtype == torch.float32 and not getattr(tree, "is_loaded_in_8bit", False)
        self._tolerance = 1e-3 if exact else 0.15

    def why_not(self, lane: Lane) -> str | None:
        members = [
            Generation(text[:-_STEPS], len(text), adapter)
            for text, adapter in zip(self._texts, self._adapters, strict=True)
        ]
        for member in members:
            lane.join(member)
        while any(map(lane.unread, members)):
            lane.step()
        for _ in range(_STEPS):
            for member, text in zip(members, self._texts, strict=True):
                member.tokens.append(text[len(member.tokens)])
            _, logits = lane.step()
        lane.clear()
        error = float((logits.float() - self._expected).norm() / self._expected.norm())
        return None if error <= self._tolerance else f"its logits were off by {error:.1%}"
