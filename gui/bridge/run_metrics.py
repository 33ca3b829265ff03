"""A run's metrics as columns, and its log."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence

from greenroom.core.client import Figures, LogLine, Metric


class RunMetrics:
    """A run's metrics, updated in place with no object for each step: a run may have a hundred thousand."""

    def __init__(self, pages: Iterable[Figures], log: list[LogLine]) -> None:
        self.log = log
        self.step = 0
        self.stage_starts: dict[int, int] = {}
        """Stage -> its first step."""
        self._columns: dict[str, tuple[array[float], array[float]]] = {}
        for page in pages:
            self.step, self.stage_starts = page.last_step, page.stage_starts | self.stage_starts
            for name, (steps, values) in page.columns.items():
                column = self._columns.setdefault(name, (array("d"), array("d")))
                column[0].extend(steps)
                column[1].extend(values)

    @property
    def names(self) -> list[str]:
        """Return the names of the metrics, as in `Metric.figures`."""
        return list(self._columns)

    def column(self, name: str) -> tuple[Sequence[float], Sequence[float]]:
        """Return a metric's steps and values. They change in place, so copy what is to be kept."""
        return self._columns.get(name, ((), ()))

    def latest(self, name: str, since: int = 0) -> float | None:
        if name not in self._columns:
            return None
        steps, values = self._columns[name]
        return values[-1] if steps[-1] >= since else None

    def add(self, metric: Metric) -> None:
        """Add a step's metrics, replacing that step and any later one."""
        self.rewind(metric.step - 1)
        self.step = metric.step
        self.stage_starts.setdefault(metric.stage, metric.step)
        for name, value in metric.figures().items():
            if math.isfinite(value):
                steps, values = self._columns.setdefault(name, (array("d"), array("d")))
                steps.append(metric.step)
                values.append(value)

    def rewind(self, step: int) -> None:
        """Forget the steps after this one, which a resumed run does again."""
        if step >= self.step:
            return
        self.step = step
        self.stage_starts = {stage: first for stage, first in self.stage_starts.items() if first <= step}
        for steps, values in self._columns.values():
            kept = bisect_right(steps, step)
            del steps[kept:], values[kept:]
        self._columns = {name: column for name, column in self._columns.items() if column[0]}

    def note(self, line: LogLine) -> None:
        if not self.log or line.time > self.log[-1].time or line not in self.log:
            self.log.append(line)
