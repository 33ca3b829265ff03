"""What a job is expected to need, before its base is loaded."""

import pytest

from greenroom.core.common.units import GB
from greenroom.core.hardware.system import DeviceSample
from greenroom.core.kernels.cpu.support import why_not_on_this_processor
from greenroom.core.models.architectures import expects_kernels
from greenroom.core.models.bases import BaseSpec
from greenroom.core.models.folder import read_json
from greenroom.core.models.memory import estimate
from tests.support.models import make_base


@pytest.mark.skipif(bool(why_not_on_this_processor()), reason="needs AVX2")
@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        ("llama", {}, True),
        ("qwen3", {}, True),
        ("mistral", {}, False),
        ("llama", {"hidden_act": "gelu"}, False),
        ("llama", {"intermediate_size": 96}, False),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, False),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, False),
    ],
)
def test_the_config_foretells_whether_the_kernels_serve_a_base(driver, tmp_path, kind, options, expected):
    base = make_base(tmp_path / "base", kind, **options)
    driver.set(device="cpu")
    driver.add("a", base, quantization="4bit")
    with driver.busy("a") as (resident, _):
        assert (resident.stage.weights.why_no_kernels is None) is expected
    assert expects_kernels(read_json(base / "config.json")) is expected


def test_an_unpacked_copy_is_counted_only_where_the_base_will_be_packed(driver, monkeypatch):
    engine = driver.engine
    monkeypatch.setattr(estimate, "has_fast_bf16", lambda: True)
    monkeypatch.setattr(engine.pool.devices, "read", lambda: [DeviceSample("cpu", "System RAM", "cpu", GB, GB)])
    base = engine.bases.find(BaseSpec(str(driver.base), "4bit"))
    shape = base.folder.shape

    def extra(base, **changes):
        settings = engine.settings().model_copy(update={"dtype": "auto", **changes})
        return estimate.with_unpacking(engine.pool, settings, base, shape, "4bit", lambda _: 0)(2)

    assert extra(base) == extra(base, tuned_path=False, dtype="float16") == 0
    assert extra(base, tuned_path=False) == extra(None) == shape.quantizable // 2
