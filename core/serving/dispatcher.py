"""Chooses who answers a question: the first of the archetype's backends that can."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from ..common.errors import CancelledError, DamagedError, GreenroomError, InvalidInputError, UnavailableError
from ..common.operation import OperationContext
from ..schema.backends import LOCAL, BackendEntry, BackendTerms
from ..schema.budget import CapReachedError
from ..schema.chat import Reply
from ..schema.names import Target
from ..store.store import Store
from ..store.tables.spending import SpendingStore
from .backends.generate import generate
from .backends.local import LocalBackend
from .backends.registry import BackendRegistry
from .backends.remote import RemoteBackend
from .metering import MeteredCall, RunCapError, Tokens
from .request import GenerationRequest
from .resolve import ResolvedModel, base_route
from .split import TrafficSplitter

T = TypeVar("T")


def first_able(
    store: Store,
    route: ResolvedModel,
    attempt: Callable[[BackendEntry, ResolvedModel, bool], T],
    begun: Callable[[], bool] = lambda: False,
) -> T:
    """Go down the list. `attempt` is given a route that says why others were passed over, and whether it is last."""
    name = route.role.archetype
    # A running job's weights exist only in this process.
    order = (
        [BackendEntry(LOCAL)]
        if route.snapshot
        else [BackendEntry.parse(entry) for entry in store.archetypes.backends(name)]
    )
    failures: list[tuple[BackendEntry, GreenroomError]] = []
    for entry in order:
        passed_over = f"{entry} answers in place of {order[0]}. {_reasons(failures)}" if failures else None
        try:
            return attempt(entry, route.because(passed_over), entry is order[-1])
        except GreenroomError as error:
            # What the engine itself calls a mistake is not sent on to someone else's server.
            mistake = entry.backend == LOCAL and isinstance(error, InvalidInputError)
            if begun() or mistake or isinstance(error, CancelledError | RunCapError) or len(order) == 1:
                raise
            # Without its traceback, whose frames could keep a model in memory.
            failures.append((entry, type(error)(str(error))))
    refused = all(isinstance(error, InvalidInputError) for _, error in failures)
    spent = any(isinstance(error, CapReachedError) for _, error in failures)
    kind = CapReachedError if spent else InvalidInputError if refused else UnavailableError
    raise kind(f"No backend of {name} can answer. {_reasons(failures)}")


def _reasons(failures: list[tuple[BackendEntry, GreenroomError]]) -> str:
    """A remote backend's errors name it already."""
    return " ".join(f"local: {error}" if entry.backend == LOCAL else str(error) for entry, error in failures)


class Dispatcher:
    def __init__(self, store: Store, local_backend: LocalBackend, registry: BackendRegistry) -> None:
        self._store = store
        self._local_backend = local_backend
        self._registry = registry
        self.traffic = TrafficSplitter(store, local_backend)
        self.concurrency = local_backend.concurrency
        SpendingStore(store.database, store.runs).settle_abandoned()

    def reply(self, target: Target, question: GenerationRequest, task: OperationContext) -> Reply:
        begun = False

        def start(heading: Reply) -> None:
            nonlocal begun
            begun = True
            question.on_start(heading)

        def ask(entry: BackendEntry, route: ResolvedModel, last: bool) -> Reply:
            sampling = route.sampling_for(question.sampling, self._store.settings.current)
            watched = replace(question, on_start=start, sampling=sampling)
            if entry.backend == LOCAL:
                return self._locally(route, watched, task)
            return RemoteBackend(self._store, self._registry, entry, target, task, last).reply(route, watched)

        def attempt(entry: BackendEntry, route: ResolvedModel, last: bool) -> Reply:
            try:
                return ask(entry, route, last)
            except DamagedError as error:
                allowed = self._store.settings.current.rl_fallback_to_base and not target.version
                if begun or not allowed or not route.role.folder:
                    raise
                base = base_route(self._store.archetypes.get(target.name), route.fallback)
                return ask(entry, base.because(f"The base answers, because {error}"), last)

        return self.traffic.serve(
            target, question.caller, lambda route: first_able(self._store, route, attempt, lambda: begun)
        )

    def _locally(self, route: ResolvedModel, question: GenerationRequest, task: OperationContext) -> Reply:
        prompt = (route.system_prompt, question.messages, question.prompt, question.tools)
        most = Tokens.at_most(prompt, question.sampling.max_tokens or self._store.settings.current.max_tokens)
        with question.meter(call := MeteredCall(most, BackendTerms())):
            reply = generate(self._local_backend, route, question, task)
            call.sent, call.used = True, Tokens(reply.prompt_tokens, reply.tokens)
        return reply
