"""Memory that grows and shrinks: a part that is needed, and a spare part that anyone else may have."""

from collections.abc import Callable

from .budget import Allocation, MemoryBudget, plan_across


class Allowance:
    """Two holdings on a base. Like a ledger, it only keeps the books; the caller locks and frees."""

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
        ledger, shares = self._ledger, self._base.shares or {self._ledger: 1}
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
