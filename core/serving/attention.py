"""Attention over a cache whose rows are requests of different lengths, plugged into transformers' own models."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "greenroom_rows"
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")
_View = tuple[torch.Tensor, torch.Tensor, slice, torch.Tensor | None]
"""Where a pass writes (rows and positions), then what it may read (a span and a mask)."""


class RowCache:
    """Keys and values, [rows, heads, length, size] for each layer. Unused places are zero, never NaN."""

    def __init__(self) -> None:
        self.rows = 0
        self.length = 0
        self.layout = object()
        """Another one whenever the tensors move."""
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
        self.rows, self.length, self.layout = rows, length, object()
        # One tensor at a time, so that the old and the new cache never both exist.
        for pair in self.layers.values():
            for index, old in enumerate(pair):
                pair[index] = self._blank(old)
                pair[index][kept] = old[kept]

    def copy(self, source: int, target: int, length: int) -> None:
        for pair in self.layers.values():
            for tensor in pair:
                tensor[target, :, :length] = tensor[source, :, :length]

    def extract(self, row: int, span: slice) -> torch.Tensor:
        """A copy, as [tokens, everything that is kept for a token]."""
        parts = (tensor[row, :, span] for pair in self.layers.values() for tensor in pair)
        return torch.cat([part.transpose(0, 1).flatten(1) for part in parts], dim=1)

    def insert(self, row: int, extracted: torch.Tensor) -> None:
        """At the start of a row."""
        tensors, length = [tensor for pair in self.layers.values() for tensor in pair], len(extracted)
        parts = extracted.split([tensor.shape[1] * tensor.shape[3] for tensor in tensors], dim=1)
        for tensor, part in zip(tensors, parts, strict=True):
            tensor[row, :, :length] = part.unflatten(1, (tensor.shape[1], -1)).transpose(0, 1)

    def move(self, source: int, target: int) -> None:
        """Overwrite one row with another, and blank that."""
        for pair in self.layers.values():
            for tensor in pair:
                if source != target:
                    tensor[target] = tensor[source]
                tensor[source] = 0


class Pass:
    """One forward pass: a run of tokens for one row, or one token for each of several."""

    def __init__(self, cache: RowCache, first_row: int, positions: torch.Tensor, span: range) -> None:
        """`positions` is [rows, tokens], and all of them are in `span`."""
        self.cache = cache
        self.positions = positions
        self._rows = slice(first_row, first_row + len(positions))
        self._span = span
        self._views: dict[tuple[int | None, torch.device], _View] = {}

    def _view(self, window: int | None, device: torch.device) -> _View:
        if (window, device) not in self._views:
            positions, end = self.positions.to(device), self._span.stop
            start, mask = max(0, self._span.start - window + 1) if window else 0, None
            if len(self._span) > 1:
                behind = positions[:, None, :, None] - torch.arange(start, end, device=device)
                mask = (behind >= 0) & (behind < (window or end))
            rows = torch.arange(self._rows.start, self._rows.stop, device=device)[:, None]
            self._views[window, device] = (rows, positions, slice(start, end), mask)
        return self._views[window, device]

    def attend(
        self, layer: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int | None
    ) -> torch.Tensor:
        row_numbers, positions, span, mask = self._view(window, key.device)
        keys, values = self.cache.of(layer, key, value)
        keys[row_numbers, :, positions] = key.transpose(1, 2)
        values[row_numbers, :, positions] = value.transpose(1, 2)
        self.cache.windows[layer] = window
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
