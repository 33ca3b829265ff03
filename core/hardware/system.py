"""System RAM as a device."""

import functools
from pathlib import Path

import psutil

from .reading import Reading

CPU = "cpu"


def memory(cgroup: Path = Path("/sys/fs/cgroup")) -> tuple[int, int]:
    """Total and available bytes. In a container, its own limit is the one that kills."""
    ram = psutil.virtual_memory()
    try:
        limit = int((cgroup / "memory.max").read_text())
        counters = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        held = int(counters["anon"]) + int(counters["shmem"])
    except (OSError, ValueError, KeyError):
        return ram.total, ram.available
    return min(ram.total, limit), max(0, min(ram.available, limit - held))


def read_system(utilization: float | None) -> Reading:
    total, available = memory()
    return Reading(CPU, "System RAM", "cpu", total, available, utilization)


@functools.cache
def has_fast_bf16() -> bool:
    """Without these instructions bfloat16 is emulated, and far slower than float32."""
    try:
        flags = Path("/proc/cpuinfo").read_text(encoding="utf-8").split()
    except OSError:
        return False
    return "avx512_bf16" in flags or "amx_bf16" in flags
