"""Publishes the engine's events to listeners, and stores the activity log."""

import contextlib
import logging
import sqlite3
import time
from collections.abc import Callable, Iterator
from functools import partial

from ..common.errors import DamagedError
from ..schema.events import ActivityEvent, ChangedEvent, Event
from ..schema.status import Activity
from .database import Database

log = logging.getLogger(__name__)
KEPT = 5000


class EventBus:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._listeners: list[Callable[[Event], None]] = []

    @contextlib.contextmanager
    def listening(self, listener: Callable[[Event], None]) -> Iterator[None]:
        """Subscribe for the length of the block. The listener runs on the publisher's thread, and must not block."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def publish(self, event: Event) -> None:
        for listener in tuple(self._listeners):
            self._database.after_commit(partial(listener, event))

    def changed(self, topic: str) -> None:
        self.publish(ChangedEvent(topic=topic))

    def note(self, kind: str, message: str) -> None:
        log.info("%s", message)
        activity = Activity(time=time.time(), kind=kind, message=message)
        part_of_a_change = self._database.in_transaction
        try:
            with self._database.transaction():
                newest = self._database.execute("INSERT INTO activity (body) VALUES (?)", activity.model_dump_json())
                self._database.execute("DELETE FROM activity WHERE id <= ?", newest - KEPT)
        except (sqlite3.OperationalError, DamagedError) as error:
            # SQLite may have undone the change so far, and the rest of it must not be kept alone.
            if part_of_a_change:
                raise
            # A full disk must not stop the load or eviction being described.
            log.error("Could not keep that in the activity feed: %s", error)
        self.publish(ActivityEvent(activity=activity))

    def recent(self, limit: int) -> list[Activity]:
        return self._database.records(Activity, "SELECT body FROM activity ORDER BY id DESC LIMIT ?", limit)


class PublishingStore:
    """The base of the stores in `tables/` that publish their changes."""

    def __init__(self, database: Database, events: EventBus) -> None:
        self._database = database
        self._events = events
