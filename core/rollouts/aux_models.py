"""Calls to auxiliary models for a run or a job: judges, and the characters of an environment."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

from ..common.operation import OperationContext, OperationEvent, Progress
from ..data.dialects.messages import Messages
from ..schema.chat import Sampling
from ..schema.names import Target
from ..serving.backends.quota import WAITING
from ..serving.dispatcher import Dispatcher
from ..serving.request import GenerationRequest
from ..store.store import Store
from .caps import Caps


class CallEstimate(NamedTuple):
    """The calls and tokens that some work is expected to ask of a model."""

    model: str
    calls: float
    tokens: float


class AuxModelClient:
    def __init__(self, store: Store, dispatcher: Dispatcher, task: OperationContext, run: int | None = None) -> None:
        """Make a client whose calls end with `task`. With `run`, they keep to its caps and count as its spending."""
        self._store, self._dispatcher, self._task, self._run = store, dispatcher, task, run
        self._meter = nullcontext if run is None else Caps.of_run(store, run, task).meter
        self._logged: set[str] = set()

    def check(self) -> None:
        """Raise once the work that this client serves has been stopped."""
        self._task.check()

    def ask(
        self, model: str, messages: Messages, sampling: Sampling, response_format: Mapping[str, Any] | None = None
    ) -> str:
        """Return the reply of an archetype, local or remote. Thread-safe. Raises `CapReachedError` among others."""
        meter = self._meter
        request = GenerationRequest(sampling, messages, response_format=response_format, interactive=False, meter=meter)
        part = self._task.silent()
        part.emit = self._on_event
        reply = self._dispatcher.reply(Target.parse(model), request, part)
        self._task.check()
        return reply.text

    def _on_event(self, event: OperationEvent) -> None:
        """Log once that a quota is slowing the run."""
        waiting = event.message if isinstance(event, Progress) and event.message.startswith(WAITING) else None
        if self._run is not None and waiting and waiting not in self._logged:
            self._logged.add(waiting)
            self._store.runs.log(self._run, f"{waiting}, which sets the pace whenever it is full.")
