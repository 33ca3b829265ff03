"""Collates examples into the padded [rows, tokens] tensors that TRL's losses take."""

from collections.abc import Sequence
from typing import Any

import torch

from ...data.rendering import IGNORED, Example


def labelled(example: Example) -> int:
    """Count the tokens that are learned. Nothing predicts the first."""
    return len(example.labels) - 1 - example.labels[1:].count(IGNORED)


def padded(examples: Sequence[Example], device: torch.device) -> dict[str, torch.Tensor]:
    width = max(len(example.input_ids) for example in examples)

    def tensor(rows: list[list[int]], filler: int) -> torch.Tensor:
        return torch.tensor([row + [filler] * (width - len(row)) for row in rows], device=device)

    return {
        "input_ids": tensor([example.input_ids for example in examples], 0),
        "attention_mask": tensor([[1] * len(example.input_ids) for example in examples], 0),
        "labels": tensor([example.labels for example in examples], IGNORED),
    }


def padded_states(model: Any, examples: Sequence[Example]) -> torch.Tensor:
    """Return the [labels, hidden] states of a transformers model that predict the examples' labels."""
    batch = padded(examples, model.device)
    is_learned = batch.pop("labels")[:, 1:] != IGNORED
    states: torch.Tensor = model.base_model(**batch, use_cache=False).last_hidden_state[:, :-1][is_learned]
    return states
