"""Say what a lease would need and evict, by the pool's books, without changing them."""

import threading
from collections.abc import Callable

from ...common.errors import DoesNotFitError
from ...schema.models import Fit, Quantization
from ...schema.settings import Settings
from ..bases import BaseKey
from ..loaded import LoadedModel
from .budget import Allocation, plan_across
from .devices import Devices, describe_fit
from .dims import ModelDims, float_bytes
from .wait_queue import MemoryWaitQueue

MemoryEstimate = Callable[[int], int]
"""Given the size of a float, the bytes that the caller will go on to reserve."""


def require_whole(model: LoadedModel, whole: bool) -> None:
    if whole and model.allocation.shares:
        raise DoesNotFitError(
            f"{model.key.label} is spread over several GPUs, and training needs it on one. "
            "Unload what else is on them, or choose a smaller model or fewer bits."
        )


class FitEstimator:
    def __init__(
        self,
        devices: Devices,
        settings: Callable[[], Settings],
        lock: threading.RLock,
        models: dict[BaseKey, LoadedModel],
        wait_queue: MemoryWaitQueue,
    ) -> None:
        """`models` and `wait_queue` are the pool's own, and `lock` guards them."""
        self._devices, self._settings = devices, settings
        self._lock, self._models, self._wait_queue = lock, models, wait_queue
        self._measured: dict[tuple[BaseKey, int], int] = {}

    def width(self, device: str) -> int:
        """Return the size of a float on a device."""
        return float_bytes(self._settings().dtype, device)

    def remember(self, key: BaseKey, device: str, size: int) -> None:
        """Keep a loaded base's real size, which replaces its estimate from now on."""
        self._measured[key, self.width(device)] = size

    def weight_bytes(self, key: BaseKey | None, shape: ModelDims, quantization: Quantization, device: str) -> int:
        width = self.width(device)
        return (key and self._measured.get((key, width))) or shape.weight_bytes(quantization, width)

    def largest_layer(self, shape: ModelDims, quantization: Quantization, whole: bool) -> int | None:
        """Return the bytes of the largest layer on a GPU, or None for a base that may not be spread."""
        return None if whole else shape.largest_layer_bytes(quantization, self.width("a GPU"))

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
        """Say what a lease would need and evict, once admitted. `key` is None for a base that is not downloaded.

        `whole` is for work that needs the base on one device.
        """
        devices = self._devices

        def weights(device: str) -> int:
            return self.weight_bytes(key, shape, quantization, device)

        def needed(device: str) -> int:
            return working(self.width(device)) + (0 if model else weights(device))

        def fit_now() -> Fit:
            device, victims, refusal = model.device if model else devices.roomiest_first()[0].id, [], ""
            ledgers = [devices.ledgers[device]]
            try:
                if model:
                    require_whole(model, whole)
                    shares = model.ledger.shares(model.allocation)
                    victims, ledgers = plan_across(shares, what, needed(device), keep=model.allocation), list(shares)
                else:
                    placement = devices.place(what, needed, self.largest_layer(shape, quantization, whole))
                    device, victims = placement.device, placement.victims
                    ledgers = [devices.ledgers[each] for each in placement.shares]
            except DoesNotFitError as error:
                refusal = str(error)
            sizes = weights(device), working(self.width(device)), needed(device)
            return describe_fit(device, ledgers, sizes, victims, refusal)

        with self._lock:
            model = self._models.get(key) if key else None
            if (now := fit_now()).fits:
                return now
            with self._wait_queue.as_if_answered(self._models):
                return fit_now()

    def fit_workers(self, what: str, each: MemoryEstimate, count: int) -> Fit:
        """Say what `ModelPool.set_aside` would need and evict."""
        with self._lock:
            devices, victims, refusal = [self._devices.roomiest_first()[0].id], list[Allocation](), ""
            try:
                devices, victims = self._devices.place_workers(what, lambda on: each(self.width(on)), count)
            except DoesNotFitError as error:
                refusal = str(error)
            ledgers, size = [self._devices.ledgers[on] for on in dict.fromkeys(devices)], each(self.width(devices[0]))
            return describe_fit(devices[0], ledgers, (0, size * count, size * count), victims, refusal)
