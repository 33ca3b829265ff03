"""Tinker's SDK, with waits that can be stopped and errors that never hold the key."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import httpx

from ...common.errors import GreenroomError, InvalidInputError, UnavailableError
from ...common.operation import abandonable
from ...models import runtime
from ...schema.recipe import Recipe
from ...store.keys import TINKER, key_variable
from ...store.store import Store

T = TypeVar("T")
Check = Callable[[], None]
ATTENTION = frozenset(("q_proj", "k_proj", "v_proj", "o_proj"))
MLP = frozenset(("gate_proj", "up_proj", "down_proj"))
_POLL_SECONDS = 0.05
_PROBE_SECONDS = 20
_PARTING_SECONDS = 5
_SLOW_SECONDS = 120
_OFFER_SECONDS = 600
_GIVE_A_KEY = f"Run `greenroom tinker key`, or set {key_variable(TINKER)} and restart the engine."


def sdk() -> Any:
    # It reads this as each client is made, and would otherwise report every call and exception.
    os.environ["TINKER_TELEMETRY"] = "0"
    with runtime.importing():
        import tinker
    return tinker


@dataclass(frozen=True)
class Account:
    url: str
    key: str = field(repr=False)

    @classmethod
    def of(cls, store: Store) -> "Account":
        if (key := store.keys.tinker()) is None:
            raise InvalidInputError(f"The launcher tinker needs a key. {_GIVE_A_KEY}")
        return cls(store.settings.current.tinker_base_url, key)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn the SDK's exceptions into errors without the key. Only the SDK's own calls belong inside."""
        try:
            yield
        except Exception as error:
            if getattr(error, "status_code", None) in (401, 403):
                raise InvalidInputError(f"Tinker refused the key. {_GIVE_A_KEY}") from None
            said = str(error).replace(self.key, "[the key]").partition(" for self.request_id=")[0][:500].rstrip(".")
            raise UnavailableError(f"Tinker failed: {said or type(error).__name__}.") from None

    def call(self, work: Callable[[], T], check: Check) -> T:
        """Make a blocking call in a thread that a stop abandons, since the SDK retries for minutes."""

        def explained() -> T:
            with self.explaining():
                return work()

        return abandonable(explained, check, name="tinker", seconds=_POLL_SECONDS)

    def rest(self) -> Any:
        return sdk().RestClient(base_url=self.url, api_key=self.key)


_offers: dict[Account, tuple[float, dict[str, int | None]]] = {}


def offered(account: Account) -> dict[str, int | None]:
    """Return the trainable bases, with their contexts. They are cached, as a form asks at every edit."""
    when, models = _offers.get(account, (0, {}))
    if models and time.monotonic() - when < _OFFER_SECONDS:
        return models
    silence = UnavailableError(f"Tinker does not answer at {account.url}. Check the network, and tinker_base_url.")
    try:
        # The SDK would go on trying a dead address for five minutes.
        httpx.get(f"{account.url}/api/v1/healthz", timeout=_PROBE_SECONDS)
    except httpx.HTTPError:
        raise silence from None
    sdk()
    began = time.monotonic()

    def in_time() -> None:
        if time.monotonic() - began > _PROBE_SECONDS:
            raise silence

    found = account.call(lambda: account.rest().get_server_capabilities().result(), in_time).supported_models
    models = {one.model_name: one.max_context_length for one in found if one.model_name and one.trainable is not False}
    _offers[account] = began, models
    return models


class TinkerSession:
    """A session at Tinker, for any number of threads. Closing it ends the models that it has made."""

    def __init__(self, account: Account, title: str, log: Callable[[str], None]) -> None:
        self.account, self._log, self._complained = account, log, 0.0
        self.types = sdk().types
        self.service = sdk().ServiceClient(base_url=account.url, api_key=account.key, display_name=title)

    def result(self, promise: Any, check: Check) -> Any:
        future, began = promise.future(), time.monotonic()
        while not wait([future], _POLL_SECONDS).done:
            check()
            if (now := time.monotonic()) - max(began, self._complained) > _SLOW_SECONDS:
                self._complained = now
                self._log("Still waiting for Tinker. If it has paused the run, engine.log says why.")
        with self.account.explaining():
            return future.result()

    def ask(self, request: Callable[[], Any], check: Check) -> Any:
        """Send a request and wait for its result. Sending may block, to open the session first."""
        return self.result(self.account.call(request, check), check)

    def delete(self, path: str, check: Check) -> None:
        try:
            self.ask(lambda: self.account.rest().delete_checkpoint_from_tinker_path(path), check)
        except (InvalidInputError, UnavailableError) as error:
            self._log(f"{path} could not be deleted, and is left to expire. {error}")

    def close(self, status: str) -> None:
        closing = threading.Thread(target=partial(self._close, status), name="tinker", daemon=True)
        closing.start()
        closing.join(_PARTING_SECONDS)

    def _close(self, status: str) -> None:
        # A session whose heartbeat stops is ended by Tinker anyway.
        with contextlib.suppress(GreenroomError), self.account.explaining():
            self.service.close(status).result()


def trained_parts(recipe: Recipe) -> dict[str, bool]:
    """Return the SDK's flags for the layers to train. The output layer is left out, as `all-linear` leaves it."""
    names = set(recipe.target_names) or ATTENTION | MLP
    return {"train_attn": bool(names & ATTENTION), "train_mlp": bool(names & MLP), "train_unembed": False}
