"""`DeviceSample`, a reading of any device, and the readings of system RAM and the processor."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

CPU = "cpu"


@dataclass(frozen=True)
class DeviceSample:
    """One reading of a GPU or of system RAM. A figure that the device does not give is None."""

    id: str
    name: str
    kind: Literal["gpu", "cpu"]
    total_bytes: int | None = None
    free_bytes: int | None = None
    utilization: float | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    usable: bool = True
    problem: str | None = None

    @property
    def used_bytes(self) -> int | None:
        if self.total_bytes is None or self.free_bytes is None:
            return None
        return self.total_bytes - self.free_bytes


def memory(cgroup: Path = Path("/sys/fs/cgroup")) -> tuple[int, int]:
    """Return the total and the available bytes of RAM. In a container, its own limit is the one that kills."""
    ram = psutil.virtual_memory()
    try:
        limit = int((cgroup / "memory.max").read_text())
        counters = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        held = int(counters["anon"]) + int(counters["shmem"])
    except (OSError, ValueError, KeyError):
        return ram.total, ram.available
    return min(ram.total, limit), max(0, min(ram.available, limit - held))


def read_system(utilization: float | None) -> DeviceSample:
    total, available = memory()
    return DeviceSample(CPU, "System RAM", "cpu", total, available, utilization)


@functools.cache
def has_fast_bf16() -> bool:
    """Say whether the processor has bfloat16 instructions. Emulated, it is far slower than float32."""
    try:
        flags = Path("/proc/cpuinfo").read_text(encoding="utf-8").split()
    except OSError:
        return False
    return "avx512_bf16" in flags or "amx_bf16" in flags
