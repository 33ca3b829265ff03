"""A running job's figures, written to its run as they come."""

import math
import statistics
import time
from collections import deque

from ..schema.errors import GreenroomError
from ..schema.training import Metric
from ..store.runs import RunStore


class Recorder:
    def __init__(self, runs: RunStore, run: int, total_steps: int) -> None:
        self._runs = runs
        self._run = run
        self._total_steps = total_steps
        self._durations: deque[float] = deque(maxlen=20)
        self._latest: Metric | None = None

    def log(self, text: str) -> None:
        self._runs.log(self._run, text)

    def step(self, step: int, logs: dict[str, float], tokens: int, seconds: float) -> None:
        self._durations.append(seconds)
        norm = logs.get("grad_norm")
        self._latest = Metric(
            step=step,
            time=time.time(),
            loss=logs["loss"],
            learning_rate=logs.get("learning_rate"),
            # In float16 an overflow is routine: the step is skipped and the scale lowered.
            grad_norm=norm if norm is not None and math.isfinite(norm) else None,
            tokens_per_second=tokens / seconds,
        )
        eta = statistics.fmean(self._durations) * (self._total_steps - step)
        self._runs.add_metric(self._run, self._latest, eta_seconds=eta)

    def evaluated(self, step: int, loss: float) -> None:
        require_finite(loss, step)
        self.log(f"Step {step}: validation loss {loss:.4f}.")
        if self._latest:
            self._runs.add_metric(self._run, self._latest.model_copy(update={"eval_loss": loss}), eval_loss=loss)


def require_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise GreenroomError(f"The loss became {loss} at step {step}. Lower the learning rate and train again.")
