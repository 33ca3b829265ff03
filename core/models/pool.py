"""Loads and evicts as the ledgers decide. Use is a lease: what is leased or pinned is never evicted."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

from ..common.errors import DoesNotFitError
from ..common.operation import OperationContext
from ..common.units import format_bytes, format_duration
from ..schema.models import Fit, Quantization
from ..schema.settings import Settings
from ..schema.status import Device, LoadedArchetype, LoadedBase, Owner, Unloaded
from .bases import Base, BaseKey
from .loaded import AdapterRef, LoadedAdapter, LoadedModel
from .loader import Loader
from .memory.allowance import Allowance
from .memory.budget import Allocation, plan_across
from .memory.devices import Devices, Placement
from .memory.dims import ModelDims, float_bytes
from .memory.fit import Sizes, describe_fit
from .memory.wait_queue import MemoryWaitQueue, OccupiedError
from .runtime import FairLock

Seat = tuple[BaseKey, tuple[str, str | None]]
Gone = LoadedModel | LoadedAdapter | Allocation
"""What has left a ledger, and is yet to be freed."""
MemoryEstimate = Callable[[int], int]
"""Given the size of a float, the bytes that the caller will go on to reserve."""

Plan = Callable[[], list[Allocation]]
"""Says who must go to make some room, or raises `DoesNotFitError`. It changes nothing."""


class Reservation(Protocol):
    def __call__(self, size: int) -> None:
        """Set the size, evicting what must go, or raise `DoesNotFitError` and change nothing."""


def _require_whole(stage: LoadedModel, whole: bool) -> None:
    if whole and stage.holding.shares:
        raise DoesNotFitError(
            f"{stage.key.label} is spread over several GPUs, and training needs it on one. "
            "Unload what else is on them, or choose a smaller model or fewer bits."
        )


class ModelPool:
    def __init__(
        self,
        devices: Devices,
        loader: Loader,
        settings: Callable[[], Settings],
        note: Callable[[str, str], None],
        clock: Callable[[], float],
    ) -> None:
        self.devices = devices
        self.on_unload: Callable[[LoadedModel], None] = lambda _: None
        """Called before a base's memory is freed, for whoever else refers to it."""
        self._loader = loader
        self._settings = settings
        self._note = note
        self._clock = clock
        # `_lock` guards the books and is held briefly; `_loading` lets one slow load run at a time.
        self._lock = threading.RLock()
        self._loading = FairLock()
        self._wait_queue = MemoryWaitQueue()
        self._stages: dict[BaseKey, LoadedModel] = {}
        self._residents: dict[Seat, LoadedAdapter] = {}
        self._measured: dict[tuple[BaseKey, int], int] = {}
        self._ids = itertools.count(1)

    # Looking

    def describe(self) -> tuple[list[Device], list[LoadedBase], list[LoadedArchetype]]:
        readings = self.devices.read()
        with self._lock:
            return (
                [self.devices.describe(reading) for reading in readings],
                [stage.describe() for stage in self._stages.values()],
                [resident.describe() for resident in self._residents.values()],
            )

    def residents(self, archetype: str) -> list[LoadedAdapter]:
        with self._lock:
            return [resident for resident in self._residents.values() if resident.role.archetype == archetype]

    def _width(self, device: str) -> int:
        return float_bytes(self._settings().dtype, device)

    def _lump(self, shape: ModelDims) -> int:
        """The embeddings, on a GPU."""
        return shape.vocabulary * shape.hidden * self._width("a GPU")

    def _weight_bytes(self, key: BaseKey | None, shape: ModelDims, quantization: Quantization, device: str) -> int:
        width = self._width(device)
        return (key and self._measured.get((key, width))) or shape.weight_bytes(quantization, width)

    def fit(
        self,
        what: str,
        key: BaseKey | None,
        shape: ModelDims,
        quantization: Quantization,
        working: MemoryEstimate,
        *,
        whole: bool,
    ) -> Fit:
        """What a lease would need and evict, once it has its turn. `key` is None for a base that is not downloaded.

        `whole` is for work that needs the base on one device.
        """
        if (now := self._fit_now(what, key, shape, quantization, working, whole)).fits:
            return now
        with self._lock, self._wait_queue.as_if_answered(self._stages):
            return self._fit_now(what, key, shape, quantization, working, whole)

    def _fit_now(
        self,
        what: str,
        key: BaseKey | None,
        shape: ModelDims,
        quantization: Quantization,
        working: MemoryEstimate,
        whole: bool,
    ) -> Fit:
        def needed(device: str) -> int:
            return working(self._width(device)) + (0 if stage else self._weight_bytes(key, shape, quantization, device))

        with self._lock:
            stage = self._stages.get(key) if key else None
            device, victims, refusal = stage.device if stage else self.devices.roomiest_first()[0].id, [], None
            ledgers = [self.devices.ledgers[device]]
            try:
                if stage:
                    _require_whole(stage, whole)
                    shares = stage.holding.shares or {stage.ledger: 1}
                    ledgers, victims = list(shares), plan_across(shares, what, needed(device), keep=stage.holding)
                else:
                    placement = self.devices.place(what, needed, lump=None if whole else self._lump(shape))
                    device, victims = placement.device, placement.victims
                    ledgers = [self.devices.ledgers[each] for each in placement.shares]
            except DoesNotFitError as error:
                refusal = error
            weights = self._weight_bytes(key, shape, quantization, device)
            sizes = Sizes(weights, working(self._width(device)), needed(device))
            return describe_fit(device, ledgers, sizes, victims, refusal)

    def fit_workers(self, what: str, each: MemoryEstimate, count: int) -> Fit:
        """What `set_aside` would need and evict."""
        with self._lock:
            devices, victims, refusal = [self.devices.roomiest_first()[0].id], list[Allocation](), None
            try:
                devices, victims = self.devices.place_workers(what, lambda on: each(self._width(on)), count)
            except DoesNotFitError as error:
                refusal = error
            ledgers, size = [self.devices.ledgers[on] for on in dict.fromkeys(devices)], each(self._width(devices[0]))
            return describe_fit(devices[0], ledgers, Sizes(0, size * count, size * count), victims, refusal)

    # Waiting

    def _blockers(self, plan: Plan) -> set[BaseKey]:
        """The bases whose replies must end before `plan` works. Raises `DoesNotFitError` if that would not help."""
        with self._lock:
            with contextlib.suppress(DoesNotFitError):
                plan()
                return set()
            with self._wait_queue.as_if_answered(self._stages):
                victims = plan()
            busy = [victim.parent or victim for victim in victims if victim.leases]
            return {key for key, stage in self._stages.items() if stage.holding in busy}

    def _await_replies(self, plan: Plan) -> None:
        """Send the caller back to the lobby if replies hold the memory that `plan` needs."""
        if self._blockers(plan):
            raise OccupiedError(partial(self._blockers, plan))

    # Leasing

    def lease_base(
        self, base: Base, working: MemoryEstimate, task: OperationContext, purpose: str, *, whole: bool
    ) -> contextlib.AbstractContextManager[LoadedModel]:
        """Keep a base for a job, which waits its turn as a request does."""

        @contextlib.contextmanager
        def lease() -> Iterator[LoadedModel]:
            with self._leased_base(base, working, task, purpose, whole) as stage:
                # If it can never have that much, the job may yet make do with less.
                with contextlib.suppress(DoesNotFitError):
                    self._await_replies(self._plan_on(stage, purpose, working(self._width(stage.device))))
                yield stage

        return self._wait_queue.admit(base.key, lease, task, brief=False)

    def _plan_on(self, stage: LoadedModel, what: str, size: int) -> Plan:
        return partial(plan_across, stage.holding.shares or {stage.ledger: 1}, what, size, keep=stage.holding)

    @contextlib.contextmanager
    def _leased_base(
        self, base: Base, working: MemoryEstimate, task: OperationContext, purpose: str, whole: bool
    ) -> Iterator[LoadedModel]:
        stage = self._lease_loaded(base.key)
        if stage is None:
            task.report(f"Loading {base.key.label}")
            with self._loading.turn(task):
                stage = self._lease_loaded(base.key) or self._load_base(base, working, task, purpose, whole)
        try:
            task.check()
            _require_whole(stage, whole)
            yield stage
        finally:
            with self._lock:
                stage.ledger.release(stage.holding)

    def _lease_loaded(self, key: BaseKey) -> LoadedModel | None:
        with self._lock:
            stage = self._stages.get(key)
            if stage is None or stage.loaded is None:
                return None
            stage.ledger.lease(stage.holding)
            return stage

    def _load_base(
        self, base: Base, working: MemoryEstimate, task: OperationContext, purpose: str, whole: bool
    ) -> LoadedModel:
        key = base.key

        def weights(device: str) -> int:
            return self._weight_bytes(key, base.folder.shape, key.quantization, device)

        def place() -> Placement:
            lump = None if whole else self._lump(base.folder.shape)
            return self.devices.place(key.label, lambda on: weights(on) + working(self._width(on)), lump=lump)

        with self._lock:
            self._await_replies(lambda: place().victims)
            placement = place()
            device, ledgers = placement.device, {each: self.devices.ledgers[each] for each in placement.shares}
            ledger, holding, slack = ledgers[device], Allocation("base", key.label, weights(device)), placement.slack
            if len(ledgers) > 1:
                holding.shares = {ledgers[each]: share for each, share in placement.shares.items()}
            room = {each: int((holding.bytes + slack) * share) for each, share in placement.shares.items()}
            gone = self._strike(ledger.admit(holding, headroom=slack + working(self._width(device))))
            stage = self._stages[key] = LoadedModel(f"base-{next(self._ids)}", key, device, ledger, holding)
        started = self._clock()
        try:
            self._evict(gone, f"to make room for {key.label}, for {purpose}")
            loaded = self._loader.load_base(base, room, self._settings(), task)
        except BaseException:
            with self._lock:
                ledger.remove(holding)
                del self._stages[key]
            self._loader.release_memory()
            raise
        self._loader.release_memory()
        with self._lock:
            stage.loaded = loaded
            holding.bytes = self._measured[key, self._width(device)] = loaded.bytes
            if holding.shares:
                holding.shares = {ledgers[each]: loaded.bytes_on(each) / loaded.bytes for each in ledgers}
                parts = ", ".join(f"{format_bytes(each.part(holding))} on {each.name}" for each in holding.shares)
                loaded.notes.append(f"It fits on no one GPU, so it is spread: {parts}.")
        took = format_duration(self._clock() - started)
        self._note("load", f"Loaded {key.label} for {purpose}: {format_bytes(loaded.bytes)} in {took}.")
        return stage

    def lease(
        self, base: Base, role: AdapterRef, working: MemoryEstimate, task: OperationContext, *, brief: bool = False
    ) -> contextlib.AbstractContextManager[LoadedAdapter]:
        """Load what is missing and keep it until the block ends. Those who need its memory wait if it is `brief`."""
        return self._wait_queue.admit(base.key, partial(self._leased, base, role, working, task), task, brief=brief)

    @contextlib.contextmanager
    def _leased(
        self, base: Base, role: AdapterRef, working: MemoryEstimate, task: OperationContext
    ) -> Iterator[LoadedAdapter]:
        key = (base.key, role.identity)
        resident = self._lease_resident(key)
        if resident is None:
            role.verify()
            adapter_bytes = sum(file.stat().st_size for file in role.folder.iterdir()) if role.folder else 0
            with self._leased_base(
                base, lambda width: working(width) + adapter_bytes, task, role.archetype, whole=False
            ) as stage:
                resident = self._seat(stage, role, working, task)
        try:
            yield resident
        finally:
            with self._lock:
                resident.stage.ledger.release(resident.holding)
            if resident.retired:
                self.retire(resident)

    def _lease_resident(self, key: Seat) -> LoadedAdapter | None:
        with self._lock:
            if resident := self._residents.get(key):
                resident.stage.ledger.lease(resident.holding)
            return resident

    def _seat(
        self, stage: LoadedModel, role: AdapterRef, working: MemoryEstimate, task: OperationContext
    ) -> LoadedAdapter:
        key = (stage.key, role.identity)
        with stage.seating.turn(task):
            if resident := self._lease_resident(key):
                return resident
            size = self._loader.adapter_bytes(stage.weights, role.folder) if role.folder else 0
            resident = LoadedAdapter(role, stage, Allocation("adapter", role.label, size, stage.holding))
            # With room to answer, or the adapters of waiting requests could leave none for any of them.
            headroom = working(self._width(stage.device)) if size else 0
            with self._lock:
                if size:
                    self._await_replies(self._plan_on(stage, role.label, size + headroom))
                gone = self._strike(stage.ledger.admit(resident.holding, headroom))
            self._evict(gone, f"to make room for {role.label}")
            try:
                if role.folder:
                    resident.adapter = self._loader.load_adapter(stage.weights, role.folder, task)
            except BaseException:
                self._withdraw(stage, resident.holding)
                raise
            with self._lock:
                resident.holding.bytes = resident.adapter.bytes if resident.adapter else 0
                self._residents[key] = resident
        aside = f" {resident.adapter.note}" if resident.adapter and resident.adapter.note else ""
        self._note("load", f"Loaded {role.label} on {stage.key.label}.{aside}")
        return resident

    @contextlib.contextmanager
    def reserve(self, stage: LoadedModel, owner: Owner, label: str, size: int = 0) -> Iterator[Reservation]:
        """Working memory on a leased base."""
        holding = Allocation(owner, label, size, stage.holding)

        def resize(size: int) -> None:
            with self._lock:
                gone = self._strike(stage.ledger.resize(holding, size))
            self._evict(gone, f"to make room for {label}")

        with self._lock:
            gone = self._strike(stage.ledger.admit(holding))
        self._evict(gone, f"to make room for {label}")
        try:
            yield resize
        finally:
            self._withdraw(stage, holding)

    @contextlib.contextmanager
    def set_aside(self, label: str, each: MemoryEstimate, count: int) -> Iterator[list[str]]:
        """Memory for other processes. Yields the device of each."""
        with self._lock:
            devices, _ = self.devices.place_workers(label, lambda on: each(self._width(on)), count)
        with self.reserve_apart(devices, label, each(self._width(devices[0]))):
            # What torch has cached here counts as free, and is of no use to another process.
            self._loader.release_memory()
            yield devices

    @contextlib.contextmanager
    def reserve_apart(self, devices: Sequence[str], label: str, each: int) -> Iterator[None]:
        """Memory that sits on no base: `each` bytes on every device, as often as it is named."""
        ledgers = [self.devices.ledgers[device] for device in devices]
        holding = Allocation("job", label, each * len(ledgers))
        holding.shares = {ledger: ledgers.count(ledger) / len(ledgers) for ledger in ledgers}
        with self._lock:
            gone = self._strike(ledgers[0].admit(holding))
        try:
            self._evict(gone, f"to make room for {label}")
            yield
        finally:
            with self._lock:
                ledgers[0].remove(holding)

    def allowance(
        self, stage: LoadedModel, labels: tuple[str, str], drop: Callable[[], None]
    ) -> Callable[[int, int], int]:
        """Open an `Allowance` on a base. Returns a function from the bytes needed and wanted to those granted."""
        allowance = Allowance(stage.ledger, stage.holding, labels, drop)

        def resize(needed: int, wanted: int) -> int:
            with self._lock:
                if self._stages.get(stage.key) is not stage:
                    return needed
                granted, victims = allowance.resize(needed, wanted)
                gone = self._strike(victims)
            self._evict(gone, f"to make room for {labels[0]}")
            return granted

        return resize

    def add_to_base(self, stage: LoadedModel, size: int) -> None:
        """Count memory that has been taken for a base since its load, and that goes when it goes."""
        with self._lock:
            stage.holding.bytes += size

    def _withdraw(self, stage: LoadedModel, holding: Allocation) -> None:
        with self._lock:
            stage.ledger.release(holding)
            stage.ledger.remove(holding)

    # Unloading

    def _strike(self, holdings: list[Allocation]) -> list[Gone]:
        """Under the lock: forget what has just left a ledger. It is freed afterwards, outside the lock."""
        if not holdings:
            return []
        # Spare memory on a base that goes is freed with it.
        spare = [holding for holding in holdings if holding.drop and holding.parent not in holdings]
        residents = [self._residents.pop(key) for key, r in list(self._residents.items()) if r.holding in holdings]
        stages = [self._stages.pop(key) for key, s in list(self._stages.items()) if s.holding in holdings]
        return [*spare, *residents, *stages]

    def _evict(self, gone: list[Gone], why: str) -> None:
        self._free(gone, "evict", lambda what, idle: f"Evicted {what}, idle {idle}, {why}.")

    def _free(self, struck: list[Gone], kind: str, sentence: Callable[[str, str], str]) -> None:
        for spare in struck:
            if isinstance(spare, Allocation) and spare.drop:
                spare.drop()
        if not (gone := [item for item in struck if not isinstance(item, Allocation)]):
            return
        gpu_free = self.devices.gpu_free()
        for item in gone:
            if isinstance(item, LoadedModel):
                self.on_unload(item)
                item.loaded = None
            else:
                item.adapter = None
        bases = [item for item in gone if isinstance(item, LoadedModel)]
        # An adapter's tensors go by themselves; a collection would stall every reply in progress.
        if bases:
            self._loader.release_memory()
            if gpu_free is not None:
                self.devices.await_gpu_free(gpu_free + sum(base.holding.bytes for base in bases) // 2)
        for item in gone:
            if isinstance(item, LoadedModel) or item.stage not in bases:
                riders = [
                    other.role.label for other in gone if isinstance(other, LoadedAdapter) and other.stage is item
                ]
                what = item.holding.label + (f" with {', '.join(riders)}" if riders else "")
                self._note(kind, sentence(what, format_duration(max(0, self._clock() - item.holding.last_used))))

    def unload(self, archetype: str | None = None, version: str | None = None, base: BaseKey | None = None) -> Unloaded:
        """Unload what matches and is idle, pinned or not. Its base, and `base`, go if nothing else is on them."""
        with self._lock:
            chosen = [
                resident
                for resident in self._residents.values()
                if archetype in (None, resident.role.archetype) and version in (None, resident.role.version)
            ]
            busy = [resident.role.label for resident in chosen if resident.holding.leases]
            removed = [h for r in chosen if not r.holding.leases for h in r.stage.ledger.remove(r.holding)]
            keys = {base, *(resident.stage.key for resident in chosen)}
            for stage in (stage for key, stage in self._stages.items() if archetype is None or key in keys):
                if stage.holding.leases:
                    busy += [stage.key.label] if archetype is None else []
                elif all(rider.drop for rider in stage.ledger.family(stage.holding)[:-1]):
                    removed += stage.ledger.remove(stage.holding)
            gone = self._strike(removed)
        self._free(gone, "unload", lambda what, _: f"Unloaded {what}, as asked.")
        labels = [holding.label for holding in removed if not holding.drop]
        return Unloaded(unloaded=labels, busy=busy, freed_bytes=sum(holding.bytes for holding in removed))

    def retire(self, resident: LoadedAdapter) -> None:
        """Drop a version that has been replaced, once its requests have ended. Its base stays."""
        with self._lock:
            resident.retired, resident.holding.pinned = True, False
            gone = [] if resident.holding.leases else self._strike(resident.stage.ledger.remove(resident.holding))
        self._free(gone, "unload", lambda what, _: f"Unloaded {what}, which has been replaced.")

    def expire(self) -> None:
        if timeout := self._settings().idle_timeout_seconds:
            with self._lock:
                gone = self._strike([h for ledger in self.devices.ledgers.values() for h in ledger.expire(timeout)])
            self._evict(gone, f"past the idle time-out of {format_duration(timeout)}")
