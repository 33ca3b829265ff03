"""Passes experience from the explorer to the trainer, and weights back, on the recipe's schedule.

A version is the number of steps that some weights have taken. The trainer publishes only while it asks for a batch,
when its weights stand still, and then always has what that batch's explorer could be waiting for. So neither role can
wait for the other for good.
"""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from ..common.errors import CancelledError
from ..schema.exploration import Exploration, ExplorationKeys, RoleStatus
from .buffer import Buffer
from .types import ExperienceBatch

W = TypeVar("W")
_POLL_SECONDS = 0.05


def staleness_bound(keys: ExplorationKeys) -> int:
    """Return the largest policy lag allowed. A dynamic style gets a step more than its schedule, to run ahead."""
    return keys.scheduled_lag + (keys.sync_style != "fixed") if keys.max_staleness is None else keys.max_staleness


class Synchronizer(Generic[W]):
    def __init__(
        self, keys: ExplorationKeys, buffer: Buffer, steps_done: int, report: Callable[[Exploration], object]
    ) -> None:
        self._keys, self._buffer, self._first, self._report = keys, buffer, steps_done, report
        self._changed = threading.Condition()
        self._published: dict[int, W] = {}
        self._waiting = set(buffer)
        self._taken = steps_done
        self._asked: int | None = None
        """The oldest version that would do, while the explorer is asking for one."""
        self._since_asking = 0
        self._failure: BaseException | None = None
        self._exploring = True
        """Until the explorer ends, or the trainer closes it."""
        self._state = Exploration()
        self._state_of_explorer: RoleStatus | int = "stopped"
        self._playing = 0

    def _show(self, **changes: RoleStatus | int) -> None:
        self._state_of_explorer = status = changes.get("explorer", self._state_of_explorer)
        changes["explorer"] = "running" if self._playing and status == "waiting_sync" else status
        depth = sum(step > self._taken for step in self._waiting)
        if (state := self._state.model_copy(update={**changes, "buffer_depth": depth})) != self._state:
            self._state = state
            self._report(state)

    # The explorer's side

    def has(self, step: int) -> bool:
        with self._changed:
            return step in self._waiting or step <= self._taken

    def weights_for(self, step: int) -> tuple[int, W]:
        keys = self._keys
        with self._changed:
            if keys.sync_style == "fixed":
                version = max(self._first, (step - 1 - keys.sync_offset) // keys.sync_interval * keys.sync_interval)
                self._wait("waiting_sync", lambda: version in self._published)
            else:
                oldest = max(self._first, step - 1 - staleness_bound(keys))
                due = keys.sync_style == "dynamic_by_explorer" and self._since_asking >= keys.sync_interval
                if due or max(self._published, default=-1) < oldest:
                    self._asked, self._since_asking = oldest, 0
                    self._changed.notify_all()
                    self._wait("require_sync", lambda: self._asked is None)
                version, self._since_asking = max(self._published), self._since_asking + 1
            self._require_open()
            self._published = {newer: weights for newer, weights in self._published.items() if newer >= version}
            self._playing += 1
            self._show(explorer="running")
            return version, self._published[version]

    def _wait(self, status: RoleStatus, ready: Callable[[], bool]) -> None:
        while not (ready() and self._exploring):
            self._require_open()
            self._show(explorer=status)
            self._changed.wait()

    def _require_open(self) -> None:
        if not self._exploring:
            raise CancelledError("The run has stopped.")

    def put(self, batch: ExperienceBatch) -> None:
        with self._changed:
            self._require_open()
            self._buffer[batch.step] = batch
            self._waiting.add(batch.step)
            self._playing -= 1
            self._changed.notify_all()
            self._show()

    def explorer_ended(self, failure: BaseException | None) -> None:
        with self._changed:
            if self._exploring:
                self._failure, self._exploring, self._published = failure, False, {}
                self._changed.notify_all()
                self._show(explorer="stopped")

    # The trainer's side

    def take(
        self, step: int, publish: Callable[[], W], check: Callable[[], None]
    ) -> tuple[ExperienceBatch, Exploration]:
        """Wait for a step's batch, publishing weights when due. It may be taken again, or after the explorer failed."""
        keys, version = self._keys, step - 1
        scheduled = keys.sync_style != "dynamic_by_explorer" and version % keys.sync_interval == 0
        due = scheduled or version == self._first
        with self._changed:
            for learned in [earlier for earlier in self._waiting if earlier < step]:
                del self._buffer[learned]
                self._waiting.remove(learned)
            while True:
                asked = self._asked is not None and self._asked <= version
                if (due or asked) and version not in self._published and self._exploring:
                    self._show(trainer="require_sync")
                    if keys.sync_style != "fixed":
                        self._published.clear()
                    self._published[version] = publish()
                due, self._asked = False, None if asked else self._asked
                self._changed.notify_all()
                if step in self._waiting:
                    batch, self._taken = self._buffer[step], step
                    self._show(trainer="running", policy_lag=version - batch.version)
                    return batch, self._state
                if self._failure:
                    raise self._failure
                self._show(trainer="waiting_sync")
                self._changed.wait(_POLL_SECONDS)
                check()

    def close(self) -> None:
        with self._changed:
            self._exploring, self._published, self._failure = False, {}, None
            self._changed.notify_all()
            self._show(explorer="stopped", trainer="stopped")
