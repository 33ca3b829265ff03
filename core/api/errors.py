"""Turn an error into a response: in OpenAI's shape under /v1, and in Greenroom's own elsewhere."""

from typing import Any

from starlette.responses import JSONResponse

from ..common.errors import BusyError, ContextLengthError, GreenroomError, NotFoundError, UnauthorizedError
from ..common.text import storable

RETRY_SECONDS = 1
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def is_inference(path: str) -> bool:
    return path in ("/v1", "/generate", "/health") or path.startswith("/v1/")


def _message(error: GreenroomError) -> str:
    # It may quote a file name that is not valid Unicode.
    return storable(str(error))


def openai_error(error: GreenroomError) -> dict[str, Any]:
    code = error.code
    if isinstance(error, UnauthorizedError):
        code = "invalid_api_key"
    elif isinstance(error, NotFoundError) and error.param == "model":
        code = "model_not_found"
    elif isinstance(error, NotFoundError) and error.param == "previous_response_id":
        code = "previous_response_not_found"
    elif isinstance(error, ContextLengthError):
        code = "context_length_exceeded"
    kind = _OPENAI_TYPES.get(error.http_status, "invalid_request_error" if error.http_status < 500 else "server_error")
    return {"error": {"message": _message(error), "type": kind, "param": error.param, "code": code}}


def error_response(error: GreenroomError, path: str, status: int | None = None) -> JSONResponse:
    body = openai_error(error) if is_inference(path) else {"error": {"code": error.code, "message": _message(error)}}
    headers = {"Retry-After": str(RETRY_SECONDS)} if isinstance(error, BusyError) else None
    return JSONResponse(body, status or error.http_status, headers)
