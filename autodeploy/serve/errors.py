"""Errors as a client sees them: TensorRT-LLM's flat fields, and OpenAI's `error` object beside them.

Anthropic's routes have that API's own shape.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from autodeploy.errors import AutoDeployError, PromptTooLongError
from autodeploy.serve.json_response import JsonResponse
from autodeploy.serve.request_record import current_request

logger = logging.getLogger(__name__)

_TYPES = {  # By status: TensorRT-LLM's style, and OpenAI's.
    401: ("AuthenticationError", "authentication_error"),
    403: ("PermissionDeniedError", "permission_error"),
    404: ("NotFoundError", "invalid_request_error"),
    429: ("RateLimitError", "rate_limit_error"),
    500: ("InternalServerError", "server_error"),
    503: ("ServiceUnavailableError", "server_error"),
}
ANTHROPIC_PATH = "/v1/messages"
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
_TOO_LONG = "context_length_exceeded"
_NO_FIELDS = ("body", "str", "constrained-str")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """An error to send to the client.

    Args:
        status: Its HTTP status.
        message: The cause and the fix.
        param: The request's field that caused it.
        code: OpenAI's name for the cause, where clients look for one.
    """

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code
        self.headers = dict(_HEADERS.get(status, {}))

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets it travel from the gateway's store to the process of a model."""
        return type(self), (self.status, self.message, self.param, self.code)

    def body(self) -> dict[str, Any]:
        flat_type, openai_type = _TYPES.get(self.status, ("BadRequestError", "invalid_request_error"))
        shared = {"message": self.message, "param": self.param}
        nested = shared | {"type": openai_type, "code": self.code}
        return {"object": "error", **shared, "type": flat_type, "code": self.status, "error": nested}

    def anthropic_body(self) -> dict[str, Any]:
        message = self.message
        if self.code == _TOO_LONG:  # Agents look for these words, and then shorten their history.
            message = f"prompt is too long: {message}"
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        error: dict[str, Any] = {"type": kind, "message": message}
        if self.code:
            error["details"] = {"error_code": self.code}
        return {"type": "error", "error": error, "request_id": None}

    def body_for(self, path: str) -> dict[str, Any]:
        """Returns the error in the shape of the API that a request's path belongs to."""
        return self.anthropic_body() if path.startswith(ANTHROPIC_PATH) else self.body()

    def response(self, path: str) -> JsonResponse:
        return JsonResponse(self.body_for(path), self.status, self.headers)


def as_api_error(error: Exception) -> ApiError:
    """Returns what to tell the client of any exception. An unexpected one is logged, and its text is withheld."""
    result = _translate(error)
    record = current_request.get()
    if record:  # A stream has had its status line already.
        record.status = result.status
    return result


def _translate(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestValidationError | ValidationError):
        return _invalid_body(error.errors())
    if isinstance(error, HTTPException):
        result = ApiError(error.status_code, f"{error.detail.rstrip('.')}.")
        result.headers |= error.headers or {}
        return result
    if isinstance(error, PromptTooLongError):
        # LangChain looks for the code in the exception's text, where OpenAI's client puts only the message.
        return ApiError(400, f"{error} ({_TOO_LONG})", code=_TOO_LONG)
    if isinstance(error, AutoDeployError):
        if isinstance(error, ValueError):
            return ApiError(400, str(error).replace("SamplingParams.", ""))
        logger.warning("A request has failed: %r", str(error))
        return ApiError(500, str(error))
    logger.error("A request has failed.", exc_info=error)
    return ApiError(500, "The server has failed on this request. Its log has the cause.")


def _invalid_body(problems: Sequence[Mapping[str, Any]]) -> ApiError:
    # For a union, pydantic reports a problem with each member. Take the one whose validation got furthest.
    problem = max(problems, key=lambda problem: (len(problem["loc"]), not problem["type"].endswith("_type")))
    # pydantic also puts the names of a union's members in a location, such as "list[int]".
    steps = [str(step)[:80] for step in problem["loc"] if step not in _NO_FIELDS and "[" not in str(step)]
    message = problem["msg"].removeprefix("Value error, ").rstrip(".")
    param = ".".join(steps)
    if param:
        return ApiError(400, f"{param}: {message}.", param)
    if problem["type"] == "value_error":
        return ApiError(400, f"{message}.")
    return ApiError(400, "The body must be a JSON object.")
