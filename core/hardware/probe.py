"""Find the devices, and which of them models can use, without importing torch."""

import importlib.util
import os
import runpy
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from .nvml import Nvml
from .system import DeviceSample, read_system

HIDDEN = "Not used: CUDA_VISIBLE_DEVICES hides it."
TURNED_OFF = "Not used: the device setting is cpu."


def torch_has_cuda() -> bool:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    return runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda") is not None


def visible_to_cuda(uuids: Sequence[str], variable: str | None) -> set[str]:
    """Apply `CUDA_VISIBLE_DEVICES` as CUDA does: indices or UUID prefixes, up to the first invalid entry."""
    if variable is None:
        return set(uuids)
    visible = set()
    for entry in (part.strip() for part in variable.split(",")):
        matches = [
            uuid for index, uuid in enumerate(uuids) if entry == str(index) or (entry[4:] and uuid.startswith(entry))
        ]
        if len(matches) != 1:
            break
        visible.add(matches[0])
    return visible


class Probe:
    def __init__(self, gpus_allowed: Callable[[], bool], has_cuda: bool) -> None:
        self._gpus_allowed = gpus_allowed
        self._has_cuda = has_cuda
        self._nvml = Nvml()
        self._load: float | None = None
        self._load_since = (time.monotonic(), psutil.cpu_times())

    def read(self) -> list[DeviceSample]:
        """Read every GPU, and then system RAM if no GPU can be used."""
        gpus = self._nvml.read()
        visible = visible_to_cuda([gpu.id for gpu in gpus], os.environ.get("CUDA_VISIBLE_DEVICES"))
        readings = []
        for gpu in gpus:
            problem = gpu.problem or self._why_unused(gpu.id in visible)
            readings.append(replace(gpu, usable=problem is None, problem=problem))
        if not any(reading.usable for reading in readings):
            readings.append(replace(read_system(self._processor_load()), problem=self._nvml.problem))
        return readings

    def _why_unused(self, visible: bool) -> str | None:
        if not visible:
            return HIDDEN
        if not self._gpus_allowed():
            return TURNED_OFF
        if not self._has_cuda:
            return "Not used: this PyTorch was built without CUDA. Install a CUDA build from pytorch.org."
        return None

    def _processor_load(self) -> float | None:
        # psutil.cpu_percent keeps its baseline for each thread, and readings are taken from many.
        then, before = self._load_since
        if time.monotonic() - then >= 0.5:
            after = psutil.cpu_times()
            if (elapsed := sum(after) - sum(before)) > 0:
                self._load = min(100.0, max(0.0, 100 * (1 - (after.idle - before.idle) / elapsed)))
            self._load_since = (time.monotonic(), after)
        return self._load
