"""Calls to the Hub that someone is waiting for: they can be cancelled, fail quickly, and say why."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import httpx, parse_ratelimit_headers  # type: ignore[attr-defined]

from ..common.errors import BusyError, ForbiddenError, GreenroomError, InvalidInputError, UnavailableError
from ..common.operation import OperationContext, abandonable
from ..common.units import format_duration

T = TypeVar("T")
REACH_SECONDS = 30
LOG_IN = "run `hf auth login` on the engine's machine, or start the engine with HF_TOKEN set"
_THREAD = "hub call"


def call_hub(work: Callable[[], T], task: OperationContext, doing: str, *, is_transfer: bool = False) -> T:
    """Make calls of huggingface_hub's. `doing` ends "The Hub refused to …". Only a transfer may take long."""
    deadline = time.monotonic() + REACH_SECONDS

    def check() -> None:
        task.check()
        if not is_transfer and time.monotonic() > deadline:
            raise UnavailableError(f"The Hub did not answer in {REACH_SECONDS} s. Check the network, and try again.")

    task.check()
    hooks = huggingface_hub.get_session().event_hooks["response"]
    if _fail_if_limited not in hooks:
        hooks.append(_fail_if_limited)
    with _explained(doing):
        return abandonable(work, check, name=_THREAD, seconds=0.1)


def _fail_if_limited(response: httpx.Response) -> None:
    """Raise at a 429, where the library would sleep for minutes. Its other callers are left to do so."""
    if response.status_code == 429 and threading.current_thread().name == _THREAD:
        response.read()
        huggingface_hub.hf_raise_for_status(response)


def rate_limited(response: httpx.Response) -> str:
    limit = parse_ratelimit_headers(response.headers)
    wait = format_duration(limit.reset_in_seconds) if limit else "a few minutes"
    return f"The Hub has had too many requests from this account or address (429). Try again in {wait}."


@contextlib.contextmanager
def _explained(doing: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.OfflineModeIsEnabled:
        raise UnavailableError("HF_HUB_OFFLINE keeps the engine off the Hub. Unset it, and restart that.") from None
    except Exception as error:
        # An upload wraps its errors.
        for cause in (error, error.__cause__):
            if isinstance(cause, GreenroomError):
                raise cause from None
            if isinstance(cause, hub_errors.HfHubHTTPError):
                raise _refusal(cause, doing) from None
            if isinstance(cause, httpx.TransportError):
                problem = type(cause).__name__
                raise UnavailableError(f"The Hub cannot be reached ({problem}). Check the network.") from None
        raise GreenroomError(f"Could not {doing}. The Hub's answer was not as expected: {error!s:.300}") from error


def _refusal(error: hub_errors.HfHubHTTPError, doing: str) -> GreenroomError:
    status, reason = error.response.status_code, " ".join((error.server_message or "").split())[:300].rstrip(".")
    refused = f"The Hub refused to {doing} ({status}{f': {reason}' if reason else ''})."
    if status == 401:
        return InvalidInputError(f"{refused} The token is missing, wrong or expired: {LOG_IN}.")
    if status == 403:
        return ForbiddenError(f"{refused} Check the token's permissions at https://huggingface.co/settings/tokens.")
    if status == 429:
        return BusyError(rate_limited(error.response))
    return UnavailableError(f"{refused} Try again later.") if status >= 500 else InvalidInputError(refused)
