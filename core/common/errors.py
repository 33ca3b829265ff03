"""`GreenroomError` and its kinds, each with a code and an HTTP status. A message names the cause and the fix."""

import errno
import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any, ClassVar, Self

FULL_DISK = "The disk that holds Greenroom's home is full. Free some space, and try again."
_FULL_DISK_SIGNS = re.compile(
    "No space left on device|not enough space on the disk|disk is full|file write failed"
    "|basic_ios::clear: iostream error"
)


class GreenroomError(Exception):
    """Anything that Greenroom refuses or fails to do."""

    code: ClassVar[str] = "failed"
    http_status: ClassVar[int] = 500
    param: str | None = None
    """The request's field that is at fault, where one is."""

    def about(self, param: str | None) -> Self:
        self.param = param
        return self

    def to_json(self) -> dict[str, str]:
        return {"code": self.code, "message": str(self)}


class InvalidInputError(GreenroomError):
    code = "invalid_input"
    http_status = 400


class ContextLengthError(InvalidInputError):
    """A prompt is longer than the model's context."""


class UnauthorizedError(GreenroomError):
    code = "unauthorized"
    http_status = 401


class ForbiddenError(GreenroomError):
    """The request comes from a foreign page or host name, or its key does not open the route."""

    code = "forbidden"
    http_status = 403


class NotFoundError(GreenroomError):
    code = "not_found"
    http_status = 404


class ConflictError(GreenroomError):
    """The request is valid, but conflicts with the present state."""

    code = "conflict"
    http_status = 409


class DamagedError(GreenroomError):
    """Stored files are incomplete or altered."""

    code = "damaged"
    http_status = 409


class CancelledError(GreenroomError):
    code = "cancelled"
    http_status = 409


class TooLargeError(GreenroomError):
    code = "too_large"
    http_status = 413


class BusyError(GreenroomError):
    """The queue is full. The same request may pass later."""

    code = "queue_full"
    http_status = 429


class UnavailableError(GreenroomError):
    """The engine, the model hub or a device cannot be reached."""

    code = "unavailable"
    http_status = 503


class DoesNotFitError(GreenroomError):
    code = "does_not_fit"
    http_status = 507


def error_from_json(body: Mapping[str, str]) -> GreenroomError:
    kinds = {kind.code: kind for kind in GreenroomError.__subclasses__()}
    return kinds.get(body["code"], GreenroomError)(body["message"])


def is_full_disk(error: BaseException | None) -> bool:
    """Tell whether an error, or its cause, means a full disk. safetensors, SQLite and torch raise no OSError."""
    while error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or _FULL_DISK_SIGNS.search(str(error)):
            return True
        # SQLite calls it an I/O error when the index of its log cannot grow.
        if getattr(error, "sqlite_errorname", None) == "SQLITE_IOERR_SHMSIZE":
            return True
        error = error.__context__
    return False


def explain(error: BaseException) -> GreenroomError:
    """Convert any exception into a `GreenroomError` that can be shown to a user."""
    if isinstance(error, GreenroomError):
        return error
    if is_full_disk(error):
        return GreenroomError(FULL_DISK)
    return GreenroomError(f"{type(error).__name__}: {error}. The details are in logs/engine.log in Greenroom's home.")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that suggests the nearest known word; empty if none is near."""
    nearest = get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def describe_problems(problems: Iterable[Mapping[str, Any]]) -> str:
    """Format pydantic's list of validation errors as one line."""
    lines = []
    for problem in problems:
        location = ".".join(str(part) for part in problem["loc"] if part != "body")
        given = problem.get("input")
        shown = f" (got {given!r:.60})" if isinstance(given, str | int | float) else ""
        lines.append(f"{location}: {problem['msg']}{shown}" if location else problem["msg"])
    return "; ".join(lines)
