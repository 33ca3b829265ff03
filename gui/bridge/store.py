"""The window's cache of the engine's state. Widgets draw from it and keep no data of their own."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from PySide6.QtCore import QObject, Signal

from greenroom.core.client import (
    Activity,
    ActivityEvent,
    Archetype,
    Catalogue,
    ChangedEvent,
    Client,
    Conversation,
    Dataset,
    Event,
    LogEvent,
    MetricEvent,
    Pack,
    Preset,
    RewardInfo,
    Run,
    RunEvent,
    Sample,
    Setting,
    Status,
    StatusEvent,
)
from greenroom.core.schema.backends import Backend

from ..observe import Observable, Value
from .calls import Bridge
from .run_metrics import RunMetrics

T = TypeVar("T")
HISTORY_SECONDS = 300
ACTIVITY_ROWS = 200


class Listing(Value[T]):
    """A value fetched whole and then kept up to date by events."""

    arrived = Signal()

    def __init__(self, bridge: Bridge, fetch: Callable[[Client], T], empty: T) -> None:
        super().__init__(empty)
        self._bridge, self._fetch = bridge, fetch
        self._replay: list[Callable[[T], T]] | None = None
        self.known = self._outdated = False

    def refresh(self) -> None:
        self._replay, self._outdated = [], False
        self._bridge.call(self._fetch, self._arrived, self._failed, key=self)

    def outdate(self) -> None:
        """Refresh, once any fetch under way has ended: a burst of changes costs two fetches, and not one each."""
        self._outdated = True
        if self._replay is None:
            self.refresh()

    def amend(self, change: Callable[[T], T]) -> None:
        """Apply an idempotent `change`. It is replayed on a fetch under way, which may or may not have seen it."""
        if self._replay is not None:
            self._replay.append(change)
        self.set(change(self.value))

    def _arrived(self, value: T) -> None:
        for change in self._replay or []:
            value = change(value)
        self._replay, self.known = None, True
        self.set(value)
        self.arrived.emit()
        if self._outdated:
            self.refresh()

    def _failed(self, message: str) -> None:
        self._replay = None
        # A lost engine has its own banner, and everything is fetched again on its return.
        if self._bridge.connected:
            self._bridge.errored.emit(message)
            if self._outdated:
                self.refresh()


class WindowState(QObject):
    def __init__(self, bridge: Bridge) -> None:
        super().__init__()
        self._bridge = bridge
        self._followed: dict[int, Listing[RunMetrics | None]] = {}
        self.status = Value[Status | None](None)
        self.history = Listing[list[Sample]](bridge, Client.history, [])
        self.activity = Listing[list[Activity]](bridge, Client.activity, [])
        self.archetypes = Listing[list[Archetype]](bridge, Client.archetypes, [])
        self.catalogue = Listing[Catalogue | None](bridge, Client.catalogue, None)
        self.packs = Listing[list[Pack]](bridge, Client.packs, [])
        self.conversations = Listing[list[Conversation]](bridge, Client.conversations, [])
        self.datasets = Listing[list[Dataset]](bridge, Client.datasets, [])
        self.maps: dict[str, dict[str, str]] = {}
        """The column map last used with each dataset, by its id."""
        self.trainees: dict[str, str] = {}
        """The archetype last chosen to train on each dataset, by its original's id."""
        self.current = Value[str | None](None)
        """The archetype that every page is about. None until the user has chosen one."""
        self.settings = Listing[list[Setting]](bridge, Client.settings, [])
        self.runs = Listing[list[Run]](bridge, Client.runs, [])
        self._active: list[Run] = []
        self.runs.changed.connect(self._note_active)
        self.run_metrics = Observable()
        """Changes with the metrics of any run being followed."""
        self.metrics_arrived = Observable()
        self._changes = defaultdict[str, Observable](Observable)
        self.presets = Listing[list[Preset]](bridge, Client.presets, [])
        self.rewards = Listing[list[RewardInfo]](bridge, Client.rewards, [])
        self._topics: dict[str, list[Listing[Any]]] = {
            "archetypes": [self.archetypes],
            "conversations": [self.conversations],
            "datasets": [self.datasets],
            "models": [self.catalogue],
            # The catalogue's defaults and suggestion follow the settings.
            "settings": [self.settings, self.catalogue],
        }
        bridge.link.changed.connect(self._link_changed)
        bridge.event_received.connect(self._hear)

    def changes(self, topic: str) -> Observable:
        """Return a topic's change signal. It also fires on reconnecting, as events may have been missed."""
        return self._changes[topic]

    def keep_fresh(self, feed: Listing[Any], topic: str) -> None:
        """Fetch a listing that only one view needs, now and after each change to the topic."""
        self.changes(topic).changed.connect(feed.outdate)
        if self._bridge.connected:
            feed.refresh()

    def archetype(self, name: str | None) -> Archetype | None:
        return next((archetype for archetype in self.archetypes.value if archetype.name == name), None)

    def make_current(self, name: str | None) -> None:
        if name and name != self.current.value:
            self.current.set(name)

    def backends(self) -> list[Backend]:
        return self.status.value.backends if self.status.value else []

    def backend(self, name: str) -> Backend | None:
        return next((backend for backend in self.backends() if backend.name == name), None)

    def color(self, name: str | None) -> str | int:
        archetype = self.archetype(name)
        return archetype.color if archetype else "faint"

    def run(self, number: int | None) -> Run | None:
        return next((run for run in self.runs.value if run.run == number), None)

    def active_runs(self) -> list[Run]:
        """Return the active runs, newest first, so the one that is training is last."""
        return self._active if self._bridge.connected else []

    def setting(self, name: str) -> Setting | None:
        return next((setting for setting in self.settings.value if setting.name == name), None)

    def training_run(self, archetype: str | None) -> Run | None:
        """Return the run that `NAME@training` would talk to."""
        return next((r for r in self.active_runs() if r.archetype == archetype and r.status == "training"), None)

    def trainee(self, dataset: Dataset) -> str | None:
        """Return the archetype last used with a dataset, or else the current one, or the last to be trained."""
        original = dataset.original or dataset.id
        # A run may be of an archetype that has gone, and whose name another has taken.
        born = {archetype.name: archetype.created_at for archetype in self.archetypes.value}
        runs = [run for run in self.runs.value if run.created_at >= born.get(run.archetype, math.inf)]
        names = (
            self.trainees.get(original),
            *(run.archetype for run in runs if run.dataset in (dataset.id, original)),
            self.current.value,
            *(run.archetype for run in runs),
        )
        return next((name for name in names if name in born), None)

    def metrics(self, run: int | None) -> RunMetrics | None:
        """Return a run's metrics, or None unless the run is followed and they have arrived."""
        return self._followed[run].value if run in self._followed else None

    def follow(self, runs: Iterable[int]) -> None:
        """Keep the metrics of these runs up to date, and drop those of any other."""
        before, self._followed = self._followed, {}
        for run in runs:
            self._followed[run] = before.pop(run) if run in before else self._metrics_feed(run)
        for feed in before.values():
            self._bridge.forget(feed)
        self.run_metrics.changed.emit()

    def keep_archetypes(self, fresh: list[Archetype]) -> None:
        """Take in a call's result at once, so that the next step need not wait for the listing."""
        self.archetypes.amend(lambda known: list({item.name: item for item in (*known, *fresh)}.values()))

    def keep_backends(self, fresh: list[Backend]) -> None:
        """Take in a call's result at once, ahead of the next status event."""
        if status := self.status.value:
            backends = {backend.name: backend for backend in (*status.backends, *fresh)}
            self.status.set(status.model_copy(update={"backends": list(backends.values())}))

    def _note_active(self) -> None:
        self._active = [run for run in self.runs.value if run.active]

    def _metrics_feed(self, run: int) -> Listing[RunMetrics | None]:
        def fetch(client: Client) -> RunMetrics:
            return RunMetrics(client.figures(run), client.run(run, metrics=False).log)

        feed = Listing[RunMetrics | None](self._bridge, fetch, None)
        feed.changed.connect(self.run_metrics.changed)
        feed.arrived.connect(self.metrics_arrived.changed)
        feed.refresh()
        return feed

    def _amend_metrics(self, run: int, change: Callable[[RunMetrics], None]) -> None:
        def changed(metrics: RunMetrics | None) -> RunMetrics | None:
            if metrics:
                change(metrics)
            return metrics

        if run in self._followed:
            self._followed[run].amend(changed)

    def _link_changed(self) -> None:
        if not self._bridge.connected:
            # Old readings must not pass for live ones.
            self.status.set(None)
            return
        for feed in (*vars(self).values(), *self._followed.values()):
            if isinstance(feed, Listing):
                feed.refresh()
        for source in list(self._changes.values()):
            source.changed.emit()

    def _hear(self, event: Event) -> None:
        match event:
            case StatusEvent(status=status):
                self.status.set(status)
                self.history.amend(partial(_with_sample, Sample.of(status)))
            case ActivityEvent(activity=activity):
                self.activity.amend(lambda known: known if activity in known else [activity, *known][:ACTIVITY_ROWS])
            case RunEvent(run=run):
                self.runs.amend(partial(_with_run, run))
                self._amend_metrics(run.run, partial(RunMetrics.rewind, step=run.step))
            case MetricEvent():
                self._amend_metrics(event.run, partial(RunMetrics.add, metric=event.metric))
            case LogEvent():
                self._amend_metrics(event.run, partial(RunMetrics.note, line=event.line))
            case ChangedEvent(topic=topic):
                for feed in self._topics.get(topic, []):
                    feed.outdate()
                self.changes(topic).changed.emit()


def _with_sample(sample: Sample, history: list[Sample]) -> list[Sample]:
    return [*(old for old in history if sample.time - HISTORY_SECONDS <= old.time < sample.time), sample]


def _with_run(run: Run, runs: list[Run]) -> list[Run]:
    return sorted([run, *(old for old in runs if old.run != run.run)], key=lambda item: -item.run)
