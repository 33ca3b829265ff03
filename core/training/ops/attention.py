"""Attention over a packed batch, plugged into transformers' own models.

One mask over all of it would grow with the square of its length, so it is attended in blocks of a few rows.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from ...inference.attention import refuse_unsupported
from .packing import Packing

NAME = "greenroom_tree"
# A processor pays for every masked pair, and a GPU for every call.
_BLOCK_TOKENS = {"cpu": 64, "cuda": 2048}


def take_rows(tensor: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """In the way whose gradient adds up in a fixed order on this device."""
    return tensor[places] if tensor.is_cuda else tensor.index_select(0, places)


@dataclass
class _Block:
    start: int
    end: int
    prefix: list[int]
    """The earlier tokens that any of it sees."""
    is_one_row: bool = True
    masks: dict[int | None, torch.Tensor] = field(default_factory=dict)

    @property
    def seen(self) -> list[int]:
        return [*self.prefix, *range(self.start, self.end)]


class PrefixTreeAttention:
    """One forward pass."""

    def __init__(self, packing: Packing, device: torch.device) -> None:
        self._blocks: list[_Block] = []
        for branch in packing.branches:
            if self._blocks and branch.end - self._blocks[-1].start <= _BLOCK_TOKENS[device.type]:
                self._blocks[-1].end, self._blocks[-1].is_one_row = branch.end, False
            else:
                self._blocks.append(_Block(*branch))
        self.positions = torch.tensor(packing.positions, device=device)
        self._subtree_end = torch.tensor(packing.subtree_end, device=device)
        self._depth = max(packing.positions) + 1
        seen = [block.seen for block in self._blocks]
        self._key_counts = list(map(len, seen))
        self._keys = torch.tensor([place for places in seen for place in places], device=device)
        self.windows: dict[Any, int | None] = {}
        """Of each layer that has come this way."""

    def _mask(self, block: _Block, window: int | None, like: torch.Tensor) -> torch.Tensor:
        if window not in block.masks:
            keys = torch.tensor(block.seen, device=like.device)
            queries = torch.arange(block.start, block.end, device=like.device)[:, None]
            visible = (keys <= queries) & (queries < self._subtree_end[keys])
            if window:
                visible &= self.positions[queries] - self.positions[keys] < window
            block.masks[window] = like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
        return block.masks[window]

    def _pieces(self, states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """[1, heads, tokens, size] to each block's [tokens, heads, size]."""
        states = states[0].transpose(0, 1)
        if len(self._keys) > len(states):
            states = take_rows(states, self._keys)
        return states.split_with_sizes(self._key_counts)

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int | None, **options: Any
    ) -> torch.Tensor:
        window = window if window and window < self._depth else None
        if query.is_cuda and (groups := query.shape[1] // key.shape[1]) > 1:
            # CUDA's kernel for masks wants a key head for each query head.
            key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
        options["enable_gqa"] = query.shape[1] != key.shape[1]
        queries = query[0].transpose(0, 1).split([block.end - block.start for block in self._blocks])
        outputs = []
        for block, own, *pair in zip(self._blocks, queries, self._pieces(key), self._pieces(value), strict=True):
            # Blank queries for a short trunk make it plain causal attention, which needs no mask and skips half.
            causal = block.is_one_row and not window and len(block.prefix) <= len(own) // 2
            blank = len(block.prefix) if causal else 0
            asked = pad(own, (0, 0, 0, 0, blank, 0)) if blank else own
            q, k, v = (part.transpose(0, 1)[None] for part in (asked, *pair))
            mask = None if causal else self._mask(block, window, query)
            output = scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=causal, **options)
            outputs.append(output.transpose(1, 2)[:, blank:])
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _mask: Any = None, **options: Any
) -> tuple[torch.Tensor, None]:
    refuse_unsupported(options)
    tree: PrefixTreeAttention = options["greenroom_tree"]
    window = tree.windows[module] = options.get("sliding_window")
    settings = {"scale": options.get("scaling"), "dropout_p": options.get("dropout") or 0.0}
    return tree.attend(query, key.to(query.dtype), value.to(query.dtype), window, **settings), None


AttentionInterface.register(NAME, _attention)
