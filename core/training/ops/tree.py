"""The fast path on transformers' own layers, for the CPU and for what the CUDA path cannot take.

One attention mask over a packed batch would grow with the square of its length, so it is attended in small blocks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface
from trl.trainer.utils import use_adapter

from ...data.rendering import Example
from ...inference.attention import refuse_unsupported
from ..trainers.lora import reference_name
from . import fused_lora
from .chunked_logprobs import ChunkedLogProbs
from .packing import Packing, pack
from .scorer import Scores

NAME = "greenroom_tree"
# A processor pays for every masked pair, and a GPU for every call.
_BLOCK_TOKENS = {"cpu": 64, "cuda": 2048}


def take_rows(tensor: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Index rows in the way whose gradient adds up in a fixed order on this device."""
    return tensor[places] if tensor.is_cuda else tensor.index_select(0, places)


@dataclass
class _Block:
    start: int
    end: int
    prefix: list[int]
    """The positions of the earlier tokens that any of it attends to."""
    is_one_row: bool = True
    masks: dict[int | None, torch.Tensor] = field(default_factory=dict)

    @property
    def seen(self) -> list[int]:
        return [*self.prefix, *range(self.start, self.end)]


class PrefixTreeAttention:
    """Attention for one forward pass, in which each token sees only its own row's prefix."""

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
        """The sliding window of each layer that has attended so far."""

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
        """Split [1, heads, tokens, size] into each block's [tokens, heads, size]."""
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
            # Blank queries for a short prefix make it plain causal attention, which needs no mask and skips half.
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


class TreeForward:
    """Runs packed rows through a transformers model. It replaces the attention and LoRA layers until `close`."""

    def __init__(self, base: Any) -> None:
        self._base = base
        self.windows: list[int | None] = []
        """The sliding window of each layer that attended in the last pass."""
        self._own_attention, base.config._attn_implementation = base.config._attn_implementation, NAME
        self._fused = fused_lora.fuse(base)

    def close(self) -> None:
        self._base.config._attn_implementation = self._own_attention
        for layer in self._fused:
            del layer.forward

    def _run(self, rows: Sequence[Example]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return each distinct prediction's hidden state and label, and each label's index among them."""
        device, packing = self._base.get_output_embeddings().weight.device, pack(rows)
        tree = PrefixTreeAttention(packing, device)
        places, wanted = torch.tensor(list(packing.predictions), device=device).T
        hidden = self._base.base_model(
            input_ids=torch.tensor([packing.tokens], device=device),
            position_ids=tree.positions[None],
            use_cache=False,
            greenroom_tree=tree,
        ).last_hidden_state[0]
        self.windows = list(tree.windows.values())
        return take_rows(hidden, places), wanted, torch.tensor(packing.answers, device=device)

    def states(self, rows: Sequence[Example]) -> torch.Tensor:
        """Return the [labels, hidden] states that predict the rows' labels, in reading order."""
        hidden, _, answers = self._run(rows)
        return take_rows(hidden, answers)


class TreeScorer(TreeForward):
    """Scores packed rows under a PEFT model."""

    graph_bytes = 0

    def __init__(self, model: Any, temperature: float, gate: Callable[[], None]) -> None:
        super().__init__(base := model.get_base_model())
        self._model = model
        softcap = getattr(base.config.get_text_config(), "final_logit_softcapping", None)
        self._head = ChunkedLogProbs(base.get_output_embeddings(), softcap, temperature, gate)

    def score(self, rows: Sequence[Example]) -> Scores:
        hidden, wanted, answers = self._run(rows)
        return Scores(take_rows(self._head.log_probs(hidden, wanted), answers))

    def score_reference(self, rows: Sequence[Example]) -> torch.Tensor:
        with torch.no_grad(), use_adapter(self._model, reference_name(self._model)):
            return self.score(rows).log_probs
