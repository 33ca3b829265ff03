"""The fast path on transformers' own layers, for the CPU and for what the CUDA path cannot take.

One attention mask over a packed batch would grow with the square of its length, so it is attended in small blocks.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from trl.trainer.utils import use_adapter

from ...data.rendering import Example
from ...inference import mixers
from ...inference.mixers import DeltaInputs, Heads
from ...kernels import reference
from ..trainers.lora import reference_name
from . import fused_lora
from .chunked_logprobs import ChunkedLogProbs
from .packing import Branch, Packing, pack
from .scorer import Scores

# A processor pays for every masked pair, and a GPU for every call.
_BLOCK_TOKENS = {"cpu": 64, "cuda": 2048}
_RECURRENT_TOKENS = {"cpu": 512, "cuda": 4096}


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


class _Rows:
    """Whole rows side by side, for a recurrence. It has no way to branch, so it reads each row's prefix again."""

    def __init__(self, branches: Sequence[Branch], device: torch.device) -> None:
        paths = [torch.tensor([*branch.prefix, *range(branch.start, branch.end)]) for branch in branches]
        self._paths = pad_sequence(paths, batch_first=True).to(device)
        length = self._paths.shape[1]
        own = (range(n * length + len(b.prefix), n * length + len(paths[n])) for n, b in enumerate(branches))
        self._own = torch.tensor([place for places in own for place in places], device=device)

    def recur(self, layer: Any, *inputs: torch.Tensor) -> torch.Tensor:
        """Return the outputs of the tokens that these rows add."""
        rows = DeltaInputs(*(take_rows(each, self._paths.flatten()).unflatten(0, self._paths.shape) for each in inputs))
        output, _ = mixers.delta_rule(layer, rows, mixers.empty_state(layer, len(self._paths), self._paths.device))
        return take_rows(output.flatten(0, 1), self._own)


class PrefixTreeAttention:
    """The `Mixer` of one forward pass, in which each token sees only its own row's prefix."""

    def __init__(self, packing: Packing, device: torch.device) -> None:
        self._branches = packing.branches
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
        """Split [tokens, heads, size] into what each block sees."""
        if len(self._keys) > len(states):
            states = take_rows(states, self._keys)
        return states.split_with_sizes(self._key_counts)

    def attend(self, layer: Any, heads: Heads) -> torch.Tensor:
        query, key, value = heads.query, heads.key.to(heads.query.dtype), heads.value.to(heads.query.dtype)
        self.windows[layer] = heads.window
        if query.is_cuda and (groups := query.shape[1] // key.shape[1]) > 1:
            # CUDA's kernel for masks wants a key head for each query head.
            key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
        queries = query.split([block.end - block.start for block in self._blocks])
        parts = zip(self._blocks, queries, self._pieces(key), self._pieces(value), strict=True)
        outputs = [self._attend(block, heads._replace(query=q, key=k, value=v)) for block, q, k, v in parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _attend(self, block: _Block, heads: Heads) -> torch.Tensor:
        query, key, value, scale, window, sinks, dropout = heads
        window = window if window and window < self._depth else None
        # Blank queries for a short prefix make it plain causal attention, which needs no mask and skips half.
        causal = block.is_one_row and not window and len(block.prefix) <= len(query) // 2
        mask = None if causal else self._mask(block, window, query)
        if sinks is not None:
            query, key, value = reference.with_sinks(query, key, value, sinks, scale)
            mask = None if mask is None else pad(mask, (1, 0))
        blank = len(key) - len(query) if causal else 0
        asked = pad(query, (0, 0, 0, 0, blank, 0)) if blank else query
        q, k, v = (part.transpose(0, 1)[None] for part in (asked, key, value))
        grouped = q.shape[1] != k.shape[1]
        output = scaled_dot_product_attention(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=grouped)
        return output[0].transpose(0, 1)[blank:, :, : heads.value.shape[2]]

    @functools.cached_property
    def _rows(self) -> list[_Rows]:
        device, groups, longest = self.positions.device, [list[Branch]()], 0
        for branch in self._branches:
            length = len(branch.prefix) + branch.end - branch.start
            if groups[-1] and max(longest, length) * (len(groups[-1]) + 1) > _RECURRENT_TOKENS[device.type]:
                groups, longest = [*groups, []], 0
            groups[-1].append(branch)
            longest = max(longest, length)
        return [_Rows(group, device) for group in groups]

    def recur(self, layer: Any, inputs: DeltaInputs) -> torch.Tensor:
        # Checkpointed, as its float32 workings are many times the size of the rest of a layer's activations.
        return torch.cat([checkpoint(rows.recur, layer, *inputs, use_reentrant=False) for rows in self._rows])


class TreeForward:
    """Runs packed rows through a transformers model. It replaces the attention and LoRA layers until `close`."""

    def __init__(self, base: Any) -> None:
        self._base = base
        self.windows: list[int | None] = []
        """The sliding window of each layer that attended in the last pass."""
        self._hand_back = mixers.take_over(base)
        self._fused = fused_lora.fuse(base)

    def close(self) -> None:
        self._hand_back()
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
            greenroom_mixer=tree,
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
