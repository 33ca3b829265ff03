"""Attention over a cache whose rows are requests of different lengths, plugged into transformers' own models."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "greenroom_rows"
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")


class RowCache:
    """Keys and values, [rows, heads, length, size] for each layer. Unused places are zero, never NaN."""

    def __init__(self) -> None:
        self.rows = 0
        self.length = 0
        self.layers: dict[Any, list[torch.Tensor]] = {}
        self.windows: dict[Any, int | None] = {}

    def _blank(self, like: torch.Tensor) -> torch.Tensor:
        return like.new_zeros(self.rows, like.shape[1], self.length, like.shape[3])

    def of(self, layer: Any, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        if layer not in self.layers:
            self.layers[layer] = [self._blank(key), self._blank(value)]
        return self.layers[layer]

    def reshape(self, rows: int, length: int) -> None:
        kept = (slice(min(rows, self.rows)), slice(None), slice(min(length, self.length)))
        self.rows, self.length = rows, length
        # One tensor at a time, so that the old and the new cache never both exist.
        for pair in self.layers.values():
            for index, old in enumerate(pair):
                pair[index] = self._blank(old)
                pair[index][kept] = old[kept]

    def copy(self, source: int, target: int, length: int) -> None:
        for pair in self.layers.values():
            for tensor in pair:
                tensor[target, :, :length] = tensor[source, :, :length]

    def move(self, source: int, target: int) -> None:
        """Overwrite one row with another, and blank that."""
        for pair in self.layers.values():
            for tensor in pair:
                if source != target:
                    tensor[target] = tensor[source]
                tensor[source] = 0


class Pass:
    """One forward pass: a run of tokens for one row, or one token for each of several."""

    def __init__(self, cache: RowCache, first_row: int, positions: Sequence[Sequence[int]], device: torch.device):
        self.cache = cache
        self.positions = torch.tensor(positions, device=device)
        self._rows = slice(first_row, first_row + len(positions))
        self._row_numbers = torch.arange(self._rows.start, self._rows.stop, device=device)[:, None]
        self._earliest = min(row[0] for row in positions)
        self._end = max(row[-1] for row in positions) + 1
        self._masks: dict[int | None, tuple[slice, torch.Tensor | None]] = {}

    def _visible(self, window: int | None) -> tuple[slice, torch.Tensor | None]:
        if window not in self._masks:
            start = max(0, self._earliest - window + 1) if window else 0
            mask = None
            if self._earliest + 1 < self._end:
                behind = self.positions[:, None, :, None] - torch.arange(start, self._end, device=self.positions.device)
                mask = (behind >= 0) & (behind < (window or self._end))
            self._masks[window] = (slice(start, self._end), mask)
        return self._masks[window]

    def attend(
        self, layer: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int | None
    ) -> torch.Tensor:
        keys, values = self.cache.of(layer, key, value)
        keys[self._row_numbers, :, self.positions] = key.transpose(1, 2)
        values[self._row_numbers, :, self.positions] = value.transpose(1, 2)
        self.cache.windows[layer] = window
        span, mask = self._visible(window)
        keys, values = keys[self._rows, :, span], values[self._rows, :, span]
        rows, heads, tokens, size = query.shape
        # Query heads that share a key head are attended as extra tokens, so the keys need not be repeated.
        groups = heads // keys.shape[1]
        if mask is not None and tokens > 1:
            mask = mask.repeat(1, 1, groups, 1)
        grouped = query.reshape(rows, keys.shape[1], groups * tokens, size)
        output = scaled_dot_product_attention(grouped, keys, values, attn_mask=mask, scale=scale)
        return output.reshape(rows, heads, tokens, -1).transpose(1, 2).contiguous()


def refuse_unsupported(options: dict[str, Any]) -> None:
    for option in _UNSUPPORTED:
        if options.get(option) is not None:
            raise ValueError(f"its attention uses {option}")


def _attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, _mask: Any = None, **options: Any
) -> tuple[torch.Tensor, None]:
    refuse_unsupported(options)
    current: Pass = options["greenroom_pass"]
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return current.attend(module, query, key, value, scale, options.get("sliding_window")), None


AttentionInterface.register(NAME, _attention)
