"""Computes the divergence between a student's and a teacher's next-token distributions, a chunk of logits at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

from ...common.errors import InvalidInputError
from .chunked_logprobs import ROWS_AT_ONCE


class OutputHead(NamedTuple):
    """What turns a model's last hidden states into logits."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    scale: float
    softcap: float | None

    @classmethod
    def of(cls, model: Any, whose: str) -> "OutputHead":
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        if type(layer) is not torch.nn.Linear:
            raise InvalidInputError(
                f"The {whose}'s output layer is quantized or has an adapter, and distillation cannot read it. "
                "Choose another version or base."
            )
        return cls(layer.weight, layer.bias, _logit_scale(config), getattr(config, "final_logit_softcapping", None))

    def cut(self, tokens: int, device: torch.device) -> "OutputHead":
        """Keep the first so many tokens. Sizes of one family share a tokenizer, and pad their output differently."""
        bias = None if self.bias is None else self.bias[:tokens].to(device)
        return self._replace(weight=self.weight[:tokens].to(device), bias=bias)

    def likeliest(self, hidden: torch.Tensor) -> torch.Tensor:
        """Map [tokens, hidden] states to the [tokens] ids that greedy decoding would write."""
        chunks = hidden.to(self.weight.dtype).split(ROWS_AT_ONCE[hidden.device.type])
        return torch.cat([torch.nn.functional.linear(chunk, self.weight, self.bias).argmax(1) for chunk in chunks])


def _logit_scale(config: Any) -> float:
    """Read the factor on a model's logits, under the names that TRL looks for."""
    for key in ("logit_scale", "output_multiplier", "lm_head_multiplier"):
        if (scale := getattr(config, key, None)) is not None:
            return float(scale)
    scaling = float(getattr(config, "logits_scaling", None) or 1)
    return scaling if config.model_type == "hyperclovax" else 1 / scaling


class Divergence(NamedTuple):
    """TRL's generalized Jensen-Shannon divergence: KL(teacher ‖ student) at a `beta` of 0, and the reverse at 1."""

    student: OutputHead
    teacher: OutputHead
    beta: float
    temperature: float
    between_chunks: Callable[[], None]

    def mean(self, hidden: torch.Tensor, taught: torch.Tensor) -> torch.Tensor:
        """Average it over the student's and the teacher's [tokens, hidden] states. Only the former get a gradient."""
        student, teacher, rows = self.student, self.teacher, ROWS_AT_ONCE[hidden.device.type]
        chunks = []
        # TRL's own chunks take gigabytes, and would leave no turn for a chat or a pause.
        for ours, theirs in zip(hidden.split(rows), taught.to(hidden.device).split(rows), strict=True):
            self.between_chunks()
            divergence, _ = ChunkedDivergenceFunction.apply(
                *(ours.to(student.weight.dtype), student.weight, student.bias),
                *(theirs.to(teacher.weight.dtype), teacher.weight, teacher.bias),
                *(self.beta, self.temperature, student.scale, student.softcap, teacher.scale, teacher.softcap),
            )
            if divergence.requires_grad:
                divergence.register_hook(lambda _: self.between_chunks())
            chunks.append(divergence)
        return torch.cat(chunks).mean()
