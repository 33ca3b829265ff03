"""Chooses who answers a question: the first of the archetype's backends that can."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from ..schema.backends import LOCAL, Entry, Terms
from ..schema.budget import CapReachedError
from ..schema.chat import Reply
from ..schema.errors import CancelledError, DamagedError, GreenroomError, InvalidInputError, UnavailableError
from ..schema.names import Target
from ..schema.task import Task
from ..store.spending import SpendingStore
from ..store.store import Store
from . import local
from .metering import Call, RunCapError, Tokens
from .question import Question
from .remote.answering import Answering
from .remote.registry import Registry
from .router import Router
from .routes import Route, base_route
from .traffic import Traffic

T = TypeVar("T")


def first_able(
    store: Store, route: Route, attempt: Callable[[Entry, Route, bool], T], begun: Callable[[], bool] = lambda: False
) -> T:
    """Go down the list. `attempt` is given a route that says why others were passed over, and whether it is last."""
    name = route.role.archetype
    # A running job's weights exist only in this process.
    order = [Entry(LOCAL)] if route.snapshot else [Entry.parse(entry) for entry in store.archetypes.backends(name)]
    failures: list[tuple[Entry, GreenroomError]] = []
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


def _reasons(failures: list[tuple[Entry, GreenroomError]]) -> str:
    """A remote backend's errors name it already."""
    return " ".join(f"local: {error}" if entry.backend == LOCAL else str(error) for entry, error in failures)


class Dispatcher:
    def __init__(self, store: Store, router: Router, registry: Registry) -> None:
        self._store = store
        self._router = router
        self._registry = registry
        self.traffic = Traffic(store, router)
        self.concurrency = router.concurrency
        SpendingStore(store.database, store.runs).settle_abandoned()

    def reply(self, target: Target, question: Question, task: Task) -> Reply:
        begun = False

        def start(heading: Reply) -> None:
            nonlocal begun
            begun = True
            question.on_start(heading)

        def ask(entry: Entry, route: Route, last: bool) -> Reply:
            sampling = route.sampling_for(question.sampling, self._store.settings.current)
            watched = replace(question, on_start=start, sampling=sampling)
            if entry.backend == LOCAL:
                return self._locally(route, watched, task)
            return Answering(self._store, self._registry, entry, target, task, last).reply(route, watched)

        def attempt(entry: Entry, route: Route, last: bool) -> Reply:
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

    def _locally(self, route: Route, question: Question, task: Task) -> Reply:
        prompt = (route.system_prompt, question.messages, question.prompt, question.tools)
        most = Tokens.at_most(prompt, question.sampling.max_tokens or self._store.settings.current.max_tokens)
        with question.meter(call := Call(most, Terms())):
            reply = local.generate(self._router, route, question, task)
            call.sent, call.used = True, Tokens(reply.prompt_tokens, reply.tokens)
        return reply
