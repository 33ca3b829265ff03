"""The CPU runner: a Llama or Qwen as a list of phases over fixed buffers, run by one call into machine code."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from bitsandbytes.nn import Linear4bit, Linear8bitLt

from ...kernels.cpu import simd, structs, thread_pool
from ...kernels.cpu.structs import BLOCK, GROUP, PANEL, STRIP
from ...models import architectures
from ...models.adapters import Adapter
from ...models.loading import Weights
from ..device import ComputeDevice
from ..forward_batch import ForwardBatch
from ..kv_cache import SegmentedKVCache, flat_block_tables
from ..lora import address_table
from ..scheduler import StepLimits
from .base import ModelRunner

MOST_TOKENS = 144
"""In one run of the layers. More would push their activations out of the second-level cache."""
_AHEAD = {
    architectures.QKV: (3, 5),
    architectures.OUT: (2, 3),
    architectures.GATE_UP: (2, 4),
    architectures.DOWN: (2, 4),
}
"""Whose adapters each product fetches, as matrices counted from its own first: about as many as it has time for."""


def _address(tensor: torch.Tensor | None, dtype: torch.dtype) -> int:
    if tensor is None:
        return 0
    if tensor.dtype != dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(f"a tensor of {tensor.dtype} on {tensor.device} is not laid out for the kernels")
    return tensor.data_ptr()


def _as_bfloat16(weight: torch.Tensor) -> torch.Tensor | None:
    """Return a copy of float32 weights in half of the bytes, if that loses no bit, as for a bfloat16 checkpoint."""
    if weight.dtype != torch.float32 or weight.view(torch.int16)[:, ::2].any():
        return None
    return weight.bfloat16()


def _table(kind: numpy.dtype[numpy.void], rows: Sequence[dict[str, int]]) -> Any:
    return numpy.array([tuple(row.get(field, 0) for field in kind.names or ()) for row in rows], kind)


def _ends(source: torch.Tensor, target: torch.Tensor) -> dict[str, int]:
    addresses = {"source": source.data_ptr(), "target": target.data_ptr()}
    return {**addresses, "source_stride": 4 * source.stride(0), "target_stride": 4 * target.stride(0)}


class CPURunner(ModelRunner):
    """Runs a model that `why_no_kernels` has passed, on the Numba kernels."""

    cache: SegmentedKVCache
    limits = StepLimits(MOST_TOKENS, 36, 32)
    is_batch_invariant = True

    def __init__(self, weights: Weights, device: ComputeDevice) -> None:
        super().__init__(device)
        self._model, self._config, self._dtype = model, config, dtype = (
            weights.model,
            weights.model.config,
            weights.dtype,
        )
        self._head_size: int = model.model.layers[0].self_attn.head_dim
        self._matrices: list[dict[str, int]] = []
        self._shapes: dict[str, tuple[int, int]] = {}
        self._kept: list[torch.Tensor] = []
        self._adapters: weakref.WeakKeyDictionary[Adapter, tuple[Any, int]] = weakref.WeakKeyDictionary()
        numbers = config.num_hidden_layers * config.num_key_value_heads * 2 * BLOCK * self._head_size
        self.cache = SegmentedKVCache(numbers, dtype, device.torch)
        self._hidden, self._normal = self._buffer(self._config.hidden_size), self._buffer(self._config.hidden_size)
        self._reordered = self._buffer(
            max(config.hidden_size, config.intermediate_size, config.num_attention_heads * self._head_size)
        )
        self._embeddings = model.model.embed_tokens.weight.data
        self._rotations = numpy.empty((MOST_TOKENS, self._head_size), numpy.float32)
        self._rotation_table = self._rotations[:0]
        self._layers = _table(structs.PHASE, self._layer_phases())
        # The logits get a new buffer each time, as their callers keep them.
        head = [self._normalize(model.model.norm), *self._project("", ["lm_head"], self._normal, self._normal)]
        self._head = _table(structs.PHASE, head)
        self._matrix_table = _table(structs.MATRIX, self._matrices)
        sizes = {"itemsize": dtype.itemsize, "head_size": self._head_size, "rotations": self._rotations.ctypes.data}
        sizes |= {"heads": config.num_attention_heads, "key_heads": config.num_key_value_heads}
        self._sizes, self._epsilon = _table(structs.SIZES, [sizes]), float(config.rms_norm_eps)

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
                *self._project(prefix, architectures.QKV, normal, qkv),
                {"operation": structs.ROTATE, "tasks": 1, **attention, **gains},
                {"operation": structs.ATTEND, "tasks": key_heads, **attention},
                *self._project(prefix, architectures.OUT, attended, hidden),
                self._normalize(layer.post_attention_layernorm),
                *self._project(prefix, architectures.GATE_UP, normal, gate_up),
                {"operation": structs.GATE, "tasks": 1, "width": wide, **_ends(gate_up, gated)},
                *self._project(prefix, architectures.DOWN, gated, hidden),
            ]
        return phases

    def _normalize(self, norm: Any) -> dict[str, int]:
        sizes = {"tasks": 1, "width": len(norm.weight), "gain": _address(norm.weight, self._dtype)}
        return {"operation": structs.NORMALIZE, **sizes, **_ends(self._hidden, self._normal)}

    def _project(
        self, prefix: str, names: Sequence[str], source: torch.Tensor, target: torch.Tensor
    ) -> list[dict[str, int]]:
        """Return a projection's phases. They add to the residual stream, and start any other target from zero."""
        first, column, strips = len(self._matrices), 0, 0
        for name in names:
            layer = self._model.get_submodule(prefix + name)
            self._shapes[prefix + name] = layer.out_features, layer.in_features
            place = {"height": layer.out_features, "width": layer.in_features, "column": column, "first_strip": strips}
            self._matrices.append({**self._stored(layer), **place, "bias": _address(layer.bias, self._dtype)})
            column, strips = column + layer.out_features, strips - (-layer.out_features // STRIP)
        near, far = _AHEAD.get(tuple(names), (0, 0))
        ahead = {"ahead_first": first + near, "ahead_last": first + far}
        shared = {"first": first, "last": len(self._matrices), **_ends(source, target)}
        if any(matrix["kind"] == structs.FOUR_BIT for matrix in self._matrices[first:]):
            shared["reordered"] = self._reordered.data_ptr()
        return [
            {"operation": structs.ADAPT, "tasks": len(names), "clears": target is not self._hidden, **shared},
            {"operation": structs.MULTIPLY, "tasks": strips, **shared, **ahead},
        ]

    def _stored(self, layer: Any) -> dict[str, int]:
        weight, count = layer.weight.data, layer.in_features * layer.out_features
        if isinstance(layer, Linear4bit):
            state = layer.weight.quant_state
            self._kept.append(torch.from_numpy(simd.code_book(state.code.float().numpy())))
            stored = {"kind": structs.FOUR_BIT, "book": self._kept[-1].data_ptr()}
            stored |= {"weights": _address(weight, weight.dtype), "scales": _address(state.absmax, torch.float32)}
            whole = (2 * weight.nbytes, 64 * len(state.absmax)) == (count, count)
        elif isinstance(layer, Linear8bitLt):
            stored = {"kind": structs.INT8, "weights": _address(layer.state.CB, torch.int8)}
            stored["scales"] = _address(layer.state.SCB, torch.float32)
            whole = (layer.state.CB.numel(), len(layer.state.SCB)) == (count, layer.out_features)
        else:
            if layer is self._model.lm_head and (halved := _as_bfloat16(weight)) is not None:
                self._kept.append(weight := halved)
                self.reserved_bytes = halved.nbytes
            kind = {torch.float32: structs.FLOAT32, torch.bfloat16: structs.BFLOAT16}[weight.dtype]
            stored, whole = {"kind": kind, "weights": _address(weight, weight.dtype)}, weight.numel() == count
        if not whole:
            raise ValueError("a layer's weights are not of the size that it declares")
        return stored

    def _adapter_table(self, adapter: Adapter | None) -> int:
        if adapter is None:
            return 0
        if adapter not in self._adapters:
            table = address_table(adapter, self._shapes, self._dtype, self.device.torch)
            self._adapters[adapter] = table, table.ctypes.data
        return self._adapters[adapter][1]

    def forward(self, batch: ForwardBatch, previous: torch.Tensor | None) -> torch.Tensor:
        numbers, starts = flat_block_tables(batch.block_tables)
        addresses, groups = self.cache.addresses[numbers], list[list[tuple[int, ...]]]()
        tables = (addresses.ctypes.data + 8 * starts).tolist()
        adapters = {adapter: self._adapter_table(adapter) for adapter in set(batch.adapters)}
        for number, table in enumerate(tables):
            (row, end), adapter = batch.cu_seqlens[number : number + 2], adapters[batch.adapters[number]]
            if batch.positions[end - 1] >= BLOCK * len(batch.block_tables[number]):
                raise ValueError("a request has too few blocks for its tokens")
            while row < end:
                count = min(GROUP, end - row, MOST_TOKENS - row % MOST_TOKENS)
                groups += [[]] if row % MOST_TOKENS == 0 else []
                groups[-1].append((row % MOST_TOKENS, count, batch.positions[row], table, adapter))
                row += count
        longest = max([max(batch.positions) + 1, *(rank for each in adapters if each for rank in each.ranks)])
        vocabulary, done = self._matrices[-1]["height"], 0
        logits = torch.empty(len(batch.sampled), vocabulary + -vocabulary % 16, dtype=torch.float32)
        for start, part in zip(range(0, batch.num_tokens, MOST_TOKENS), groups, strict=True):
            count = self._embed(batch, slice(start, start + MOST_TOKENS))
            self._perform(self._layers, part, count, longest)
            if rows := [row - start for row in batch.logit_rows if start <= row < start + count]:
                sampled = [adapters[sequence.adapter] for sequence in batch.sampled[done : done + len(rows)]]
                self._project_logits(rows, sampled, logits[done:], longest)
                done += len(rows)
        return logits[:, :vocabulary]

    def _embed(self, batch: ForwardBatch, rows: slice) -> int:
        """Fill the buffers with these tokens' embeddings and rotations. Returns how many there are."""
        input_ids, positions = torch.from_numpy(numpy.array(batch.input_ids[rows])), batch.positions[rows]
        self._hidden[: len(positions)] = self._embeddings.index_select(0, input_ids)
        if max(positions) >= len(self._rotation_table):
            rotary = self._model.model.rotary_emb
            # In float64, so that no bit depends on the size of the table.
            angles = (torch.arange(2 * max(positions) + 1)[:, None] * rotary.inv_freq.float()).double()
            table = torch.cat([angles.cos(), angles.sin()], dim=1) * rotary.attention_scaling
            self._rotation_table = table.float().numpy()
        self._rotations[: len(positions)] = self._rotation_table[positions]
        return len(positions)

    def _project_logits(self, rows: list[int], adapters: list[int], logits: torch.Tensor, longest: int) -> None:
        if rows[-1] >= len(rows):
            self._hidden[: len(rows)] = self._hidden[rows]
        self._head["target"][1:], self._head["target_stride"][1:] = logits.data_ptr(), 4 * logits.stride(0)
        self._perform(self._head, [(row, 1, 0, 0, each) for row, each in enumerate(adapters)], len(rows), longest)

    def _perform(self, phases: Any, groups: Sequence[tuple[int, ...]], tokens: int, longest: int) -> None:
        """Run the phases. A thread's scratch holds four rows: of a panel, a head and its scores, or an adapter."""
        threads = torch.get_num_threads()
        width = 4 * max(PANEL + 128, self._head_size + longest - longest % BLOCK + 2 * BLOCK)
        scratch = numpy.empty((threads, width + 16), numpy.float32)
        sizes = self._sizes.copy()
        sizes["tokens"], sizes["threads"], sizes["scratch_stride"] = tokens, threads, 4 * width
        sizes["scratch"] = (address := scratch.ctypes.data) + -address % 64
        thread_pool.run(threads, phases, self._matrix_table, numpy.array(groups, structs.GROUPS), sizes, self._epsilon)
