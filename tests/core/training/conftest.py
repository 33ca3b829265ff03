import pytest

import tests.support.flash_attention  # noqa: F401 - it registers two operators
from greenroom.core.kernels import flash_attention, training
from greenroom.core.kernels.cpu import support
from greenroom.core.models import cpu_layout, runtime
from greenroom.core.training.ops.cuda.model import ops_for
from greenroom.core.training.trainers import mixin
from tests.support.gradients import gradients  # noqa: F401 - a fixture


@pytest.fixture
def cuda_path(driver, monkeypatch):
    """Have stages take the CUDA path on the processor, uncompiled and in float32. Yields each trainer's device."""
    from tests.support.emulated_gpu import EmulatedGPU

    devices = []
    monkeypatch.setattr(mixin, "open_device", lambda *_, **__: devices.append(EmulatedGPU()) or devices[-1])
    monkeypatch.setattr(flash_attention, "why_not", lambda *_: None)
    monkeypatch.setattr(runtime, "why_no_triton", lambda: None)
    monkeypatch.setattr(training, "compiled", lambda function: function)
    # The base is then laid out as it is on a GPU.
    monkeypatch.setattr(support, "why_not_on_this_processor", lambda: "this processor has no AVX2")
    monkeypatch.setattr(cpu_layout.functional, "has_avx512bf16", lambda: False)
    driver.set(dtype="float32")
    ops_for.cache_clear()
    yield devices
    ops_for.cache_clear()
