"""How long a run will take."""

import statistics

from ..models import runtime
from ..models.bases import BaseSpec
from ..models.sizing import Shape
from ..store.store import Store

# Forward and backward through frozen weights take two operations a weight each. An evaluation is the forward alone.
_OPERATIONS_PER_WEIGHT = 4
_SHARE_OF_PEAK = 0.15
_LEAST_STEPS = 3


def estimate_seconds(
    store: Store, spec: BaseSpec, shape: Shape, device: str, tokens: float
) -> tuple[float | None, str]:
    """For training on this many tokens. Returns the time and what it rests on."""
    for run in store.runs.all():
        if (run.base, run.quantization, run.device) == (
            spec.model,
            spec.quantization,
            device,
        ) and run.step >= _LEAST_STEPS:
            speeds = [metric.tokens_per_second or 0 for metric in store.runs.latest_metrics(run.run, 50)]
            if speeds and (speed := statistics.median(speeds)):
                return tokens / speed, f"From the speed of run {run.run}, on the same base."
    if store.runs.active():
        return None, "The device is busy with another run, so its speed cannot be measured now."
    with runtime.importing():
        from ..models.trial import product_speed
    speed = _SHARE_OF_PEAK * product_speed(device, store.settings.current.dtype)
    return tokens * _OPERATIONS_PER_WEIGHT * shape.parameters / speed, "Rough: from a short test of the device's speed."
