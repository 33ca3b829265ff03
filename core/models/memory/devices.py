"""Place models on devices, each of which has a `MemoryBudget`, its ledger."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from ...common.errors import DoesNotFitError
from ...common.units import GB, format_bytes
from ...hardware.system import DeviceSample, read_system
from ...schema.models import Fit
from ...schema.settings import Settings
from ...schema.status import Device, Owner
from .. import runtime
from .budget import Allocation, Capacity, MemoryBudget, Shares, plan_across

DEFAULT_SHARE = 0.9
"""The rest is for the CUDA context, activations and the desktop."""
SETTLE_SECONDS = 5
_SPREAD_SLACK = 1.15
"""transformers leaves a tenth of each limit unused."""


class Placement(NamedTuple):
    shares: dict[str, float]
    """Each device's part, by its id."""
    victims: list[Allocation]
    slack: int = 0
    """For loading a base that is spread: layers go whole to one card or the next, which may leave a gap on each."""

    @property
    def device(self) -> str:
        return next(iter(self.shares))


class Devices:
    def __init__(
        self, read: Callable[[], list[DeviceSample]], settings: Callable[[], Settings], clock: Callable[[], float]
    ) -> None:
        self.read = read
        self._settings = settings
        self._clock = clock
        self.ledgers: dict[str, MemoryBudget] = {}

    def budget(self, reading: DeviceSample) -> int:
        """Return the bytes that may be used on a device. One since turned off keeps them for what is on it."""
        in_use = reading.id in self.ledgers and self.ledgers[reading.id].holdings
        if not (reading.usable or in_use) or reading.total_bytes is None:
            return 0
        cap = self._settings().available_vram_gb
        return int(min(reading.total_bytes, cap * GB) if cap else reading.total_bytes * DEFAULT_SHARE)

    def _capacity(self, device: str) -> Capacity:
        # Only system RAM can be missing from the readings, once a GPU is in use.
        reading = next((reading for reading in self.read() if reading.id == device), None) or read_system(None)
        free = (reading.free_bytes or 0) + runtime.cached_bytes(device)
        return Capacity(self.budget(reading), free, self._settings().max_loaded_bases)

    def ledger(self, reading: DeviceSample) -> MemoryBudget:
        if reading.id not in self.ledgers:
            self.ledgers[reading.id] = MemoryBudget(reading.name, lambda: self._capacity(reading.id), self._clock)
        return self.ledgers[reading.id]

    def roomiest_first(self) -> list[DeviceSample]:
        usable = (reading for reading in self.read() if reading.usable)
        return sorted(usable, key=lambda reading: -self.ledger(reading).free())

    def place(self, what: str, needed: Callable[[str], int], largest_layer: int | None = None) -> Placement:
        """Choose the device where a new base evicts the fewest bytes. Changes nothing.

        Given the bytes of its `largest_layer`, it is spread if no one device will do.
        """
        plans, refusals, readings = [], [], self.roomiest_first()
        for reading in readings:
            try:
                victims = self.ledger(reading).plan(what, needed(reading.id), new_base=True)
                plans.append(Placement({reading.id: 1}, victims))
            except DoesNotFitError as refusal:
                refusals.append(refusal)
        if plans:
            return min(plans, key=lambda plan: sum(victim.bytes for victim in plan.victims if not victim.drop))
        gpus = [reading.id for reading in readings if reading.kind == "gpu"]
        if (
            largest_layer is not None
            and len(gpus) > 1
            and (spread := self._spread(what, needed(gpus[0]), largest_layer, gpus))
        ):
            return spread
        raise refusals[0]

    def place_workers(self, what: str, needed: Callable[[str], int], count: int) -> tuple[list[str], list[Allocation]]:
        """Choose a GPU for each worker, or the processor for all, and what to evict. Changes nothing."""
        readings = sorted(self.roomiest_first(), key=lambda reading: -self.ledger(reading).room())
        devices = [readings[0].id] * count if readings[0].kind == "cpu" else [gpu.id for gpu in readings[:count]]
        if len(devices) < count:
            raise DoesNotFitError(f"{what} needs {count} GPUs, and {len(devices)} can be used. Nothing was evicted.")
        shares: Shares = {self.ledgers[device]: devices.count(device) for device in devices}
        return devices, plan_across(shares, what, needed(devices[0]))

    def _spread(self, what: str, needed: int, largest_layer: int, gpus: list[str]) -> Placement | None:
        """Spread a base over as few cards as will do, in proportion to their room."""
        rooms = sorted(((self.ledgers[gpu].room(), gpu) for gpu in gpus), reverse=True)
        for count in range(2, len(rooms) + 1):
            wanted = math.floor((needed + count * largest_layer) * _SPREAD_SLACK)
            if (total := sum(room for room, _ in rooms[:count])) >= wanted:
                shares = {gpu: room / total for room, gpu in rooms[:count]}
                by_ledger = {self.ledgers[gpu]: share for gpu, share in shares.items()}
                return Placement(shares, plan_across(by_ledger, what, wanted, new_base=True), wanted - needed)
        return None

    def gpu_free(self) -> int | None:
        gpus = [reading.free_bytes or 0 for reading in self.read() if reading.kind == "gpu" and reading.usable]
        return sum(gpus) if gpus else None

    def await_gpu_free(self, target: int) -> None:
        """Wait for the driver to report freed memory. It does so late, and a reservation would be refused."""
        deadline = time.monotonic() + SETTLE_SECONDS
        while (self.gpu_free() or 0) < target and time.monotonic() < deadline:
            time.sleep(0.05)

    def describe(self, reading: DeviceSample) -> Device:
        owners: dict[Owner, int] = {"base": 0, "adapter": 0, "cache": 0, "job": 0}
        for allocation in self.ledger(reading).holdings:
            owners[allocation.owner] += self.ledger(reading).part(allocation)
        if reading.used_bytes is not None:
            owners["other"] = max(0, reading.used_bytes - sum(owners.values()))
        return Device(**vars(reading), used_bytes=reading.used_bytes, budget_bytes=self.budget(reading), owners=owners)


def describe_fit(
    device: str, ledgers: list[MemoryBudget], sizes: tuple[int, int, int], victims: list[Allocation], refusal: str
) -> Fit:
    """Put a plan's victims, or its refusal, into words. `sizes` are the weights', the working and the needed bytes."""
    weights, working, needed = sizes
    evicts = [victim.label for victim in victims if victim.parent not in victims and not victim.drop]
    free = sum(ledger.free() + sum(each.bytes for each in ledger.holdings if each.drop) for ledger in ledgers)
    cost = f" after evicting {', '.join(evicts)}" if evicts else f", which has {format_bytes(free)} free"
    fits = f"Needs {format_bytes(needed)}, and fits in {' with '.join(ledger.name for ledger in ledgers)}{cost}."
    return Fit(
        fits=not refusal,
        device=device,
        weight_bytes=weights,
        working_bytes=working,
        needed_bytes=needed,
        free_bytes=max(0, free),
        evicts=evicts,
        reason=refusal.removesuffix(" Nothing was evicted.") or fits,
    )
