"""Plans how the CUDA path runs a micro-batch, and the memory that this takes, without importing torch."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

from ...models.memory.dims import ModelDims

_BUCKETS = (64, 128, 256, 384, 512, 768, 1024, 1280, 1536, 2048)
_GRAPH_TOKENS = _BUCKETS[-1]
"""Beyond this many tokens a fast card's arithmetic takes longer than launching its kernels."""
HEAD_ROWS = 512
"""Predictions whose logits exist at once."""
SPREAD = 1.25
"""Few steps have more than this many times the mean's tokens."""
_MAX_TOKENS = 8192
"""A larger micro-batch would be no faster."""
_MAX_KEYS_PER_TOKEN = 8


def token_bucket(tokens: int) -> int:
    return _BUCKETS[bisect.bisect_left(_BUCKETS, tokens)]


class StepPlan(NamedTuple):
    tokens: int
    """The most tokens in a micro-batch, with shared ones counted once. A longer row goes alone."""
    keys: int
    """The most tokens in a micro-batch, with shared ones counted for each row."""
    checkpointed: int = 0
    """The layers that keep only their input, and are computed again for the backward pass."""
    offload: bool = False
    """Whether those inputs wait in the host's memory."""
    graphs: bool = False

    @property
    def graph_tokens(self) -> int:
        """The most tokens in a micro-batch that is replayed from a graph."""
        return token_bucket(min(self.tokens, _GRAPH_TOKENS)) if self.graphs else 0

    def describe(self) -> str:
        words = f"up to {self.tokens:,} tokens"
        if self.checkpointed:
            words += f", with {self.checkpointed} of the layers checkpointed{' and offloaded' if self.offload else ''}"
        return f"{words}, replayed from CUDA graphs" if self.graphs else words

    def activation_bytes(self, shape: ModelDims, rank: int, width: int) -> int:
        """Return the peak of a pass. Graphs keep memory of their own, beside that of passes that are not replayed."""
        sizes = [max(self.tokens, self.graph_tokens), *[self.graph_tokens] * self.graphs]
        return width * sum(self._peak_floats(shape, rank, tokens) for tokens in sizes)

    def _peak_floats(self, shape: ModelDims, rank: int, tokens: int) -> int:
        hidden, wide, queries, keys = shape.hidden, shape.intermediate, shape.query_width, shape.kv_width
        kept = (shape.layers - self.checkpointed) * (2 * hidden + 2 * queries + 2 * keys + 2 * wide + 7 * rank)
        inputs = 0 if self.offload else self.checkpointed * hidden
        # These come one after another. A dequantized weight comes with the second and the third.
        passing = (
            2 * min(tokens, HEAD_ROWS) * shape.vocabulary + 3 * tokens * hidden,
            tokens * (2 * hidden + 4 * wide),
            tokens * (5 * hidden + wide) + 2 * wide * hidden,
            tokens * (2 * hidden + 5 * queries - 2 * wide) + self.keys * (2 * queries + 4 * keys),
        )
        return tokens * (kept + inputs) + max(passing)


def adapter_bytes(shape: ModelDims, rank: int, width: int) -> int:
    """Return what the adapter takes between micro-batches.

    A weight has a float32 value, gradient and two moments. In the base's precision it has a value, a gradient, and
    the inference engine's copy.
    """
    return rank * shape.lora_weights * (16 + 3 * width)


def step_plans(
    layers: int, least: int, usual: int, keys: int, *, checkpointing: bool | None, graphs: bool
) -> Iterator[StepPlan]:
    """Yield plans from the fastest to the smallest.

    `least` is the tokens of the longest row, `usual` those of most steps, and `keys` a step's with nothing shared.
    `checkpointing` is the recipe's key: True is every layer from the start, and False only as a last resort.
    """

    def plan(tokens: int, checkpointed: int) -> StepPlan:
        return StepPlan(tokens, max(tokens, min(keys, _MAX_KEYS_PER_TOKEN * tokens)), checkpointed)

    # The last layer's activations are needed at once, so checkpointing it would save nothing.
    tokens, checkpointed = max(least, min(usual, _MAX_TOKENS)), layers - 1 if checkpointing else 0
    if graphs and usual <= SPREAD * _GRAPH_TOKENS:
        yield plan(tokens, checkpointed)._replace(graphs=True)
    yield plan(tokens, checkpointed)
    # Down to this size, more micro-batches cost less than computing layers twice.
    efficient = max(least, _GRAPH_TOKENS if checkpointing is None else 0)
    while tokens > efficient:
        yield plan(tokens := max(efficient, tokens // 2), checkpointed)
    while checkpointed < layers - 1:
        yield plan(tokens, checkpointed := checkpointed + 1)
    while tokens > least:
        yield plan(tokens := max(least, tokens // 2), checkpointed)
    if checkpointed:
        yield plan(tokens, checkpointed)._replace(offload=True)
