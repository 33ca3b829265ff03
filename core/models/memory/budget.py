"""Who holds a device's memory, and who must go to make room. Bookkeeping only; the caller locks and frees."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ...common.errors import DoesNotFitError
from ...common.units import format_bytes, plural
from ...schema.status import Owner


class Capacity(NamedTuple):
    budget: int
    driver_free: int
    """What the device has left, after other programs too."""
    max_bases: int | None = None


@dataclass(eq=False)
class Allocation:
    """A base, something that sits on one and goes when it goes, or a job that needs none."""

    owner: Owner
    label: str
    bytes: int
    parent: "Allocation | None" = None
    leases: int = 0
    pinned: bool = False
    last_used: float = 0.0
    drop: Callable[[], None] | None = None
    """For a holding that only saves time. It goes before anything else, and this frees it."""
    shares: dict["MemoryBudget", float] = field(default_factory=dict)
    """For a base that is spread: each device's part of it, and of whatever sits on it."""


class MemoryBudget:
    def __init__(self, name: str, capacity: Callable[[], Capacity], clock: Callable[[], float]) -> None:
        self.name = name
        self._capacity = capacity
        self._clock = clock
        self.holdings: list[Allocation] = []

    def _shares(self, holding: Allocation) -> dict["MemoryBudget", float]:
        return (holding.parent or holding).shares or {self: 1}

    def part(self, holding: Allocation) -> int:
        """Its bytes on this device."""
        return math.ceil(holding.bytes * self._shares(holding)[self])

    def used(self) -> int:
        return sum(map(self.part, self.holdings))

    def room(self) -> int:
        """What could be had by evicting all that may be."""
        return self.free() + sum(self.part(holding) for holding in self.holdings if not self.is_protected(holding))

    def free(self) -> int:
        capacity = self._capacity()
        return min(capacity.budget - self.used(), capacity.driver_free)

    def family(self, holding: Allocation) -> list[Allocation]:
        """What sits on a holding, then the holding."""
        return [*(other for other in self.holdings if other.parent is holding), holding]

    def is_protected(self, holding: Allocation) -> bool:
        return holding.leases > 0 or any(member.pinned for member in self.family(holding))

    def plan(
        self, what: str, needed: int, *, new_base: bool = False, keep: Allocation | None = None
    ) -> list[Allocation]:
        """Who must go for `needed` bytes to be free, least recently used first. Changes nothing."""
        free = self.free()
        if free >= needed and not new_base:
            return []
        # A base is used whenever anything on it is, so on a tie its adapters come first.
        idle = sorted(
            (holding for holding in self.holdings if holding is not keep and not self.is_protected(holding)),
            key=lambda holding: (not holding.drop, holding.last_used, holding.parent is None),
        )
        victims: dict[Allocation, None] = {}
        limit = self._capacity().max_bases
        if new_base and limit:
            excess = sum(holding.owner == "base" for holding in self.holdings) + 1 - limit
            idle_bases = [holding for holding in idle if holding.owner == "base"]
            if excess > len(idle_bases):
                raise DoesNotFitError(
                    f"{what} cannot be loaded: max_loaded_bases allows {plural(limit, 'base')} on {self.name}."
                    f"{self._held()} Raise that setting, or unload one. Nothing was evicted."
                )
            for base in idle_bases[: max(excess, 0)]:
                victims.update(dict.fromkeys(self.family(base)))
        for holding in idle:
            if free + sum(map(self.part, victims)) >= needed:
                break
            if self.part(holding):
                victims.update(dict.fromkeys(self.family(holding)))
        if (room := free + sum(map(self.part, victims))) < needed:
            raise DoesNotFitError(self._refusal(what, needed, max(room, 0)))
        return list(victims)

    def _held(self) -> str:
        held = [holding.label for holding in self.holdings if holding.parent is None and self.is_protected(holding)]
        return f" In use or pinned: {', '.join(held)}." if held else ""

    def _refusal(self, what: str, needed: int, room: int) -> str:
        budget, driver_free, _ = self._capacity()
        others = " Other programs hold part of that." if driver_free < budget - self.used() else ""
        return (
            f"{what} does not fit: it needs {format_bytes(needed)}, and at most {format_bytes(room)} of the "
            f"{format_bytes(budget)} budget on {self.name} can be had.{others}{self._held()} "
            "Choose a smaller model, fewer bits, a shorter length or a smaller batch. Nothing was evicted."
        )

    def admit(self, holding: Allocation, headroom: int = 0) -> list[Allocation]:
        """Enter a holding with one lease, leaving `headroom` free. Returns the victims, now off the ledger."""
        victims = self._evict(holding, holding.bytes + headroom, holding.owner == "base", holding.parent)
        for ledger in self._shares(holding):
            ledger.holdings.append(holding)
        self.lease(holding)
        return victims

    def resize(self, holding: Allocation, size: int) -> list[Allocation]:
        """For a leased holding. Shrinking always succeeds."""
        victims = self._evict(holding, size - holding.bytes, False, None) if size > holding.bytes else []
        holding.bytes = size
        return victims

    def record(self, holding: Allocation, size: int) -> None:
        """Set the size of a holding whose room the caller has seen to. With no bytes it is off the ledger."""
        if not size:
            self.forget([holding])
        elif holding not in self.holdings:
            for ledger in self._shares(holding):
                ledger.holdings.append(holding)
        holding.bytes, holding.last_used = size, self._clock()

    def _evict(self, holding: Allocation, needed: int, new_base: bool, keep: Allocation | None) -> list[Allocation]:
        shares = self._shares(holding)
        victims = plan_across(shares, holding.label, needed, new_base=new_base, keep=keep) if needed else []
        for ledger in shares:
            ledger.forget(victims)
        return victims

    def forget(self, gone: list[Allocation]) -> list[Allocation]:
        """Take holdings off every ledger that they are on."""
        for ledger in {self, *(ledger for holding in gone for ledger in (holding.parent or holding).shares)}:
            ledger.holdings = [holding for holding in ledger.holdings if holding not in gone]
        return gone

    def lease(self, holding: Allocation) -> None:
        self._count(holding, +1)

    def release(self, holding: Allocation) -> None:
        """Idle time starts here, at the end of a use."""
        self._count(holding, -1)

    def _count(self, holding: Allocation, change: int) -> None:
        now = self._clock()
        for member in (holding, holding.parent):
            if member:
                member.leases += change
                member.last_used = now

    def remove(self, holding: Allocation) -> list[Allocation]:
        """Take an unleased holding off the ledger, with what sits on it."""
        return self.forget(self.family(holding))

    def expire(self, timeout: float) -> list[Allocation]:
        """Remove and return whatever has been idle for `timeout` seconds."""
        cutoff = self._clock() - timeout
        stale = [holding for holding in self.holdings if holding.last_used <= cutoff and not self.is_protected(holding)]
        return self.forget(stale)


def plan_across(
    shares: Mapping[MemoryBudget, float],
    what: str,
    needed: int,
    *,
    new_base: bool = False,
    keep: Allocation | None = None,
) -> list[Allocation]:
    """Who must go for each device to have its share of `needed`."""
    plans = (
        ledger.plan(what, math.ceil(needed * part), new_base=new_base, keep=keep) for ledger, part in shares.items()
    )
    return list(dict.fromkeys(victim for plan in plans for victim in plan))
