"""What the window knows of the engine. Widgets draw from here and keep no data of their own."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from PySide6.QtCore import QObject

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
    LogLine,
    Metric,
    MetricEvent,
    Pack,
    Run,
    RunDetail,
    RunEvent,
    Sample,
    Setting,
    Status,
    StatusEvent,
)

from ..observe import Value
from .calls import Bridge

T = TypeVar("T")
HISTORY_SECONDS = 300
ACTIVITY_ROWS = 200


class Feed(Value[T]):
    """A value fetched whole and then kept up to date by events."""

    def __init__(self, bridge: Bridge, fetch: Callable[[Client], T], empty: T) -> None:
        super().__init__(empty)
        self._bridge, self._fetch = bridge, fetch
        self._replay: list[Callable[[T], T]] | None = None
        self.known = False

    def refresh(self) -> None:
        self._replay = []
        self._bridge.call(self._fetch, self._arrived, self._failed, key=self)

    def amend(self, change: Callable[[T], T]) -> None:
        """`change` must be harmless to repeat: a fetch under way may or may not have seen it, so it is replayed."""
        if self._replay is not None:
            self._replay.append(change)
        self.set(change(self.value))

    def _arrived(self, value: T) -> None:
        for change in self._replay or []:
            value = change(value)
        self._replay, self.known = None, True
        self.set(value)

    def _failed(self, message: str) -> None:
        self._replay = None
        # A lost engine has its own banner, and everything is fetched again on its return.
        if self._bridge.link.value.client:
            self._bridge.errored.emit(message)


class Store(QObject):
    def __init__(self, bridge: Bridge) -> None:
        super().__init__()
        self._bridge = bridge
        self._followed: int | None = None
        self.status = Value[Status | None](None)
        self.history = Feed[list[Sample]](bridge, Client.history, [])
        self.activity = Feed[list[Activity]](bridge, Client.activity, [])
        self.archetypes = Feed[list[Archetype]](bridge, Client.archetypes, [])
        self.catalogue = Feed[Catalogue | None](bridge, Client.catalogue, None)
        self.packs = Feed[list[Pack]](bridge, Client.packs, [])
        self.conversations = Feed[list[Conversation]](bridge, Client.conversations, [])
        self.datasets = Feed[list[Dataset]](bridge, Client.datasets, [])
        self.maps: dict[str, dict[str, str]] = {}
        """The column map last used with each dataset, by its id."""
        self.settings = Feed[list[Setting]](bridge, Client.settings, [])
        self.runs = Feed[list[Run]](bridge, Client.runs, [])
        self.detail = Feed[RunDetail | None](bridge, self._fetch_detail, None)
        """The metrics and log of the run being followed. Its other fields are fresher in `runs`."""
        self._topics: dict[str, list[Feed[Any]]] = {
            "archetypes": [self.archetypes],
            "conversations": [self.conversations],
            "datasets": [self.datasets],
            "models": [self.catalogue],
            # The catalogue's defaults and suggestion follow the settings.
            "settings": [self.settings, self.catalogue],
        }
        bridge.link.changed.connect(self._link_changed)
        bridge.heard.connect(self._hear)

    def archetype(self, name: str | None) -> Archetype | None:
        return next((archetype for archetype in self.archetypes.value if archetype.name == name), None)

    def color(self, name: str | None) -> str | int:
        archetype = self.archetype(name)
        return archetype.color if archetype else "faint"

    def run(self, number: int | None) -> Run | None:
        return next((run for run in self.runs.value if run.run == number), None)

    def active_runs(self) -> list[Run]:
        """Newest first, so the one at work is last."""
        return [run for run in self.runs.value if run.active] if self._bridge.link.value.client else []

    def setting(self, name: str) -> Setting | None:
        return next((setting for setting in self.settings.value if setting.name == name), None)

    def follow(self, run: int) -> None:
        if run != self._followed:
            self._followed = run
            self.detail.set(None)
            self.detail.refresh()

    def keep_archetypes(self, fresh: list[Archetype]) -> None:
        """Take in a call's result at once, so that the next step need not wait for the listing."""
        self.archetypes.amend(lambda known: list({item.name: item for item in (*known, *fresh)}.values()))

    def _fetch_detail(self, client: Client) -> RunDetail | None:
        return None if self._followed is None else client.run(self._followed)

    def _link_changed(self) -> None:
        if self._bridge.link.value.client is None:
            # Old readings must not pass for live ones.
            self.status.set(None)
            return
        for feed in vars(self).values():
            if isinstance(feed, Feed):
                feed.refresh()

    def _hear(self, event: Event) -> None:
        match event:
            case StatusEvent(status=status):
                self.status.set(status)
                self.history.amend(partial(_with_sample, Sample.of(status)))
            case ActivityEvent(activity=activity):
                self.activity.amend(lambda known: known if activity in known else [activity, *known][:ACTIVITY_ROWS])
            case RunEvent(run=run):
                self.runs.amend(partial(_with_run, run))
            case MetricEvent() if event.run == self._followed:
                self.detail.amend(partial(_with_metric, event.metric))
            case LogEvent() if event.run == self._followed:
                self.detail.amend(partial(_with_line, event.line))
            case ChangedEvent(topic=topic):
                for feed in self._topics.get(topic, []):
                    feed.refresh()


def _with_sample(sample: Sample, history: list[Sample]) -> list[Sample]:
    return [*(old for old in history if sample.time - HISTORY_SECONDS <= old.time < sample.time), sample]


def _with_run(run: Run, runs: list[Run]) -> list[Run]:
    return sorted([run, *(old for old in runs if old.run != run.run)], key=lambda item: -item.run)


def _with_metric(metric: Metric, detail: RunDetail | None) -> RunDetail | None:
    if detail:
        # In place: a run may have a hundred thousand steps.
        while detail.metrics and detail.metrics[-1].step >= metric.step:
            detail.metrics.pop()
        detail.metrics.append(metric)
    return detail


def _with_line(line: LogLine, detail: RunDetail | None) -> RunDetail | None:
    if detail and (not detail.log or line.time > detail.log[-1].time or line not in detail.log):
        detail.log.append(line)
    return detail
