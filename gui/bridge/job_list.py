"""The list of batches, trace sets or generation jobs, which the engine stores and a client runs, stops and resumes."""

from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from greenroom.core.client import Client
from greenroom.core.schema.batches import Batch
from greenroom.core.schema.generation import GenerationJob
from greenroom.core.schema.traces import TraceSet

from ..observe import Observable
from .calls import BackgroundCall, Bridge
from .store import Listing, WindowState

T = TypeVar("T", bound=Batch | TraceSet | GenerationJob)


class JobListModel(Observable, Generic[T]):
    """Lists jobs, and signals when the list or the progress of one that this window runs changes."""

    def __init__(
        self, bridge: Bridge, store: WindowState, topic: str, fetch: Callable[[Client], list[T]], run: Callable[..., T]
    ) -> None:
        super().__init__()
        self._bridge, self._run = bridge, run
        self._feed: Listing[list[T]] = Listing(bridge, fetch, [])
        self._jobs: dict[int, BackgroundCall] = {}
        self._errors: dict[int, str] = {}
        self._feed.changed.connect(self.changed)
        store.keep_fresh(self._feed, topic)

    @property
    def listed(self) -> list[T]:
        """Return the jobs, newest first."""
        return self._feed.value

    def find(self, number: int | None) -> T | None:
        return next((one for one in self.listed if one.id == number), None)

    def job(self, number: int) -> BackgroundCall | None:
        """Return a job's background call, while this window runs it."""
        job = self._jobs.get(number)
        return job if job and job.running else None

    def error(self, number: int) -> str:
        return self._errors.get(number, "")

    def keep(self, fresh: T) -> None:
        """Take in a call's result at once, so that the view need not wait for the listing."""
        others = [one for one in self.listed if one.id != fresh.id]
        self._feed.set(sorted([fresh, *others], key=lambda one: -one.id))
        # Not `outdate`: the answer to a fetch under way may lack it.
        if self._bridge.connected:
            self._feed.refresh()

    def run(self, number: int, then: Callable[[T], object] | None = None, **options: object) -> None:
        def ended(result: T) -> None:
            self.keep(result)
            if then:
                then(result)

        self._errors.pop(number, None)
        self._jobs[number] = started = self._bridge.start(
            "Starting",
            lambda client, job: self._run(client, number, **options, **job.hooks),
            ended,
            partial(self._errors.__setitem__, number),
        )
        started.changed.connect(self.changed)
        self.changed.emit()
