"""A plan for memory, in words."""

from collections.abc import Sequence
from typing import NamedTuple

from ...common.errors import DoesNotFitError
from ...common.units import format_bytes
from ...schema.models import Fit
from .budget import Allocation, MemoryBudget


class Sizes(NamedTuple):
    weights: int
    working: int
    needed: int


def describe_fit(
    device: str,
    ledgers: Sequence[MemoryBudget],
    sizes: Sizes,
    victims: Sequence[Allocation],
    refusal: DoesNotFitError | None,
) -> Fit:
    evicts = [victim.label for victim in victims if victim.parent not in victims and not victim.drop]
    free = sum(ledger.free() + sum(h.bytes for h in ledger.holdings if h.drop) for ledger in ledgers)
    cost = f" after evicting {', '.join(evicts)}" if evicts else f", which has {format_bytes(free)} free"
    fits = f"Needs {format_bytes(sizes.needed)}, and fits in {' with '.join(ledger.name for ledger in ledgers)}{cost}."
    return Fit(
        fits=refusal is None,
        device=device,
        weight_bytes=sizes.weights,
        working_bytes=sizes.working,
        needed_bytes=sizes.needed,
        free_bytes=max(0, free),
        evicts=evicts,
        reason=str(refusal).removesuffix(" Nothing was evicted.") if refusal else fits,
    )
