"""Read NVIDIA GPUs through NVML. Any one query may be unsupported or forbidden, and a GPU may vanish."""

from collections.abc import Callable
from typing import Any

import pynvml

from . import system
from .system import DeviceSample

_ABSENT = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
        return None


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


class Nvml:
    def __init__(self) -> None:
        self.problem: str | None = None
        # By index: a lost GPU no longer tells its UUID or its name.
        self._identities: dict[int, tuple[str, str]] = {}
        try:
            pynvml.nvmlInit()
            self._count: int = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            self._count = 0
            if error.value not in _ABSENT:
                self.problem = f"The NVIDIA driver did not start ({error}). Reboot, or install it again."

    def read(self) -> list[DeviceSample]:
        """Read every GPU, in NVML's order, which is not CUDA's. A sample's id is the GPU's UUID."""
        return [self._read(index) for index in range(self._count)]

    def _read(self, index: int) -> DeviceSample:
        unknown = (f"GPU-{index}", f"GPU {index}")
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            if index not in self._identities:
                uuid, name = _ask(pynvml.nvmlDeviceGetUUID, handle), _ask(pynvml.nvmlDeviceGetName, handle)
                self._identities[index] = (uuid or unknown[0], name or unknown[1])
            total, free = self._memory(handle)
            rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
            temperature = _ask(pynvml.nvmlDeviceGetTemperatureV, handle, pynvml.NVML_TEMPERATURE_GPU)
            if temperature is None:
                # Older drivers have only this call.
                temperature = _ask(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU)
            return DeviceSample(
                *self._identities[index],
                kind="gpu",
                total_bytes=total,
                free_bytes=free,
                utilization=None if rates is None else rates.gpu,
                temperature_c=temperature,
                power_w=_watts(_ask(pynvml.nvmlDeviceGetPowerUsage, handle)),
                power_limit_w=_watts(_ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle)),
                usable=total is not None,
                problem=None if total is not None else "The driver does not give this GPU's memory.",
            )
        except pynvml.NVMLError as error:
            problem = f"This GPU does not answer ({error}). Check its power and seating, then reboot."
            return DeviceSample(*self._identities.get(index, unknown), kind="gpu", usable=False, problem=problem)

    @staticmethod
    def _memory(handle: Any) -> tuple[int | None, int | None]:
        try:
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        except pynvml.NVMLError_NotSupported:
            memory = None
        except pynvml.NVMLError_NoPermission:
            return None, None
        # A GPU that shares the system's memory reports none of its own.
        return (memory.total, memory.free) if memory and memory.total else system.memory()
