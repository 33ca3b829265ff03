"""The parity check: a runner answers only on a model and a device where it has just given the plain path's logits."""

import contextlib
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from bitsandbytes.nn import Linear8bitLt
from torch.utils.checkpoint import checkpoint

from ..kernels import reference
from ..kernels.weight import LinearWeight
from ..models import layers
from ..models.adapters import Adapter, stackable
from ..models.loading import Weights
from ..models.routing import fixed_routing
from ..models.sharing import share_weights
from .lora import LoRAManager
from .runners.base import ModelRunner
from .scheduler import Scheduler
from .sequence import Sequence

_TEXTS = ((35, 2), (3, 4), (14, 3))
"""The lengths of each prompt and reply. The first spans blocks, the last crosses into one, and they end in turn."""
_LONG_PROMPT = 70
"""On a GPU, where it costs nothing, the first prompt also spans the attention kernel's tiles."""
_RANKS = (2, 17)
_HEADROOM = 4
"""How many times the plain path's own rounding a runner may be off by."""
_MIN_TOLERANCE = 1e-3
_MAX_TOLERANCE = 0.2
"""On SmolLM2-135M in bfloat16, right runners are off by up to 7%, and one that leaves out a layer's adapter by 36%."""
_TOP_P = 0.5


def trial_adapter(weights: Weights, rank: int) -> Adapter:
    """Make a random adapter on every layer, strong enough to be missed and too weak to upset the model."""
    numbers, tree, tensors = torch.Generator().manual_seed(rank), share_weights(weights.model, for_serving=True), {}
    depth, kinds = tree.config.get_text_config().num_hidden_layers, defaultdict[object, list[str]](list)
    for name, layer in layers.dense_projections(tree).items():
        kinds[re.sub(r"\d+", "", name), layers.features(layer)].append(name)
    for names in kinds.values():
        height, width = layers.features(layer := tree.get_submodule(names[len(names) // 2]))
        probe = torch.randn(1, width, generator=numbers, dtype=weights.dtype)
        strength = float(layer(probe.to(layer.weight.device)).float().square().mean().sqrt()) / depth**0.5
        for letter, shape, scale in (("A", (rank, width), 1), ("B", (height, rank), strength)):
            matrices = torch.randn(len(names), *shape, generator=numbers, dtype=torch.float32) * scale / shape[1] ** 0.5
            for name, matrix in zip(names, matrices, strict=True):
                tensors[f"base_model.model.{name}.lora_{letter}.weight"] = matrix
    return stackable({"lora_alpha": rank}, tensors, weights)


def is_8bit(tree: Any) -> bool:
    return bool(getattr(tree, "is_loaded_in_8bit", False))


@contextlib.contextmanager
def as_reference(tree: Any, *, weight_only: bool) -> Iterator[float]:
    """Make a tree the plain path to compare with. Yields the relative size of its rounding, or 0 in float32.

    8-bit layers round their inputs too, by enough to hide a fault. For a path that does not, `weight_only` stops that.
    """
    # On a base that is spread, a layer has a forward of its own already.
    own = {each: vars(each).get("forward") for each in tree.modules() if weight_only and isinstance(each, Linear8bitLt)}
    for layer in own:
        weight = LinearWeight(layer.state.CB, layer.bias, layer.state.SCB)
        # Checkpointed, or a backward pass would keep the whole model dequantized.
        layer.forward = partial(checkpoint, partial(reference.linear, weight=weight), use_reentrant=False)
    dtype = tree.get_input_embeddings().weight.dtype
    try:
        yield 2**-7 if is_8bit(tree) and not weight_only else 0 if dtype == torch.float32 else torch.finfo(dtype).eps
    finally:
        for layer, forward in own.items():
            del layer.forward
            if forward:
                layer.forward = forward


@contextlib.contextmanager
def other_rounding(tree: Any, bit: float) -> Iterator[None]:
    """Change the last bit of a model's embeddings, so that every later rounding falls another way."""
    numbers = torch.Generator().manual_seed(0)

    def nudge(_: object, __: object, output: torch.Tensor) -> torch.Tensor:
        noise = torch.randn(output.shape, generator=numbers, dtype=torch.float32).to(output.device)
        return (output * (1 + bit / 2 * noise)).to(output.dtype)

    with tree.get_input_embeddings().register_forward_hook(nudge):
        yield


def _error(found: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """Return the largest relative error of any text's logits. A constant added to a row changes no probability."""
    centred = [[each - each.mean(dim=-1, keepdim=True) for each in side] for side in (found, expected)]
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(*centred, strict=True)]).max())


class ParityCheck:
    """Three texts, two of them with adapters, and their logits from transformers with no cache."""

    def __init__(self, weights: Weights) -> None:
        self._weights, numbers = weights, torch.Generator().manual_seed(0)
        tree = share_weights(weights.model, for_serving=True)
        self._prompts = [length for length, _ in _TEXTS]
        if weights.device.type == "cuda":
            self._prompts[0] = _LONG_PROMPT
        vocabulary, replies = tree.config.get_text_config().vocab_size, (reply for _, reply in _TEXTS)
        lengths = (prompt + reply for prompt, reply in zip(self._prompts, replies, strict=True))
        self._texts = [torch.randint(vocabulary, (length,), generator=numbers).tolist() for length in lengths]
        self._adapters = [*(trial_adapter(weights, rank) for rank in _RANKS), None]
        lora = LoRAManager(weights.device, tree)
        with as_reference(tree, weight_only=True) as last_bit, fixed_routing(tree):
            self._expected, rounding = self._plain_logits(tree, lora), 0.0
            if last_bit:
                with other_rounding(tree, last_bit):
                    rounding = _error(self._plain_logits(tree, lora), self._expected)
        self.tolerance = min(max(_MIN_TOLERANCE, _HEADROOM * rounding), _MAX_TOLERANCE)

    def _plain_logits(self, tree: torch.nn.Module, lora: LoRAManager) -> list[torch.Tensor]:
        found = []
        for text, prompt, adapter in zip(self._texts, self._prompts, self._adapters, strict=True):
            lora.select_one(adapter)
            logits = tree(input_ids=torch.tensor([text[:-1]], device=self._weights.device), use_cache=False).logits
            found.append(logits[0, prompt - 1 :].float().cpu())
        return found

    def why_not(self, runner: ModelRunner) -> str | None:
        """Feed the texts through the runner and its sampler, and say what was wrong, if anything was."""
        # bitsandbytes' 8-bit layers are not on trial, and their rounding would hide a fault in what is.
        plain = as_reference(runner.tree, weight_only=True) if runner.tree else contextlib.nullcontext()
        with plain, runner.fixed_routing():
            return self._why_not(runner)

    def _why_not(self, runner: ModelRunner) -> str | None:
        texts = {
            Sequence(text[:prompt], len(text), adapter, temperature=number, top_p=_TOP_P, rng=random.Random(0)): text
            for number, (text, prompt, adapter) in enumerate(
                zip(self._texts, self._prompts, self._adapters, strict=True)
            )
        }
        scheduler = Scheduler(runner.trial_pools(), runner.limits, lambda: len(texts))
        found, sampled_right = {sequence: list[torch.Tensor]() for sequence in texts}, True
        for sequence in texts:
            scheduler.add(sequence)
        while batch := scheduler.schedule():
            logits = runner.forward(batch, None)
            samples = runner.sampler.sample(logits, list(batch.sampled)).read() if batch.sampled else []
            for sequence, row, (token, logprob) in zip(batch.sampled, logits.float().cpu(), samples, strict=True):
                found[sequence].append(row)
                sampled_right &= _is_possible(row, sequence.temperature, int(token), logprob)
                if finish := sequence.accept(texts[sequence][len(sequence.tokens)], 0):
                    scheduler.finish(sequence, finish)
        scheduler.settle()
        runner.clear()
        if not (error := _error([torch.stack(rows) for rows in found.values()], self._expected)) <= self.tolerance:
            return f"its logits were off by {error:.1%}"
        return None if sampled_right else "its sampler drew wrongly"


def _is_possible(logits: torch.Tensor, temperature: float, token: int, logprob: float) -> bool:
    """Say whether a token is in the nucleus, with the log-probability that was given for it."""
    if not 0 <= token < len(logits):
        return False
    if not temperature:
        return bool(logits[token] == logits.max())
    logprobs = (logits / temperature).log_softmax(dim=-1)
    return bool(abs(logprobs[token] - logprob) < 1e-2 and logprobs[logits > logits[token]].exp().sum() < _TOP_P + 1e-2)
