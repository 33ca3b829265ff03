"""TRL's losses over flat [tokens] log-probabilities. TRL's own read the device a dozen times for unused metrics."""

from typing import Any

import torch
from torch.nn.functional import logsigmoid

Figures = dict[str, torch.Tensor]
"""The loss, and any other fields of a `Metric`, as means over a micro-batch."""


def sft(log_probs: torch.Tensor) -> Figures:
    return {"loss": -log_probs.mean()}


def dpo(policy: torch.Tensor, reference: torch.Tensor, beta: float) -> Figures:
    """Compute the sigmoid loss from [pairs, 2] log-probabilities of the chosen and the rejected reply."""
    chosen, rejected = (policy - reference).T
    margins = beta * (chosen - rejected)
    return {"loss": -logsigmoid(margins).mean(), "margin": margins.mean(), "accuracy": (margins > 0).float().mean()}


def grpo(
    log_probs: torch.Tensor,
    advantages: torch.Tensor,
    old: torch.Tensor | None,
    reference: torch.Tensor | None,
    config: Any,
) -> Figures:
    """Compute the DAPO or CISPO loss from [tokens] values. `old` is under the weights that sampled, or else NaN."""
    now, figures = log_probs.detach(), {}
    ratio = (log_probs - (now if old is None else torch.where(old.isnan(), now, old))).exp()
    if config.loss_type == "cispo":
        losses = -ratio.detach().clamp(max=config.epsilon_high) * advantages * log_probs
    else:
        clipped = ratio.clamp(1 - config.epsilon, 1 + (config.epsilon_high or config.epsilon))
        losses = -torch.min(ratio * advantages, clipped * advantages)
    if old is not None:
        figures["importance_ratio"] = ratio.mean()
    if reference is not None:
        kl = (reference - log_probs).exp() - (reference - log_probs) - 1
        kl = kl * ratio if config.use_bias_correction_kl else kl
        losses, figures["kl"] = losses + config.beta * kl, kl.mean()
    return {"loss": losses.mean(), **figures}
