"""Hourly time windows, named `YYYY-MM-DDTHH:00` in UTC. Each includes its start and not its end. Times are Unix ms."""

import re
import time
from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import AfterValidator

from .errors import InvalidInputError

HOUR = 3_600_000
LONGEST_SPAN = 100_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ID = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:00")


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def window_of(moment: int) -> str:
    return f"{(_EPOCH + timedelta(milliseconds=moment)).isoformat()[:13]}:00"


def current_window() -> str:
    return window_of(now_ms())


def previous_window(hours: int = 1) -> str:
    return window_of(now_ms() - hours * HOUR)


def window_range(window: str) -> tuple[int, int]:
    try:
        moment = datetime.fromisoformat(f"{window}Z" if _ID.fullmatch(window) else "")
    except ValueError:
        raise InvalidInputError(
            f"{window[:40]!r} is not a window. Write an hour in UTC such as 2026-01-31T14:00, "
            "or 'current' or 'previous'."
        ) from None
    start = (moment - _EPOCH) // timedelta(milliseconds=1)
    return start, start + HOUR


def window_is_complete(window: str) -> bool:
    return window_range(window)[1] <= now_ms()


def windows_between(start: int, end: int) -> list[str]:
    """Return the windows that overlap the span from `start` up to, but not including, `end`."""
    hours = range(start - start % HOUR, end, HOUR) if start < end else range(0)
    if len(hours) > LONGEST_SPAN:
        raise InvalidInputError(f"That span has {len(hours):,} windows. Ask for at most {LONGEST_SPAN:,} at a time.")
    return [window_of(hour) for hour in hours]


def clean_window(text: str) -> str:
    window = text.strip()
    if named := {"current": current_window, "previous": previous_window}.get(window.lower()):
        return named()
    return window_of(window_range(window)[0])


WindowId = Annotated[str, AfterValidator(clean_window)]
