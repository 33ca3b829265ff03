"""The CUDA runner for other families: transformers' own layers, replayed from CUDA graphs.

Triton's kernels stand in for whatever depends on the mix of requests: attention, recurrence, adapters and experts.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from ...kernels.triton import attention, delta_net
from ...kernels.triton.experts import grouped_linear
from ...kernels.weight import LinearWeight
from ...models import experts, layers, merge_projections
from ...models.loading import Weights
from ...models.routing import RoutingSwitch
from ...models.sharing import share_weights
from .. import mixers
from ..cache_layout import CacheLayout
from ..device import CUDADevice
from ..failed_trials import UnsuitedError
from ..forward_batch import ForwardBatch
from ..hybrid_blocks import StateBlockManager
from ..kv_cache import SegmentedKVCache
from ..kv_pool import CacheGroup
from ..llama import HEAD
from ..mixers import DeltaInputs, DeltaState, Heads
from .graphs import GraphRunner, Step


def _weight(name: str, layer: Any) -> LinearWeight:
    if weight := merge_projections.fused([layer]):
        return weight
    raise UnsuitedError(f"its {name} is not of a kind that the kernels read")


class HFCUDARunner(GraphRunner):
    """It is its model's `Mixer`."""

    max_bucket = 256
    _step: Step

    def __init__(self, weights: Weights, device: CUDADevice) -> None:
        self._tree = tree = share_weights(weights.model)
        mixers.take_over(tree)
        self._layout = layout = CacheLayout(tree, weights.dtype)
        linear = {name: _weight(name, layer) for name, layer in layers.linear_layers(tree).items()}
        shapes, self._head = {name: weight.shape for name, weight in linear.items()}, linear[HEAD]
        super().__init__(weights, device, shapes, list(linear.values()))
        for number, (name, weight) in enumerate(linear.items()):
            tree.get_submodule(name).forward = partial(self._linear, number, weight)
        for module in layers.fused_experts(tree).values():
            module.forward = partial(experts.mix, module, product=grouped_linear)
        self._routing = RoutingSwitch(tree)
        self.caches = {
            kind: SegmentedKVCache(max(1, numbers), layout.dtype_of(kind), device.torch)
            for kind, numbers in layout.numbers.items()
        }
        self._tile_tokens = min(attention.prefill_tile_tokens(p.group, p.size) for p in layout.attention.values())
        self._softcap = getattr(tree.config.get_text_config(), "final_logit_softcapping", None)

    def cache_groups(self, block_bytes: int) -> list[CacheGroup]:
        return self._layout.groups(self.caches, self.limits.max_prefill_tokens)

    def fixed_routing(self) -> AbstractContextManager[None]:
        return self._routing.on()

    def forward(self, batch: ForwardBatch, previous: torch.Tensor | None) -> torch.Tensor:
        logits = super().forward(batch, previous)
        return (logits / self._softcap).tanh_().mul_(self._softcap) if self._softcap else logits

    def _hidden(self, step: Step) -> torch.Tensor:
        self._step, ids, positions = step, step.inputs.input_ids[None], step.inputs.positions[None]
        try:
            output = self._tree.base_model(input_ids=ids, position_ids=positions, use_cache=False, greenroom_mixer=self)
        finally:
            # Its batch would keep adapters alive.
            del self._step
        hidden: torch.Tensor = output.last_hidden_state[0]
        return hidden

    def _linear(self, number: int, weight: LinearWeight, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.reshape(-1, weight.shape[1]).contiguous()
        sums, extra = self.project(self._step, rows, weight, number, weight.shape[:1])
        return extra.add_(sums[0] if len(sums) == 1 else sums.sum(0)).view(*inputs.shape[:-1], -1)

    def attend(self, layer: Any, heads: Heads) -> torch.Tensor:
        place, inputs = self._layout.attention[layer], self._step.inputs
        paged, query, key_heads = inputs.paged[place.kind], heads.query.contiguous(), heads.key.shape[1]
        if place.owner is layer:
            attention.write_to_cache(heads.key, heads.value, inputs.positions, paged.token_blocks, place.offset)
        output, where = torch.empty_like(query), (inputs.blocks, key_heads, place.offset)
        for tiles in paged.tiles:
            attention.paged_attention(query, tiles, *where, heads.scale, output, heads.window, heads.sinks)
        return output

    def recur(self, layer: Any, inputs: DeltaInputs) -> torch.Tensor:
        step, batch, rows = self._step.inputs, self._step.batch, len(inputs.mixed)
        output = inputs.mixed.new_empty(rows, layer.num_v_heads, layer.head_v_dim)
        if singles := batch.num_decodes if batch else rows:
            states = delta_net.States(
                step.paged[StateBlockManager].token_blocks, self._layout.states[layer], step.positions
            )
            mixed, decay, beta = (each[:singles] for each in inputs)
            delta_net.delta_step(mixed, decay, beta, layer.conv1d.weight[:, 0], layer.head_k_dim, states, output)
        if batch:
            self._recur_prompts(layer, inputs, batch, output)
        return output

    def _recur_prompts(self, layer: Any, inputs: DeltaInputs, batch: ForwardBatch, output: torch.Tensor) -> None:
        for number in range(batch.num_decodes, len(batch.sequences)):
            chunk = slice(*batch.cu_seqlens[number : number + 2])
            state = self._state(layer, batch.sequences[number].state_table[0], is_new=not batch.positions[chunk.start])
            output[None, chunk], after = mixers.delta_rule(layer, DeltaInputs(*(x[None, chunk] for x in inputs)), state)
            for stored, new in zip(state, after, strict=True):
                stored.copy_(new)

    def _state(self, layer: Any, block: int, *, is_new: bool) -> DeltaState:
        """Return views of a layer's state in a block, which is cleared for a new sequence."""
        shapes, start = mixers.empty_state(layer, 1, torch.device("meta")), self._layout.states[layer]
        sizes = [each.numel() for each in shapes]
        numbers = self.caches[StateBlockManager].block(block)[start : start + sum(sizes)]
        if is_new:
            numbers.zero_()
        return DeltaState(*(part.view(like.shape) for part, like in zip(numbers.split(sizes), shapes, strict=True)))
