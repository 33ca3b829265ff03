"""Computes the labels' log-probabilities from hidden states, a chunk of logits at a time.

The layer is frozen, so a label's gradient with respect to its hidden state can be worked out while the logits are at
hand. It is as small as that state, and the logits need be neither kept nor computed again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

ROWS_AT_ONCE = {"cpu": 128, "cuda": 512}


@dataclass(frozen=True)
class ChunkedLogProbs:
    layer: torch.nn.Linear
    softcap: float | None
    temperature: float
    between_chunks: Callable[[], None]

    def log_probs(self, hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Map [labels, hidden] states and [labels] ids to [labels] log-probabilities, in float32."""
        result: torch.Tensor = _LogProbs.apply(hidden, labels, self)  # type: ignore[no-untyped-call]
        return result

    def chunk(self, hidden: torch.Tensor, labels: torch.Tensor, grad_hidden: torch.Tensor | None) -> torch.Tensor:
        """Return a chunk's log-probabilities. `grad_hidden` gets minus their gradients, before the temperature."""
        weight, rows = self.layer.weight, torch.arange(len(labels), device=labels.device)
        logits, flattening = torch.nn.functional.linear(hidden.to(weight.dtype), weight, self.layer.bias).float(), None
        if self.softcap:
            flattening = 1 - logits.div_(self.softcap).tanh_().square()
            logits.mul_(self.softcap)
        if self.temperature != 1:
            logits.div_(self.temperature)
        chosen = logits.sub_(logits.amax(dim=1, keepdim=True))[rows, labels]
        total = logits.exp_().sum(dim=1)
        if grad_hidden is not None:
            logits[rows, labels] -= total
            logits.div_(total[:, None])
            grad_hidden.copy_((logits if flattening is None else logits.mul_(flattening)).to(weight.dtype) @ weight)
        return chosen - total.log()


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, labels: torch.Tensor, head: ChunkedLogProbs) -> torch.Tensor:
        grad_hidden = torch.empty_like(hidden) if context.needs_input_grad[0] else None
        count = -(-len(labels) // ROWS_AT_ONCE[hidden.device.type])
        size, chunks = -(-len(labels) // count), []
        for start in range(0, len(labels), size):
            head.between_chunks()
            rows = slice(start, start + size)
            chunks.append(head.chunk(hidden[rows], labels[rows], None if grad_hidden is None else grad_hidden[rows]))
        context.save_for_backward(grad_hidden)
        context.factor = -1 / head.temperature
        return torch.cat(chunks)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (grad_hidden,) = context.saved_tensors
        return (grad_hidden * (gradient[:, None] * context.factor)).to(grad_hidden.dtype), None, None
