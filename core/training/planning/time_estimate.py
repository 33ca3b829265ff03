"""How long a run will take."""

import statistics
from collections.abc import Sequence

from ...hardware.system import CPU
from ...models import runtime
from ...models.bases import BaseSpec
from ...models.memory.dims import ModelDims
from ...schema.recipe import Method
from ...schema.training import Run
from ...store.store import Store

# Forward and backward through frozen weights take two operations a weight each. An evaluation is the forward alone.
_OPERATIONS_PER_WEIGHT = 4
_SHARE_OF_PEAK = 0.5
_LEAST_STEPS = 3


def estimate_seconds(
    store: Store, spec: BaseSpec, shape: ModelDims, device: str, workers: int, work: Sequence[tuple[Method, float]]
) -> tuple[float | None, str]:
    """For each stage's method and tokens. Returns the time and what it rests on."""
    known = {method: found for method, _ in work if (found := _known_speed(store, spec, device, workers, method))}
    if all(method in known for method, _ in work):
        runs = " and ".join(f"run {run}" for run in sorted({run for run, _ in known.values()}))
        return sum(tokens / known[method][1] for method, tokens in work), f"From the speed of {runs}, on the same base."
    if store.runs.active():
        return None, "The device is busy with another run, so its speed cannot be measured now."
    with runtime.importing():
        from ...models.device_check import product_speed
    speed = _SHARE_OF_PEAK * product_speed(device, store.settings.current.dtype) * (1 if device == CPU else workers)
    operations = sum(tokens for _, tokens in work) * _OPERATIONS_PER_WEIGHT * shape.parameters
    return operations / speed, "Rough, as the time comes from a short test of the device's speed."


def _method(run: Run) -> Method | None:
    return run.stages[run.stage - 1].method if run.stages else None


def _known_speed(store: Store, spec: BaseSpec, device: str, workers: int, method: Method) -> tuple[int, float] | None:
    """The newest run like this one, and its tokens a second."""
    for run in store.runs.all():
        alike = (run.base, run.quantization, run.device, run.recipe.team) == (*spec[:2], device, workers)
        if alike and run.recipe.trains_here and run.step >= _LEAST_STEPS and _method(run) == method:
            metrics = [metric for metric in store.runs.latest_metrics(run.run, 50) if metric.stage == run.stage]
            if metrics and (speed := statistics.median(metric.tokens_per_second or 0 for metric in metrics)):
                return run.run, speed
    return None
