"""The real pynvml bindings against a stand-in library. Each case is a new process, as a library loads only once."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from greenroom.core.client import Client
from greenroom.core.common.units import GB
from greenroom.core.hardware import system
from greenroom.core.hardware.probe import visible_to_cuda
from tests.support.engines import eventually

LOOK = """
import json, time
from greenroom.core.hardware.probe import Probe
from greenroom.core.models.memory.devices import Devices
from greenroom.core.schema.settings import Settings

devices = Devices(Probe(lambda: True, has_cuda=True).read, Settings, time.time)
print(json.dumps({
    "devices": [devices.describe(reading).model_dump() for reading in devices.read()],
    "placed": devices.place("a model", lambda _: 2**20).device,
}))
"""


def look(nvml, state="", **variables):
    Path(nvml["FAKE_NVML_STATE"]).write_text(state)
    environment = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
    output = subprocess.check_output([sys.executable, "-c", LOOK], env=environment | nvml | variables)
    found = json.loads(output)
    return found["devices"], found["placed"]


def figures(device):
    keys = ("total_bytes", "used_bytes", "utilization", "temperature_c", "power_w", "power_limit_w")
    return tuple(device[key] for key in keys)


def test_two_gpus_with_unsupported_fields_as_none(nvml):
    (first, second), placed = look(nvml)
    assert figures(first) == (24 * GB, 9 * GB, 63, 71, 215.5, 350)
    assert figures(second) == (8 * GB, 1 * GB, None, 40, None, None)
    assert (first["name"], first["owners"]["other"]) == ("Stand-in GPU 24G", 9 * GB)
    assert (placed, first["budget_bytes"]) == ("GPU-aaaa-1111", int(0.9 * 24 * GB))


def test_a_hidden_gpu_is_shown_and_not_used(nvml):
    (first, _), placed = look(nvml, CUDA_VISIBLE_DEVICES="1")
    assert (placed, first["usable"], first["budget_bytes"]) == ("GPU-bbbb-2222", False, 0)
    assert look(nvml, CUDA_VISIBLE_DEVICES="")[1] == "cpu"


def test_unified_memory_is_the_systems_and_forbidden_memory_is_unknown(nvml):
    assert look(nvml, "unified")[0][1]["total_bytes"] == system.memory()[0]
    forbidden = look(nvml, "forbidden")[0][1]
    assert (forbidden["total_bytes"], forbidden["used_bytes"], forbidden["usable"]) == (None, None, False)


def test_a_mismatched_driver_leaves_system_memory_and_says_why(nvml):
    (device,), placed = look(nvml, "mismatch")
    assert (placed, device["kind"]) == ("cpu", "cpu")
    assert "driver did not start" in device["problem"]


def test_a_gpu_lost_under_a_running_engine_keeps_its_name_and_loses_its_readings(nvml, home, monkeypatch):
    for name, value in nvml.items():
        monkeypatch.setenv(name, value)
    with Client.connect() as client:
        assert client.status().devices[1].used_bytes == GB
        Path(nvml["FAKE_NVML_STATE"]).write_text("lost")
        first, lost, *_ = client.status().devices
        assert (lost.name, lost.usable, figures(lost.model_dump())) == ("Stand-in GPU 8G", False, (None,) * 6)
        assert "does not answer" in lost.problem
        assert first.temperature_c == 71
        eventually(lambda: any(sample.used_bytes["GPU-bbbb-2222"] is None for sample in client.history()))


@pytest.mark.parametrize(
    ("variable", "expected"),
    [(None, "ab"), ("1,0", "ab"), ("GPU-b", "b"), ("0,-1,1", "a"), ("GPU-", ""), ("7", ""), ("", "")],
)
def test_cuda_visible_devices(variable, expected):
    assert visible_to_cuda(["GPU-aa", "GPU-bb"], variable) == {f"GPU-{letter * 2}" for letter in expected}


def test_a_containers_limit_binds(tmp_path):
    (tmp_path / "memory.max").write_text("1000000\n")
    (tmp_path / "memory.stat").write_text("anon 300000\nfile 600000\nshmem 100000\n")
    assert system.memory(tmp_path) == (1_000_000, 600_000)
