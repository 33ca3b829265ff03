"""Counts served requests each second, and tells when a gradual release is due to be rolled back or completed."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict

from ...common.errors import is_full_disk
from ...common.units import format_duration, plural
from ...schema.events import ChangedEvent, Event
from ...schema.releases import ENOUGH_REQUESTS, QUIET_FACTOR, ROLLBACK_P, Split
from ...serving.split import Served, TrafficSplitter
from ...store.store import Store
from ...store.tables import releases, trajectories
from ...store.tables.releases import count_use
from ...store.tables.split_rewards import take_rewards, total_rewards
from .sequential import SequentialTest

log = logging.getLogger(__name__)
INTERVAL = 1.0
REWARDS_AT_ONCE = 500
SEARCHED_IN_A_SECOND = 5000
"""Looking for rewards reads all of a split's trajectories, so a long one is searched less often."""
REWARDS_FOR_A_CALLER = 5
"""Callers stay on a side and may differ in what they give. So few cannot roll a release back by themselves."""


class CanaryMonitor:
    def __init__(self, store: Store, traffic: TrafficSplitter, on_due: Callable[[str], None]) -> None:
        self._store, self._traffic, self._on_due = store, traffic, on_due
        self._rewards_due = True
        self._next_search = 0.0
        self._uncounted: list[Served] = []
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="canary-monitor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def catch_up(self) -> None:
        """Bring the stored figures up to date. On a full disk they wait, and the earlier ones can still be read."""
        try:
            self._store_figures()
        except Exception as error:
            self._rewards_due = True
            if not is_full_disk(error):
                self._uncounted = []
                raise

    def _store_figures(self) -> None:
        store = self._store
        with store.database.transaction():
            self._uncounted += self._traffic.take()
            served, rewards_due = [*self._uncounted], self._rewards_due and time.monotonic() >= self._next_search
            store.database.after_commit(self._uncounted.clear)
            self._rewards_due &= not rewards_due
            times = defaultdict(list)
            for request in served:
                times[request.use].append(request.time)
            for use, moments in times.items():
                if use:
                    count_use(store.database, use, len(moments), max(moments))
            if served:
                store.events.changed(releases.TOPIC)
            for split in store.releases.splits():
                if (own := [request for request in served if request.split == split.id]) or rewards_due:
                    self._count(split, own, rewards_due)

    def _count(self, split: Split, served: list[Served], rewards_due: bool) -> None:
        store, candidate = self._store, split.candidate.version
        state = store.releases.tests(split)
        errors, rewards = (SequentialTest(**state.get(kind, {})) for kind in ("errors", "rewards"))
        for request in served:
            side = split.candidate if request.intended == candidate else split.live
            side.requests += 1
            side.errors += request.failed
            errors.add(not request.failed, candidate=side is split.candidate)
        if rewards_due:
            taken = take_rewards(store.database, split, REWARDS_AT_ONCE)
            for reward in taken:
                if reward and reward.earlier < REWARDS_FOR_A_CALLER:
                    rewards.add(reward.value, candidate=reward.version == candidate)
            total_rewards(store.database, split)
            if len(taken) == REWARDS_AT_ONCE:
                self._rewards_due = True
            else:
                size = sum(max(side.requests, side.rewards) for side in (split.live, split.candidate))
                self._next_search = max(self._next_search, time.monotonic() + size // SEARCHED_IN_A_SECOND)
        # A test's callers were picked by hand, so its sides cannot be compared.
        if split.strategy == "gradual":
            split.errors_p, split.rewards_p = errors.p, rewards.p
            store.releases.save_tests(split, {"errors": asdict(errors), "rewards": asdict(rewards)})
        store.releases.save_split(split)

    def _on_event(self, event: Event) -> None:
        self._rewards_due |= isinstance(event, ChangedEvent) and event.topic == trajectories.TOPIC

    def _run(self) -> None:
        with self._store.events.listening(self._on_event):
            closed = False
            while not closed:
                closed = self._closed.wait(INTERVAL)
                try:
                    self.catch_up()
                    for split in self._store.releases.splits():
                        if why_worse(split) or why_complete(self._store, split):
                            self._on_due(split.archetype)
                except Exception:
                    log.exception("Could not count the last second's requests")


def why_complete(store: Store, split: Split) -> str | None:
    """Say why a gradual release may now go to everyone, if it may."""
    if split.complete_after_hours is None:
        return None
    seconds, side = time.time() - split.started_at, split.candidate
    wait = split.complete_after_hours * 3600 * (1 if side.requests >= ENOUGH_REQUESTS else QUIET_FACTOR)
    if seconds < wait or store.releases.is_pinned(split.archetype):
        return None
    trial = f"{plural(side.requests, 'request')} in {format_duration(seconds)}"
    return f"It passed the gate, and answered {trial} without being shown worse than {split.live.version}."


def why_worse(split: Split) -> str | None:
    live, candidate = split.live, split.candidate
    if split.errors_p <= ROLLBACK_P:
        return (
            f"It failed {candidate.errors:,} of {candidate.requests:,} requests, against {live.errors:,} of "
            f"{live.requests:,} for {live.version} (sequential test, p = {split.errors_p:.2g})."
        )
    if split.rewards_p <= ROLLBACK_P:
        return (
            f"Its rewards were lower: a mean of {candidate.mean_reward or 0:.3g} over {candidate.rewards:,}, against "
            f"{live.mean_reward or 0:.3g} over {live.rewards:,} for {live.version} "
            f"(sequential test, p = {split.rewards_p:.2g})."
        )
    return None
