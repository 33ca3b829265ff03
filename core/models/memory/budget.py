"""Memory accounting and the eviction policy of one device. Bookkeeping only: the caller locks and frees."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...common.errors import DoesNotFitError
from ...common.units import format_bytes, plural
from ...schema.status import Owner

Shares = dict["MemoryBudget", float]


class Capacity(NamedTuple):
    budget: int
    driver_free: int
    """What the device has left, after other programs too."""
    max_bases: int | None = None


@dataclass(eq=False)
class Allocation:
    """Memory for a base, for something that sits on one and goes when it goes, or for a job that needs none."""

    owner: Owner
    label: str
    bytes: int
    parent: "Allocation | None" = None
    leases: int = 0
    pinned: bool = False
    last_used: float = 0.0
    drop: Callable[[], None] | None = None
    """For an allocation that only saves time. It goes before anything else, and this frees it."""
    shares: Shares = field(default_factory=dict)
    """For a base that is spread: each device's part of it, and of whatever sits on it."""


class MemoryBudget:
    def __init__(self, name: str, capacity: Callable[[], Capacity], clock: Callable[[], float]) -> None:
        self.name = name
        self._capacity = capacity
        self._clock = clock
        self.holdings: list[Allocation] = []

    def shares(self, allocation: Allocation) -> Shares:
        return (allocation.parent or allocation).shares or {self: 1}

    def part(self, allocation: Allocation) -> int:
        """Return an allocation's bytes on this device."""
        return math.ceil(allocation.bytes * self.shares(allocation)[self])

    def used(self) -> int:
        return sum(map(self.part, self.holdings))

    def room(self) -> int:
        """Return the bytes that would be free after evicting all that may be."""
        return self.free() + sum(
            self.part(allocation) for allocation in self.holdings if not self.is_protected(allocation)
        )

    def free(self) -> int:
        capacity = self._capacity()
        return min(capacity.budget - self.used(), capacity.driver_free)

    def family(self, allocation: Allocation) -> list[Allocation]:
        """Return what sits on an allocation, and then the allocation."""
        return [*(other for other in self.holdings if other.parent is allocation), allocation]

    def is_protected(self, allocation: Allocation) -> bool:
        return allocation.leases > 0 or any(member.pinned for member in self.family(allocation))

    def plan(
        self, what: str, needed: int, *, new_base: bool = False, keep: Allocation | None = None
    ) -> list[Allocation]:
        """Choose what to evict for `needed` bytes to be free, least recently used first. Changes nothing."""
        free = self.free()
        if free >= needed and not new_base:
            return []
        # A base is used whenever anything on it is, so on a tie its adapters come first.
        idle = sorted(
            (
                allocation
                for allocation in self.holdings
                if allocation is not keep and not self.is_protected(allocation)
            ),
            key=lambda allocation: (not allocation.drop, allocation.last_used, allocation.parent is None),
        )
        victims: dict[Allocation, None] = {}
        limit = self._capacity().max_bases
        if new_base and limit:
            excess = sum(allocation.owner == "base" for allocation in self.holdings) + 1 - limit
            idle_bases = [allocation for allocation in idle if allocation.owner == "base"]
            if excess > len(idle_bases):
                raise DoesNotFitError(
                    f"{what} cannot be loaded: max_loaded_bases allows {plural(limit, 'base')} on {self.name}."
                    f"{self._held()} Raise that setting, or unload one. Nothing was evicted."
                )
            for base in idle_bases[: max(excess, 0)]:
                victims.update(dict.fromkeys(self.family(base)))
        for allocation in idle:
            if free + sum(map(self.part, victims)) >= needed:
                break
            if self.part(allocation):
                victims.update(dict.fromkeys(self.family(allocation)))
        if (room := free + sum(map(self.part, victims))) < needed:
            raise DoesNotFitError(self._refusal(what, needed, max(room, 0)))
        return list(victims)

    def _held(self) -> str:
        held = [
            allocation.label
            for allocation in self.holdings
            if allocation.parent is None and self.is_protected(allocation)
        ]
        return f" In use or pinned: {', '.join(held)}." if held else ""

    def _refusal(self, what: str, needed: int, room: int) -> str:
        budget, driver_free, _ = self._capacity()
        others = " Other programs hold part of that." if driver_free < budget - self.used() else ""
        return (
            f"{what} does not fit: it needs {format_bytes(needed)}, and at most {format_bytes(room)} of the "
            f"{format_bytes(budget)} budget on {self.name} can be had.{others}{self._held()} "
            "Choose a smaller model, fewer bits, a shorter length or a smaller batch. Nothing was evicted."
        )

    def admit(self, allocation: Allocation, headroom: int = 0) -> list[Allocation]:
        """Add an allocation with one lease, leaving `headroom` free. Returns the victims, now off the ledger."""
        victims = self._evict(allocation, allocation.bytes + headroom, allocation.owner == "base", allocation.parent)
        for ledger in self.shares(allocation):
            ledger.holdings.append(allocation)
        self.lease(allocation)
        return victims

    def resize(self, allocation: Allocation, size: int) -> list[Allocation]:
        """Resize a leased allocation, and return the victims. Shrinking always succeeds."""
        victims = self._evict(allocation, size - allocation.bytes, False, None) if size > allocation.bytes else []
        allocation.bytes = size
        return victims

    def record(self, allocation: Allocation, size: int) -> None:
        """Set the size of an allocation whose room the caller has seen to. With no bytes it is off the ledger."""
        if not size:
            self.forget([allocation])
        elif allocation not in self.holdings:
            for ledger in self.shares(allocation):
                ledger.holdings.append(allocation)
        allocation.bytes, allocation.last_used = size, self._clock()

    def _evict(self, allocation: Allocation, needed: int, new_base: bool, keep: Allocation | None) -> list[Allocation]:
        shares = self.shares(allocation)
        victims = plan_across(shares, allocation.label, needed, new_base=new_base, keep=keep) if needed else []
        for ledger in shares:
            ledger.forget(victims)
        return victims

    def forget(self, gone: list[Allocation]) -> list[Allocation]:
        """Take allocations off every ledger that they are on."""
        for ledger in {self, *(ledger for allocation in gone for ledger in (allocation.parent or allocation).shares)}:
            ledger.holdings = [allocation for allocation in ledger.holdings if allocation not in gone]
        return gone

    def lease(self, allocation: Allocation) -> None:
        self._count(allocation, +1)

    def release(self, allocation: Allocation) -> None:
        """End a lease. Idle time starts here."""
        self._count(allocation, -1)

    def _count(self, allocation: Allocation, change: int) -> None:
        now = self._clock()
        for member in (allocation, allocation.parent):
            if member:
                member.leases += change
                member.last_used = now

    def remove(self, allocation: Allocation) -> list[Allocation]:
        """Take an unleased allocation off the ledger, with what sits on it."""
        return self.forget(self.family(allocation))

    def expire(self, timeout: float) -> list[Allocation]:
        """Remove and return whatever has been idle for `timeout` seconds."""
        cutoff = self._clock() - timeout
        stale = [
            allocation
            for allocation in self.holdings
            if allocation.last_used <= cutoff and not self.is_protected(allocation)
        ]
        return self.forget(stale)


