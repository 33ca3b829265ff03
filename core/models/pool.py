"""The model pool: it loads and evicts as the memory budgets decide. What is leased or pinned is never evicted."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ..common.errors import DoesNotFitError
from ..common.operation import OperationContext
from ..common.units import format_bytes, format_duration
from ..schema.settings import Settings
from ..schema.status import Device, LoadedArchetype, LoadedBase, Owner, Unloaded
from .bases import Base, BaseKey
from .loaded import AdapterRef, LoadedAdapter, LoadedModel
from .loader import Loader
from .memory.budget import Allocation, Allowance, plan_across
from .memory.devices import Devices, Placement
from .memory.fit import FitEstimator, require_whole
from .memory.fit import MemoryEstimate as MemoryEstimate
from .memory.wait_queue import MemoryWaitQueue, OccupiedError
from .runtime import FairLock

AdapterKey = tuple[BaseKey, tuple[str, str | None]]
Gone = LoadedModel | LoadedAdapter | Allocation
"""What has left a ledger, and is yet to be freed."""
Plan = Callable[[], list[Allocation]]
"""Says who must go to make some room, or raises `DoesNotFitError`. It changes nothing."""
Reservation = Callable[[int], None]
"""Sets a size, evicting what must go, or raises `DoesNotFitError` and changes nothing."""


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
        self._models: dict[BaseKey, LoadedModel] = {}
        self._adapters: dict[AdapterKey, LoadedAdapter] = {}
        self._ids = itertools.count(1)
        self._estimator = FitEstimator(devices, settings, self._lock, self._models, self._wait_queue)
        self.fit, self.fit_workers, self._width = (
            self._estimator.fit,
            self._estimator.fit_workers,
            self._estimator.width,
        )

    # Status

    def describe(self) -> tuple[list[Device], list[LoadedBase], list[LoadedArchetype]]:
        readings = self.devices.read()
        with self._lock:
            return (
                [self.devices.describe(reading) for reading in readings],
                [model.describe() for model in self._models.values()],
                [loaded.describe() for loaded in self._adapters.values()],
            )

    def residents(self, archetype: str | None) -> list[LoadedAdapter]:
        """Return an archetype's loaded versions, or with None everyone's."""
        with self._lock:
            return [loaded for loaded in self._adapters.values() if archetype in (None, loaded.role.archetype)]

    # Waiting

    def _blockers(self, plan: Plan) -> set[BaseKey]:
        """Return the bases whose replies must end before `plan` works, or raise `DoesNotFitError` if none would do."""
        with self._lock:
            with contextlib.suppress(DoesNotFitError):
                plan()
                return set()
            with self._wait_queue.as_if_answered(self._models):
                victims = plan()
            busy = [victim.parent or victim for victim in victims if victim.leases]
            return {key for key, model in self._models.items() if model.allocation in busy}

    def _await_replies(self, plan: Plan) -> None:
        """Send the caller back to the wait queue if replies hold the memory that `plan` needs."""
        if self._blockers(plan):
            raise OccupiedError(partial(self._blockers, plan))

    # Leasing

    def lease_base(
        self,
        base: Base,
        working: MemoryEstimate,
        task: OperationContext,
        purpose: str,
        *,
        whole: bool,
        brief: bool = False,
    ) -> contextlib.AbstractContextManager[LoadedModel]:
        """Lease a base for a job, which waits for memory as a request does."""

        @contextlib.contextmanager
        def lease() -> Iterator[LoadedModel]:
            with self._leased_base(base, working, task, purpose, whole) as model:
                # If it can never have that much, the job may yet make do with less.
                with contextlib.suppress(DoesNotFitError):
                    self._await_replies(self._plan_on(model, purpose, working(self._width(model.device))))
                yield model

        return self._wait_queue.admit(base.key, lease, task, brief=brief)

    def _plan_on(self, model: LoadedModel, what: str, size: int) -> Plan:
        return partial(plan_across, model.ledger.shares(model.allocation), what, size, keep=model.allocation)

    @contextlib.contextmanager
    def _leased_base(
        self, base: Base, working: MemoryEstimate, task: OperationContext, purpose: str, whole: bool
    ) -> Iterator[LoadedModel]:
        model = self._lease_model(base.key)
        if model is None:
            task.report(f"Loading {base.key.label}")
            with self._loading.held(task):
                model = self._lease_model(base.key) or self._load_base(base, working, task, purpose, whole)
        try:
            task.check()
            require_whole(model, whole)
            yield model
        finally:
            with self._lock:
                model.ledger.release(model.allocation)

    def _lease_model(self, key: BaseKey) -> LoadedModel | None:
        with self._lock:
            model = self._models.get(key)
            if model is None or model.loaded is None:
                return None
            model.ledger.lease(model.allocation)
            return model

    def _load_base(
        self, base: Base, working: MemoryEstimate, task: OperationContext, purpose: str, whole: bool
    ) -> LoadedModel:
        key = base.key

        def size(device: str) -> int:
            return self._estimator.weight_bytes(key, base.folder.shape, key.quantization, device)

        def place() -> Placement:
            largest_layer = self._estimator.largest_layer(base.folder.shape, key.quantization, whole)
            return self.devices.place(key.label, lambda on: size(on) + working(self._width(on)), largest_layer)

        with self._lock:
            self._await_replies(lambda: place().victims)
            placement = place()
            device, ledgers = placement.device, {each: self.devices.ledgers[each] for each in placement.shares}
            ledger, allocation, slack = ledgers[device], Allocation("base", key.label, size(device)), placement.slack
            if len(ledgers) > 1:
                allocation.shares = {ledgers[each]: share for each, share in placement.shares.items()}
            room = {each: int((allocation.bytes + slack) * share) for each, share in placement.shares.items()}
            gone = self._detach(ledger.admit(allocation, headroom=slack + working(self._width(device))))
            model = self._models[key] = LoadedModel(f"base-{next(self._ids)}", key, device, ledger, allocation)
        started = self._clock()
        try:
            self._evict(gone, f"to make room for {key.label}, for {purpose}")
            weights = self._loader.load_base(base, room, self._settings(), task)
        except BaseException:
            with self._lock:
                ledger.remove(allocation)
                del self._models[key]
            self._loader.release_memory()
            raise
        self._loader.release_memory()
        with self._lock:
            model.loaded = weights
            allocation.bytes = weights.bytes
            self._estimator.remember(key, device, weights.bytes)
            if allocation.shares:
                allocation.shares = {ledgers[each]: weights.bytes_on(each) / weights.bytes for each in ledgers}
                parts = ", ".join(f"{format_bytes(each.part(allocation))} on {each.name}" for each in allocation.shares)
                weights.notes.append(f"It fits on no one GPU, so it is spread: {parts}.")
        took = format_duration(self._clock() - started)
        self._note("load", f"Loaded {key.label} for {purpose}: {format_bytes(weights.bytes)} in {took}.")
        return model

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
        loaded = self._lease_adapter(key)
        if loaded is None:
            role.verify()
            adapter_bytes = sum(file.stat().st_size for file in role.folder.iterdir()) if role.folder else 0
            with self._leased_base(
                base, lambda width: working(width) + adapter_bytes, task, role.archetype, whole=False
            ) as model:
                loaded = self._load_adapter(model, role, working, task)
        try:
            yield loaded
        finally:
            with self._lock:
                loaded.stage.ledger.release(loaded.allocation)
            if loaded.retired:
                self.retire(loaded)

    def _lease_adapter(self, key: AdapterKey) -> LoadedAdapter | None:
        with self._lock:
            if loaded := self._adapters.get(key):
                loaded.stage.ledger.lease(loaded.allocation)
            return loaded

    def _load_adapter(
        self, model: LoadedModel, role: AdapterRef, working: MemoryEstimate, task: OperationContext
    ) -> LoadedAdapter:
        key = (model.key, role.identity)
        with model.setup_lock.held(task):
            if loaded := self._lease_adapter(key):
                return loaded
            size = self._loader.adapter_bytes(model.weights, role.folder) if role.folder else 0
            loaded = LoadedAdapter(role, model, Allocation("adapter", role.label, size, model.allocation))
            # With room to answer, or the adapters of waiting requests could leave none for any of them.
            headroom = working(self._width(model.device)) if size else 0
            with self._lock:
                if size:
                    self._await_replies(self._plan_on(model, role.label, size + headroom))
                gone = self._detach(model.ledger.admit(loaded.allocation, headroom))
            self._evict(gone, f"to make room for {role.label}")
            try:
                if role.folder:
                    loaded.adapter = self._loader.load_adapter(model.weights, role.folder, task)
            except BaseException:
                self._withdraw(model, loaded.allocation)
                raise
            with self._lock:
                loaded.allocation.bytes = loaded.adapter.bytes if loaded.adapter else 0
                self._adapters[key] = loaded
        aside = f" {loaded.adapter.note}" if loaded.adapter and loaded.adapter.note else ""
        self._note("load", f"Loaded {role.label} on {model.key.label}.{aside}")
        return loaded

    @contextlib.contextmanager
    def reserve(self, model: LoadedModel, owner: Owner, label: str, size: int = 0) -> Iterator[Reservation]:
        """Reserve working memory on a leased base. Yields a function that resizes it."""
        allocation = Allocation(owner, label, size, model.allocation)

        def make_room(change: Callable[[], list[Allocation]]) -> None:
            with self._lock:
                gone = self._detach(change())
            self._evict(gone, f"to make room for {label}")

        make_room(partial(model.ledger.admit, allocation))
        try:
            yield lambda size: make_room(partial(model.ledger.resize, allocation, size))
        finally:
            self._withdraw(model, allocation)

    @contextlib.contextmanager
    def set_aside(self, label: str, each: MemoryEstimate, count: int) -> Iterator[list[str]]:
        """Reserve memory for worker processes. Yields the device of each."""
        with self._lock:
            devices, _ = self.devices.place_workers(label, lambda on: each(self._width(on)), count)
        with self.reserve_apart(devices, label, each(self._width(devices[0]))):
            # What torch has cached here counts as free, and is of no use to another process.
            self._loader.release_memory()
            yield devices

    @contextlib.contextmanager
    def reserve_apart(self, devices: Sequence[str], label: str, each: int) -> Iterator[None]:
        """Reserve memory that sits on no base: `each` bytes on every device, as often as it is named."""
        ledgers = [self.devices.ledgers[device] for device in devices]
        allocation = Allocation("job", label, each * len(ledgers))
        allocation.shares = {ledger: ledgers.count(ledger) / len(ledgers) for ledger in ledgers}
        with self._lock:
            gone = self._detach(ledgers[0].admit(allocation))
        try:
            self._evict(gone, f"to make room for {label}")
            yield
        finally:
            with self._lock:
                ledgers[0].remove(allocation)

    def allowance(
        self, model: LoadedModel, labels: tuple[str, str], drop: Callable[[], None]
    ) -> Callable[[int, int], int]:
        """Open an `Allowance` on a base. Returns a function from the bytes needed and wanted to those granted."""
        allowance = Allowance(model.ledger, model.allocation, labels, drop)

        def resize(needed: int, wanted: int) -> int:
            with self._lock:
                if self._models.get(model.key) is not model:
                    return needed
                granted, victims = allowance.resize(needed, wanted)
                gone = self._detach(victims)
            self._evict(gone, f"to make room for {labels[0]}")
            return granted

        return resize

    def add_to_base(self, model: LoadedModel, size: int) -> None:
        """Count memory that has been taken for a base since its load, and that goes when it goes."""
        with self._lock:
            model.allocation.bytes += size

    def _withdraw(self, model: LoadedModel, allocation: Allocation) -> None:
        with self._lock:
            model.ledger.release(allocation)
            model.ledger.remove(allocation)

    # Unloading

    def _detach(self, holdings: list[Allocation]) -> list[Gone]:
        """Forget what has just left a ledger, under the lock. It is freed afterwards, outside the lock."""
        if not holdings:
            return []
        # Spare memory on a base that goes is freed with it.
        spare = [allocation for allocation in holdings if allocation.drop and allocation.parent not in holdings]
        adapters = [self._adapters.pop(key) for key, r in list(self._adapters.items()) if r.allocation in holdings]
        models = [self._models.pop(key) for key, s in list(self._models.items()) if s.allocation in holdings]
        return [*spare, *adapters, *models]

    def _evict(self, gone: list[Gone], why: str) -> None:
        self._free(gone, "evict", lambda what, idle: f"Evicted {what}, idle {idle}, {why}.")

    def _free(self, detached: list[Gone], kind: str, sentence: Callable[[str, str], str]) -> None:
        for spare in detached:
            if isinstance(spare, Allocation) and spare.drop:
                spare.drop()
        if not (gone := [item for item in detached if not isinstance(item, Allocation)]):
            return
        gpu_free = self.devices.gpu_free()
        bases = [item for item in gone if isinstance(item, LoadedModel)]
        adapters = [item for item in gone if isinstance(item, LoadedAdapter)]
        for adapter in adapters:
            adapter.adapter = None
        for base in bases:
            self.on_unload(base)
            base.loaded = None
        # An adapter's tensors go by themselves; a collection would stall every reply in progress.
        if bases:
            self._loader.release_memory()
            if gpu_free is not None:
                self.devices.await_gpu_free(gpu_free + sum(base.allocation.bytes for base in bases) // 2)
        for item in gone:
            if isinstance(item, LoadedModel) or item.stage not in bases:
                riders = [adapter.role.label for adapter in adapters if adapter.stage is item]
                what = item.allocation.label + (f" with {', '.join(riders)}" if riders else "")
                self._note(kind, sentence(what, format_duration(max(0, self._clock() - item.allocation.last_used))))

    def unload(self, archetype: str | None = None, version: str | None = None, base: BaseKey | None = None) -> Unloaded:
        """Unload what matches and is idle, pinned or not. Its base, and `base`, go if nothing else is on them."""
        with self._lock:
            chosen = [loaded for loaded in self.residents(archetype) if version in (None, loaded.role.version)]
            busy = [loaded.role.label for loaded in chosen if loaded.allocation.leases]
            removed = [h for r in chosen if not r.allocation.leases for h in r.stage.ledger.remove(r.allocation)]
            keys = {base, *(loaded.stage.key for loaded in chosen)}
            for model in (model for key, model in self._models.items() if archetype is None or key in keys):
                if model.allocation.leases:
                    busy += [model.key.label] if archetype is None else []
                elif all(rider.drop for rider in model.ledger.family(model.allocation)[:-1]):
                    removed += model.ledger.remove(model.allocation)
            gone = self._detach(removed)
        self._free(gone, "unload", lambda what, _: f"Unloaded {what}, as asked.")
        labels = [allocation.label for allocation in removed if not allocation.drop]
        return Unloaded(unloaded=labels, busy=busy, freed_bytes=sum(allocation.bytes for allocation in removed))

    def key_of(self, base: str) -> BaseKey | None:
        """Return the key of a loaded base, by its id in the status."""
        with self._lock:
            return next((key for key, model in self._models.items() if model.id == base), None)

    def retire(self, loaded: LoadedAdapter) -> None:
        """Drop a version that has been replaced, once its requests have ended. Its base stays."""
        with self._lock:
            loaded.retired, loaded.allocation.pinned = True, False
            gone = [] if loaded.allocation.leases else self._detach(loaded.stage.ledger.remove(loaded.allocation))
        self._free(gone, "unload", lambda what, _: f"Unloaded {what}, which has been replaced.")

    def expire(self) -> None:
        if timeout := self._settings().idle_timeout_seconds:
            with self._lock:
                gone = self._detach([h for ledger in self.devices.ledgers.values() for h in ledger.expire(timeout)])
            self._evict(gone, f"past the idle time-out of {format_duration(timeout)}")
