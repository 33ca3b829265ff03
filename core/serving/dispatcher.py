"""Route a request: choose a version, try the archetype's backends in order, generate, and record the outcome."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from ..common.errors import (
    CancelledError,
    ContextLengthError,
    DamagedError,
    GreenroomError,
    InvalidInputError,
    UnavailableError,
)
from ..common.operation import OperationContext
from ..schema.backends import LOCAL, BackendEntry
from ..schema.budget import CapReachedError
from ..schema.chat import Reply
from ..schema.names import Target
from ..schema.status import LoadedArchetype
from ..store.store import Store
from ..store.tables.spending import RunSpending
from .backends.base import InferenceBackend
from .backends.local import LocalBackend
from .backends.registry import BackendRegistry
from .backends.remote import RemoteBackend
from .metering import RunCapError
from .request import GenerationRequest
from .resolve import ResolvedModel, resolve_base
from .split import TrafficSplitter

T = TypeVar("T")


class Dispatcher:
    def __init__(self, store: Store, local_backend: LocalBackend, registry: BackendRegistry) -> None:
        self._store = store
        self._local_backend = local_backend
        self._registry = registry
        self.traffic = TrafficSplitter(store, local_backend)
        self.concurrency = local_backend.concurrency
        RunSpending(store.database, store.runs).settle_abandoned()

    def reply(self, target: Target, request: GenerationRequest, task: OperationContext) -> Reply:
        resolved, assignment = self.traffic.choose(target, request.caller)
        backends = FallbackChain(self._store, self._local_backend, self._registry, target)
        with self.traffic.recording_failure(assignment):
            reply = backends.reply(resolved, request, task)
        return self.traffic.record(assignment, reply)


class FallbackChain(InferenceBackend):
    """A target's backends as one, for a single request: the first that can serve it does."""

    def __init__(self, store: Store, local: InferenceBackend, registry: BackendRegistry, target: Target) -> None:
        self._store, self._local, self._target = store, local, target
        self._remote = partial(RemoteBackend, store, registry, target)
        self._begun = False

    def load(self, resolved: ResolvedModel, task: OperationContext) -> LoadedArchetype:
        return self._first_able(resolved, lambda backend, model: backend.load(model, task))

    def reply(self, resolved: ResolvedModel, request: GenerationRequest, task: OperationContext) -> Reply:
        def on_start(header: Reply) -> None:
            self._begun = True
            request.on_start(header)

        watched = replace(request, on_start=on_start)
        call = partial(self._reply_on, request=watched, task=task)
        return self._first_able(resolved, call, request.backend)

    def _reply_on(
        self, backend: InferenceBackend, resolved: ResolvedModel, request: GenerationRequest, task: OperationContext
    ) -> Reply:
        """Generate on one backend. If the version's files are damaged, its base may answer instead."""
        settings = self._store.settings.current
        sampling = resolved.sampling_for(request.sampling, settings)
        try:
            return backend.reply(resolved, replace(request, sampling=sampling), task)
        except DamagedError as error:
            if self._begun or not settings.rl_fallback_to_base or self._target.version or not resolved.role.folder:
                raise
            base = resolve_base(self._store.archetypes.get(self._target.name), resolved.fallback)
            return backend.reply(base.because(f"The base answers, because {error}"), request, task)

    def _first_able(
        self, resolved: ResolvedModel, call: Callable[[InferenceBackend, ResolvedModel], T], only: str | None = None
    ) -> T:
        """Call each backend until one succeeds, with a model whose `fallback` says why the others did not."""
        name = resolved.role.archetype
        # A running job's weights exist only in this process.
        order = list(map(BackendEntry.parse, [LOCAL] if resolved.snapshot else self._store.archetypes.backends(name)))
        if only and not (order := [entry for entry in order if entry.backend == only]):
            raise UnavailableError(f"{only} is no longer a backend of {name}. Add it again, or ask afresh.")
        # Not the errors themselves, whose frames could keep a model in memory.
        kinds: list[type[GreenroomError]] = []
        reasons = ""
        for entry in order:
            local, last = entry.backend == LOCAL, entry is order[-1]
            passed_over = f"{entry} answers in place of {order[0]}.{reasons}" if reasons else None
            try:
                backend = self._local if local else self._remote(entry, last)
                return call(backend, resolved.because(passed_over))
            except GreenroomError as error:
                # What the engine itself calls a mistake is not sent on to someone else's server.
                mistake = local and isinstance(error, InvalidInputError)
                if self._begun or mistake or isinstance(error, CancelledError | RunCapError) or len(order) == 1:
                    raise
                kinds.append(type(error))
                # A remote backend's errors name it already.
                reasons += f" local: {error}" if local else f" {error}"
        refused = all(issubclass(kind, InvalidInputError) for kind in kinds)
        spent = any(issubclass(kind, CapReachedError) for kind in kinds)
        failure = CapReachedError if spent else InvalidInputError if refused else UnavailableError
        failure = ContextLengthError if set(kinds) == {ContextLengthError} else failure
        raise failure(f"No backend of {name} can answer.{reasons}")
