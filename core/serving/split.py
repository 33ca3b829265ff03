"""Canary traffic: choose a caller's side of a split, and keep each request's outcome in memory."""

import contextlib
import hashlib
import secrets
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from ..common.errors import BusyError, CancelledError, InvalidInputError
from ..schema.budget import CapReachedError
from ..schema.chat import Reply
from ..schema.names import Target
from ..schema.releases import Split
from ..store.store import Store
from ..store.tables.releases import WeightsUse
from .backends.local import LocalBackend
from .resolve import ResolvedModel, resolve

_NOT_THE_VERSIONS_FAULT = (InvalidInputError, CancelledError, CapReachedError, BusyError)


class SplitAssignment(NamedTuple):
    """The version that a caller's request was meant for."""

    target: Target
    era: int
    split: int | None
    intended: str


class Served(NamedTuple):
    time: float
    split: int | None
    intended: str
    use: WeightsUse | None
    """None if it failed."""

    @property
    def failed(self) -> bool:
        return self.use is None or self.use.version != self.intended


def anonymous_caller_id() -> str:
    """Make a random caller for a request that names none."""
    return secrets.token_hex(8)


def gets_candidate(split: Split, caller: str) -> bool:
    """Say whether a caller gets the candidate. The hash outlasts a restart or a wider share, not a candidate."""
    if split.strategy == "test":
        return caller in split.callers
    key = f"{split.archetype}@{split.candidate.version}\n{caller}".encode(errors="replace")
    return 100 * int.from_bytes(hashlib.sha256(key).digest()[:6]) / 2**48 < split.percent


class TrafficSplitter:
    def __init__(self, store: Store, local_backend: LocalBackend) -> None:
        self._store = store
        self._local_backend = local_backend
        self._served: deque[Served] = deque()

    def take(self) -> list[Served]:
        """Remove and return the outcomes since the last call. For one thread at a time."""
        return [self._served.popleft() for _ in range(len(self._served))]

    def choose(self, target: Target, caller: str | None) -> tuple[ResolvedModel, SplitAssignment | None]:
        """Choose a request's version, once, so that it ends on that one. With no assignment, nothing is recorded."""
        store, settings = self._store, self._store.settings.current
        if caller is None or target.is_of_a_run:
            return self._local_backend.resolve(target), None
        # A deploy comes wholly before or wholly after.
        with store.database.snapshot():
            archetype, era = store.archetypes.get(target.name), store.releases.era(target.name)
            overridden = target.version or settings.rl_model_version or not settings.use_rl_model
            split = None if overridden else store.releases.split(target.name)
        candidate = split.candidate.version if split and gets_candidate(split, caller) else None
        resolved = resolve(store, Target(target.name, target.version or candidate), archetype)
        intended = target.version or candidate or archetype.live_version
        return resolved, SplitAssignment(target, era, split.id if split else None, intended)

    @contextlib.contextmanager
    def recording_failure(self, assignment: SplitAssignment | None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if assignment and not isinstance(error, _NOT_THE_VERSIONS_FAULT):
                self._served.append(Served(time.time(), assignment.split, assignment.intended, None))
            raise

    def record(self, assignment: SplitAssignment | None, reply: Reply) -> Reply:
        """Record which weights answered, and return the reply, marked with its split if they were the intended ones."""
        if assignment:
            target, era, split, intended = assignment
            answered = (reply.version or intended, reply.adapter_sha256 or "", reply.backend)
            use = WeightsUse(target.name, era, not target.version, intended, *answered)
            self._served.append(
                Served(time.time(), None if reply.finish_reason == "cancelled" else split, intended, use)
            )
            reply.split = split if use.version == intended else None
        return reply
