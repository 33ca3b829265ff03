"""One remote server: its key, its health, and requests to it with retries."""

import contextlib
import json
import random
import re
import time
from collections.abc import Callable, Container
from functools import partial
from typing import NamedTuple

from pydantic import AliasChoices, AliasPath, Field, ValidationError

from ...common.errors import ContextLengthError, GreenroomError, InvalidInputError, UnavailableError
from ...common.hosts import host_of, is_private
from ...common.operation import OperationContext, abandonable
from ...common.records import Record
from ...common.text import storable
from ...common.units import format_duration
from ...models.runtime import FairLock
from ...schema.backends import BackendSetup, State
from ...store.keys import KeyStore, key_variable
from .http import HttpError, Listener, SilenceError, exchange

_TOO_LONG = re.compile(r"context.(length|size|window)|maximum model length|reduce the length", re.IGNORECASE)
PROBE_SECONDS = 5
UP_SECONDS, DOWN_SECONDS = 30, 10
"""How long a probe holds."""
HOSTED_FACTOR = 10
"""Someone else's service is probed this many times more rarely."""
QUEUE_FACTOR = 20
"""The most time-outs that a request waits for its turn on a server that is answering others."""
ATTEMPTS = 3
BACKOFF_SECONDS = 0.25
LONGEST_REST = 24 * 3600


class ModelCard(Record):
    id: str
    owned_by: str | None = None
    aliases: list[str] | None = None
    # vLLM's: where the weights came from, and for an adapter the model that it sits on.
    root: str | None = None
    parent: str | None = None
    # As vLLM, Groq and llama-server name it.
    context_length: int | None = Field(
        default=None, validation_alias=AliasChoices("max_model_len", "context_window", AliasPath("meta", "n_ctx"))
    )


class ProbeResult(NamedTuple):
    """The outcome of a probe, or of a request that got no answer."""

    time: float
    """When it began."""
    seconds: float
    models: tuple[ModelCard, ...] = ()
    problem: str | None = None