def plan_across(
    shares: Shares, what: str, needed: int, *, new_base: bool = False, keep: Allocation | None = None
) -> list[Allocation]:
    """Choose what to evict for each device to have its share of `needed`."""
    plans = (
        ledger.plan(what, math.ceil(needed * part), new_base=new_base, keep=keep) for ledger, part in shares.items()
    )
    return list(dict.fromkeys(victim for plan in plans for victim in plan))


class Allowance:
    """Memory on a base that grows and shrinks: a needed part, and a spare part that anyone else may take."""

    def __init__(
        self, ledger: MemoryBudget, base: Allocation, labels: tuple[str, str], drop: Callable[[], None]
    ) -> None:
        """`labels` are the needed part's and the spare part's. `drop` frees the spare part once it has been taken."""
        self._ledger, self._base = ledger, base
        self._needed = Allocation("cache", labels[0], 0, base)
        self._spare = Allocation("cache", labels[1], 0, base, drop=drop)

    def resize(self, needed: int, wanted: int) -> tuple[int, list[Allocation]]:
        """Hold `needed` bytes, evicting what must go, and up to `wanted` in all from free memory.

        Returns the bytes granted, and the victims. Raises `DoesNotFitError` and changes nothing if the need is not met.
        """
        ledger, shares = self._ledger, self._ledger.shares(self._base)
        held = sum(part.bytes for part in (self._needed, self._spare) if part in ledger.holdings)
        granted, victims = max(needed, wanted), []
        # Bytes that only change sides are already allocated, so the device is not read for them.
        if granted > held:
            granted = min(granted, held + max(0, min(int(each.free() / share) for each, share in shares.items())))
        if granted < needed:
            granted, victims = needed, plan_across(shares, self._needed.label, needed - held, keep=self._spare)
            ledger.forget(victims)
        if bool(needed) != bool(self._needed.leases):
            (ledger.lease if needed else ledger.release)(self._needed)
        ledger.record(self._needed, needed)
        ledger.record(self._spare, granted - needed)
        return granted, victims
