"""A Llama or Qwen as a list of phases over fixed buffers."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch
from bitsandbytes.nn import Linear4bit, Linear8bitLt

from .. import family
from ..adapters import Adapter
from . import crew, records
from .records import BLOCK, GROUP, PANEL, STRIP

MOST_TOKENS = 144
"""In one run of the layers. More would push their activations out of the second-level cache."""
_AHEAD = {family.QKV: (3, 5), family.OUT: (2, 3), family.GATE_UP: (2, 4), family.DOWN: (2, 4)}
"""Whose adapters each product fetches, as matrices counted from its own first: about as many as it has time for."""


class Piece(NamedTuple):
    """Consecutive tokens of one request."""

    tokens: Sequence[int]
    position: int
    blocks: Sequence[torch.Tensor]
    """From `new_block`, for every position up to the last of these tokens."""
    adapter: Adapter | None
    wants_logits: bool


def _address(tensor: torch.Tensor | None, dtype: torch.dtype) -> int:
    if tensor is None:
        return 0
    if tensor.dtype != dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(f"a tensor of {tensor.dtype} on {tensor.device} is not laid out for the kernels")
    return tensor.data_ptr()


def _table(kind: numpy.dtype[numpy.void], rows: Sequence[dict[str, int]]) -> Any:
    return numpy.array([tuple(row.get(field, 0) for field in kind.names or ()) for row in rows], kind)


def _ends(source: torch.Tensor, target: torch.Tensor) -> dict[str, int]:
    addresses = {"source": source.data_ptr(), "target": target.data_ptr()}
    return {**addresses, "source_stride": 4 * source.stride(0), "target_stride": 4 * target.stride(0)}


class Program:
    """For one thread at a time, and a model that `why_no_kernels` has passed."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._model, self._config, self._dtype = model, model.config, dtype
        self._head_size: int = model.model.layers[0].self_attn.head_dim
        self._matrices: list[dict[str, int]] = []
        self._numbers: dict[str, int] = {}
        self._kept: list[torch.Tensor] = []
        self._adapters: weakref.WeakKeyDictionary[Adapter, Any] = weakref.WeakKeyDictionary()
        self._hidden, self._normal = self._buffer(self._config.hidden_size), self._buffer(self._config.hidden_size)
        self._rotations = torch.empty(MOST_TOKENS, self._head_size, dtype=torch.float32)
        self._layers = _table(records.PHASE, self._layer_phases())
        # The logits get a new buffer each time, as their callers keep them.
        head = [self._normalize(model.model.norm), *self._project("", ["lm_head"], self._normal, self._normal)]
        self._head = _table(records.PHASE, head)
        self._matrix_table = _table(records.MATRIX, self._matrices)

    def _buffer(self, width: int) -> torch.Tensor:
        # Rows that are a power of two apart would compete for the same cache sets.
        self._kept.append(torch.empty(MOST_TOKENS, width + 16, dtype=torch.float32))
        return self._kept[-1][:, :width]

    def _layer_phases(self) -> list[dict[str, int]]:
        config, size, hidden, normal = self._config, self._head_size, self._hidden, self._normal
        heads, key_heads, wide = config.num_attention_heads, config.num_key_value_heads, config.intermediate_size
        qkv, attended, gate_up, gated = map(
            self._buffer, ((heads + 2 * key_heads) * size, heads * size, 2 * wide, wide)
        )
        phases = []
        for number, layer in enumerate(self._model.model.layers):
            prefix, attention = f"model.layers.{number}.", {"layer": number, **_ends(qkv, attended)}
            norms = {"gain": "q_norm", "key_gain": "k_norm"} if hasattr(layer.self_attn, "q_norm") else {}
            gains = {key: _address(getattr(layer.self_attn, name).weight, self._dtype) for key, name in norms.items()}
            phases += [
                self._normalize(layer.input_layernorm),
                *self._project(prefix, family.QKV, normal, qkv),
                {"operation": records.ROTATE, "tasks": 1, **attention, **gains},
                {"operation": records.ATTEND, "tasks": key_heads, **attention},
                *self._project(prefix, family.OUT, attended, hidden),
                self._normalize(layer.post_attention_layernorm),
                *self._project(prefix, family.GATE_UP, normal, gate_up),
                {"operation": records.GATE, "tasks": 1, "width": wide, **_ends(gate_up, gated)},
                *self._project(prefix, family.DOWN, gated, hidden),
            ]
        return phases

    def _normalize(self, norm: Any) -> dict[str, int]:
        sizes = {"tasks": 1, "width": len(norm.weight), "gain": _address(norm.weight, self._dtype)}
        return {"operation": records.NORMALIZE, **sizes, **_ends(self._hidden, self._normal)}

    def _project(
        self, prefix: str, names: Sequence[str], source: torch.Tensor, target: torch.Tensor
    ) -> list[dict[str, int]]:
        """What goes to the residual stream is added to it; any other target starts from zero."""
        first, column, strips = len(self._matrices), 0, 0
        for name in names:
            layer = self._model.get_submodule(prefix + name)
            self._numbers[prefix + name] = len(self._matrices)
            place = {"height": layer.out_features, "width": layer.in_features, "column": column, "first_strip": strips}
            self._matrices.append({**self._stored(layer), **place, "bias": _address(layer.bias, self._dtype)})
            column, strips = column + layer.out_features, strips - (-layer.out_features // STRIP)
        near, far = _AHEAD.get(tuple(names), (0, 0))
        ahead = {"ahead_first": first + near, "ahead_last": first + far}
        shared = {"first": first, "last": len(self._matrices), **_ends(source, target)}
        return [
            {"operation": records.ADAPT, "tasks": len(names), "clears": target is not self._hidden, **shared},
            {"operation": records.MULTIPLY, "tasks": strips, **shared, **ahead},
        ]

    def _stored(self, layer: Any) -> dict[str, int]:
        weight, count = layer.weight.data, layer.in_features * layer.out_features
        if isinstance(layer, Linear4bit):
            state = layer.weight.quant_state
            self._kept.append(state.code.float().view(torch.uint8).view(16, 4).T.repeat(1, 2).contiguous())
            stored = {"kind": records.FOUR_BIT, "planes": self._kept[-1].data_ptr()}
            stored |= {"weights": _address(weight, weight.dtype), "scales": _address(state.absmax, torch.float32)}
            whole = (2 * weight.nbytes, 64 * len(state.absmax)) == (count, count)
        elif isinstance(layer, Linear8bitLt):
            stored = {"kind": records.INT8, "weights": _address(layer.state.CB, torch.int8)}
            stored["scales"] = _address(layer.state.SCB, torch.float32)
            whole = (layer.state.CB.numel(), len(layer.state.SCB)) == (count, layer.out_features)
        else:
            kind = records.FLOAT32 if self._dtype == torch.float32 else records.BFLOAT16
            stored, whole = {"kind": kind, "weights": _address(weight, self._dtype)}, weight.numel() == count
        if not whole:
            raise ValueError("a layer's weights are not of the size that it declares")
        return stored

    def admit(self, adapter: Adapter | None) -> int:
        """The address of its table. Raises if it does not fit."""
        if adapter is None:
            return 0
        if adapter not in self._adapters:
            table = numpy.zeros((len(self._matrices), 3), numpy.int64)
            for name, (down, up) in adapter.layers.items():
                matrix = self._matrices[self._numbers[name]]
                if (*down.shape, *up.shape) != (matrix["width"], len(up), len(up), matrix["height"]):
                    raise ValueError(f"the adapter's {name} does not fit the base")
                table[self._numbers[name]] = (_address(down, self._dtype), _address(up, self._dtype), len(up))
            self._adapters[adapter] = table
        return int(self._adapters[adapter].ctypes.data)

    def new_block(self) -> torch.Tensor:
        config = self._config
        shape = (config.num_hidden_layers, config.num_key_value_heads, 2, BLOCK * self._head_size)
        return torch.empty(shape, dtype=self._dtype)

    def run(self, pieces: Sequence[Piece]) -> torch.Tensor:
        """Read the pieces into their blocks. Returns the logits after each one that wants them."""
        logits, batch, room = [], [], MOST_TOKENS
        for piece in pieces:
            if piece.position + len(piece.tokens) > BLOCK * len(piece.blocks):
                raise ValueError("a request has too few blocks for its tokens")
            while len(piece.tokens) > room:
                batch.append(piece._replace(tokens=piece.tokens[:room], wants_logits=False))
                logits.append(self._pass(batch))
                piece = piece._replace(tokens=piece.tokens[room:], position=piece.position + room)
                batch, room = [], MOST_TOKENS
            batch.append(piece)
            room -= len(piece.tokens)
        return torch.cat([*logits, self._pass(batch)]) if logits else self._pass(batch)

    def _pass(self, pieces: Sequence[Piece]) -> torch.Tensor:
        tokens: list[int] = []
        positions, groups, lasts = [], [], []
        blocks = [numpy.array([block.data_ptr() for block in piece.blocks], numpy.int64) for piece in pieces]
        for piece, table in zip(pieces, blocks, strict=True):
            adapter, count = self.admit(piece.adapter), len(piece.tokens)
            groups += [
                (len(tokens) + start, min(GROUP, count - start), piece.position + start, table.ctypes.data, adapter)
                for start in range(0, count, GROUP)
            ]
            tokens += piece.tokens
            positions += list(range(piece.position, piece.position + count))
            if piece.wants_logits:
                lasts.append((len(tokens) - 1, adapter))
        inner, half = self._model.model, self._head_size // 2
        self._hidden[: len(tokens)] = inner.embed_tokens(torch.tensor(tokens))
        cosines, sines = inner.rotary_emb(self._rotations, torch.tensor([positions]))
        torch.cat([cosines[0, :, :half], sines[0, :, :half]], dim=1, out=self._rotations[: len(tokens)])
        ranks = (rank for piece in pieces if piece.adapter for rank in piece.adapter.ranks)
        longest = max([max(positions) + 1, *ranks])
        self._perform(self._layers, groups, len(tokens), longest)

        vocabulary = self._matrices[-1]["height"]
        logits = torch.empty(len(lasts), vocabulary + -vocabulary % 16, dtype=torch.float32)
        if lasts:
            self._hidden[: len(lasts)] = self._hidden[[row for row, _ in lasts]]
            self._head["target"][1:], self._head["target_stride"][1:] = logits.data_ptr(), 4 * logits.stride(0)
            rows = [(row, 1, 0, 0, adapter) for row, (_, adapter) in enumerate(lasts)]
            self._perform(self._head, rows, len(lasts), longest)
        return logits[:, :vocabulary]

    def _perform(self, phases: Any, groups: Sequence[tuple[int, ...]], tokens: int, longest: int) -> None:
        """A thread's scratch holds four rows: of a panel, of a head and its scores, or of an adapter's rank."""
        config, threads = self._config, torch.get_num_threads()
        width = 4 * max(PANEL + 128, self._head_size + longest - longest % BLOCK + 2 * BLOCK)
        scratch = torch.empty(threads, width, dtype=torch.float32)
        sizes = {
            "itemsize": self._dtype.itemsize,
            "heads": config.num_attention_heads,
            "key_heads": config.num_key_value_heads,
            "head_size": self._head_size,
            "rotations": self._rotations.data_ptr(),
            "tokens": tokens,
            "scratch": scratch.data_ptr(),
            "scratch_stride": 4 * width,
        }
        tables = (self._matrix_table, numpy.array(groups, records.GROUPS), _table(records.SIZES, [sizes]))
        crew.run(threads, phases, *tables, config.rms_norm_eps)
