"""JSON requests to servers outside Greenroom."""

import json
from collections.abc import Callable
from typing import Any

from ..serving.backends.http import MOST_BYTES, HttpError, exchange

PROBE_SECONDS = 5


def request_json(
    url: str,
    body: object = None,
    check: Callable[[], None] = lambda: None,
    silence: float = PROBE_SECONDS,
    most_bytes: int = MOST_BYTES,
) -> dict[str, Any]:
    """POST a body, or GET without one, and return the JSON object that comes back."""
    try:
        answer = json.loads(exchange(url, None, body, check, silence, most_bytes=most_bytes))
    except (ValueError, RecursionError):
        answer = None
    if not isinstance(answer, dict):
        raise HttpError("sent something other than a JSON object")
    return answer


def describe_error(error: HttpError) -> str:
    """Describe an error, in words that follow the server's name."""
    return f"{error} ({error.said:.200})" if error.said else str(error)
