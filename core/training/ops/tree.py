"""The fast path on transformers' own layers, for the processor and for what the CUDA path cannot take."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from trl.trainer.utils import use_adapter

from ...data.rendering import Example
from ..trainers.lora import reference_name
from . import attention, fused_lora
from .chunked_logprobs import ChunkedLogProbs
from .packing import pack
from .scorer import Scores


class TreeScorer:
    """Changes the model's attention and LoRA layers until `close`."""

    graph_bytes = 0

    def __init__(self, model: Any, temperature: float, gate: Callable[[], None]) -> None:
        self._model, self._tree = model, (tree := model.get_base_model())
        softcap = getattr(tree.config.get_text_config(), "final_logit_softcapping", None)
        self._head = ChunkedLogProbs(tree.get_output_embeddings(), softcap, temperature, gate)
        self.windows: list[int | None] = []
        """The sliding window of each layer that attended in the last pass."""
        self._own_attention, tree.config._attn_implementation = tree.config._attn_implementation, attention.NAME
        self._fused = fused_lora.fuse(model)

    def close(self) -> None:
        self._tree.config._attn_implementation = self._own_attention
        for layer in self._fused:
            del layer.forward

    def score(self, rows: Sequence[Example]) -> Scores:
        device, packing = self._head.layer.weight.device, pack(rows)
        tree = attention.PrefixTreeAttention(packing, device)
        places, wanted = torch.tensor(list(packing.predictions), device=device).T
        hidden = self._tree.base_model(
            input_ids=torch.tensor([packing.tokens], device=device),
            position_ids=tree.positions[None],
            use_cache=False,
            greenroom_tree=tree,
        ).last_hidden_state[0]
        self.windows = list(tree.windows.values())
        distinct = self._head.log_probs(attention.take_rows(hidden, places), wanted)
        return Scores(attention.take_rows(distinct, torch.tensor(packing.answers, device=device)))

    def score_reference(self, rows: Sequence[Example]) -> torch.Tensor:
        with torch.no_grad(), use_adapter(self._model, reference_name(self._model)):
            return self.score(rows).log_probs