class BackendServer:
    def __init__(
        self, setup: BackendSetup, keys: KeyStore, note: Callable[[str, str], None], clock: Callable[[], float]
    ) -> None:
        self.setup = setup
        self.name = setup.name
        self.last_probe: ProbeResult | None = None
        self.requests = self.failures = 0
        self._keys = keys
        self._note = note
        self._clock = clock
        self._key: str | None = None
        self._probing = FairLock()
        self._stale = False
        self._rest_until = self._heard = 0.0

    def reset(self) -> None:
        """Forget the probe, the key and any Retry-After."""
        self._stale, self._key, self._rest_until = True, None, 0.0

    @property
    def health(self) -> tuple[State, str | None]:
        if not self.setup.enabled:
            return "off", None
        if (left := self._rest_until - self._clock()) > 0:
            return "busy", f"{self.name} asked not to be called for another {format_duration(max(left, 1))}."
        if self.last_probe is None:
            return "unknown", None
        return "down" if self.last_probe.problem else "up", self.last_probe.problem

    @property
    def needs_probe(self) -> bool:
        if self.health[0] in ("off", "busy"):
            return False
        if self.last_probe is None or self._stale:
            return True
        holds = DOWN_SECONDS if self.last_probe.problem else UP_SECONDS
        age = self._clock() - self.last_probe.time - self.last_probe.seconds
        return not 0 <= age < holds * (HOSTED_FACTOR if self.setup.kind == "hosted" else 1)

    def probe(self, task: OperationContext, *, afresh: bool = False) -> ProbeResult:
        """List the server's models, unless the last probe still holds. Callers that arrive during one share it."""
        seen = self.last_probe
        if seen and not (afresh or self.needs_probe):
            return seen
        with self._probing.held(task):
            if self.last_probe and self.last_probe is not seen and not self._stale:
                return self.last_probe
            self._stale, began = False, self._clock()
            try:
                models, problem = self._list_models(task), None
            except HttpError as error:
                models, problem = (), str(self.explain(error))
                self._rest(error)
            except (UnavailableError, InvalidInputError) as error:
                models, problem = (), str(error)
            return self._record(ProbeResult(began, self._clock() - began, models, problem))

    def models(self, task: OperationContext, *, afresh: bool = False) -> tuple[ModelCard, ...]:
        """Return the server's models, or raise if it is off, busy or down."""
        state, problem = self.health
        if state == "off":
            what = "The hosted fallback, groq," if self.setup.kind == "hosted" else self.name
            raise UnavailableError(f"{what} is off. Turn it on with `greenroom backend edit {self.name} --on`.")
        if state == "busy":
            raise UnavailableError(problem)
        result = self.probe(task, afresh=afresh)
        if result.problem:
            raise UnavailableError(result.problem)
        return result.models

    def _list_models(self, task: OperationContext) -> tuple[ModelCard, ...]:
        answer = self.call("/models", None, task)
        try:
            # Ollama with no model gives null.
            return tuple(ModelCard.model_validate(card) for card in json.loads(answer)["data"] or ())
        except (ValueError, LookupError, TypeError, ValidationError, RecursionError):
            raise HttpError("did not list its models as an OpenAI-compatible server does") from None

    def _record(self, result: ProbeResult) -> ProbeResult:
        before, self.last_probe = self.last_probe, result
        if result.problem and not (before and before.problem):
            self._note("warning", result.problem)
        elif before and before.problem and not result.problem:
            self._note("backend", f"{self.name} is up again.")
        return result

    def _rest(self, error: HttpError) -> None:
        if error.wait and error.passing:
            self._rest_until = self._clock() + min(error.wait, LONGEST_REST)

    def _credential(self, task: OperationContext) -> str | None:
        if self._key is None and self._keys.source(self.setup):
            if self.setup.url.startswith("http:") and not is_private(host := host_of(self.setup.url)):
                raise UnavailableError(
                    f"The key of {self.name} would cross the internet to {host} unencrypted, so nothing is sent. "
                    "Give an https:// address, or one on a private network or through an SSH tunnel."
                )
            # A locked keyring waits for its owner.
            self._key = abandonable(partial(self._keys.get, self.setup), task.check, name="keyring", seconds=0.05)
        if self._key is None and self.setup.kind == "hosted":
            raise UnavailableError(f"{self.name} needs a key. {self._how_to_give_a_key()}")
        return self._key

    def _how_to_give_a_key(self) -> str:
        variable = key_variable(self.name)
        if self._keys.source(self.setup) == variable:
            return f"Correct the variable {variable}, and restart the engine."
        return f"Give one with `greenroom backend key {self.name}`, or in the variable {variable}."

    def call(self, path: str, body: object, task: OperationContext) -> bytes:
        """Make a short request, with no retry."""
        key, deadline = self._credential(task), time.monotonic() + PROBE_SECONDS

        def check() -> None:
            task.check()
            if time.monotonic() > deadline:
                raise HttpError(f"did not answer within {PROBE_SECONDS} s")

        return exchange(self.setup.url + path, key, body, check, 2 * PROBE_SECONDS)

    def send(
        self,
        path: str,
        body: object,
        task: OperationContext,
        listener: Listener = lambda _: False,
        begun: Callable[[], bool] = lambda: False,
        admit: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
        final: Container[int | None] = (),
    ) -> None:
        """Stream a request, retrying transient failures until the answer has `begun`.

        `admit` wraps each attempt. A status in `final` is not transient for this request.
        """
        url, patience, heard = self.setup.url + path, self.setup.timeout_seconds, 0.0

        def on_line(line: bytes) -> bool:
            nonlocal heard
            # First, since `check` runs on another thread and must not find an answer begun but long silent.
            heard = self._heard = self._clock()
            return listener(line)

        def check() -> None:
            task.check()
            # A request in the server's queue hears nothing, but the server is at work while it answers our others.
            if self._clock() - (heard if begun() else max(heard, self._heard)) > patience:
                raise SilenceError(patience)

        for attempt in range(1, ATTEMPTS + 1):
            key = self._credential(task)
            try:
                with admit():
                    heard = self._clock()
                    exchange(url, key, body, check, QUEUE_FACTOR * patience, on_line)
                return
            except HttpError as error:
                if error.status in final:
                    raise
                wait = BACKOFF_SECONDS * 2**attempt * random.uniform(0.5, 1) if error.wait is None else error.wait
                if begun() or not error.passing or attempt == ATTEMPTS or (error.wait or 0) > patience:
                    self._rest(error)
                    raise
                task.report(f"Waiting {wait:.1f} s for {self.name}, which {error}")
                task.stop.wait(wait)

    def failed(self, error: HttpError) -> GreenroomError:
        """Count a request's failure. One that every other request would meet too marks the backend as down."""
        self.failures += 1
        explained = self.explain(error)
        if error.status in (None, 401, 403):
            self._record(ProbeResult(self._clock(), 0, problem=str(explained)))
        return explained

    def explain(self, error: HttpError) -> GreenroomError:
        if error.status in (401, 403):
            # Its own words are left out: some servers quote a part of the key.
            what = "refused its key" if self._key else "needs a key"
            return UnavailableError(f"{self.name} {what} ({error.status}). {self._how_to_give_a_key()}")
        # Groq answers so with a 400, though the request is not to blame.
        if error.status in (400, 404, 410) and "decommissioned" in error.said:
            return UnavailableError(
                f"{self.name} no longer has that model{self.quote(error)}. "
                f"Name another with `greenroom backend edit {self.name} --model`."
            )
        if error.status in (400, 413, 422):
            kind = ContextLengthError if _TOO_LONG.search(error.said) else InvalidInputError
            return kind(f"{self.name} refused the request{self.quote(error)}.")
        advice = "Check that it is running there."
        if isinstance(error, SilenceError):
            advice = f"If it is only slow, raise its time-out with `greenroom backend edit {self.name} --timeout`."
        elif error.status and error.passing:
            advice = f"Try again in {format_duration(max(error.wait, 1))}." if error.wait else "Try again later."
        elif error.status:
            advice = "Check its address and its model."
        return UnavailableError(f"{self.name} at {self.setup.url} {error}{self.quote(error)}. {advice}")

    def quote(self, error: HttpError) -> str:
        """Return the server's own message, on one short line and without the key."""
        said = error.said.replace(self._key, "[key]") if self._key else error.said
        said = " ".join(storable(said).split())[:300].rstrip(".")
        return f": {said}" if said else ""
