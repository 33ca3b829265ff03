"""Fix which experts every token goes to, for a parity check.

Rounding flips a router's close choices, and with them a token's whole output. A right path would then look wrong.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from .layers import fused_experts


class RoutingSwitch:
    """Hooks on a model's experts that do nothing until it is turned on. It is a tensor, so a graph can read it."""

    def __init__(self, model: Any) -> None:
        self._is_on = torch.zeros((), dtype=torch.bool, device=model.get_input_embeddings().weight.device)
        modules = fused_experts(model).values()
        self._hooks = [each.register_forward_pre_hook(partial(_reroute, self._is_on)) for each in modules]

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        self._is_on.fill_(True)
        try:
            yield
        finally:
            self._is_on.fill_(False)

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()


def _reroute(is_on: torch.Tensor, experts: Any, given: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    if len(given) != 3:
        return given
    hidden, chosen, shares = given
    count, is_on = chosen.shape[-1], is_on.to(hidden.device)
    step = max(1, len(experts.down_proj) // count)
    spread = torch.arange(0, count * step, step, device=hidden.device)
    return hidden, torch.where(is_on, spread, chosen), shares.masked_fill(is_on, 1 / count)


@contextlib.contextmanager
def fixed_routing(model: Any) -> Iterator[None]:
    switch = RoutingSwitch(model)
    try:
        with switch.on():
            yield
    finally:
        switch.remove()
