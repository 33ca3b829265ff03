"""The client's calls for sweeps."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...schema.sweeps import Sweep
from ..transport import Cancel, OnProgress
from .data import Columns, Data
from .training import TrainingCalls


class SweepCalls(TrainingCalls):
    def start_sweep(
        self,
        name: str,
        data: Data | None = None,
        /,
        *,
        tries: Mapping[str, Sequence[Any]] | None = None,
        map: Columns = None,
        validation: Data | None = None,
        **recipe: Any,
    ) -> Sweep:
        """Queue a run for each combination of the values in `tries`, or for five learning rates.

        The other arguments are those of `train`.
        """
        body = self._train_request(name, data, validation, map, recipe) | {"tries": dict(tries or {})}
        return self._transport.one(Sweep, "POST", "/sweeps", body)

    def sweeps(self) -> list[Sweep]:
        """List the sweeps, newest first."""
        return self._transport.many(Sweep, "GET", "/sweeps")

    def sweep(self, sweep: int) -> Sweep:
        return self._transport.one(Sweep, "GET", f"/sweeps/{sweep:d}")

    def wait_for_sweep(
        self, sweep: int, *, on_progress: OnProgress | None = None, cancel: Cancel | None = None
    ) -> Sweep:
        """Block until the sweep has ended or paused. Cancelling ends the wait, not the sweep."""
        return self._transport.long(Sweep, f"/sweeps/{sweep:d}/wait", {}, on_progress, cancel)

    def resume_sweep(self, sweep: int) -> Sweep:
        return self._transport.one(Sweep, "POST", f"/sweeps/{sweep:d}/resume")

    def cancel_sweep(self, sweep: int) -> Sweep:
        return self._transport.one(Sweep, "POST", f"/sweeps/{sweep:d}/cancel")
