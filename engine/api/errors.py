"""Errors in OpenAI's shape."""

from collections.abc import Sequence

import msgspec

from engine.errors import (
    AbortedError,
    ContextError,
    CrashError,
    EngineError,
    GrammarError,
    IncompleteWeightsError,
    RequestError,
    UnknownAdapterError,
)

CRASHED_WORKERS = "request_crashed_workers"
WEIGHTS_INCOMPLETE = "weights_incomplete"
RETRY_STATUSES = (429, 503)  # The same request may work later.
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class ApiError(Exception):
    """A refusal or a failure, with its HTTP status."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        retry_after: int = 1,
    ) -> None:
        super().__init__(status, message, param, code)  # So that it pickles.
        self.status = status
        self.message = message
        self.param = param
        self.code = code
        self.retry_after = retry_after  # In seconds.

    def __str__(self) -> str:
        return self.message

    @property
    def body(self) -> bytes:
        return msgspec.json.encode({"error": self.fields})

    @property
    def fields(self) -> dict[str, str | None]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "message": self.message.encode(errors="replace").decode(),
            "type": _TYPES.get(self.status, usual),
            "param": self.param,
            "code": self.code,
        }

    @property
    def outcome(self) -> str:
        """Its word in the metrics and the log."""
        if self.status in RETRY_STATUSES:
            return "overloaded"
        return "refused" if self.status < 500 else "error"

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": str(self.retry_after)} if self.status in RETRY_STATUSES else {}


def unknown_model(name: str, served: Sequence[str]) -> ApiError:
    message = f"the model {name!r:.200} is not served here; use {' or '.join(map(repr, served))}"
    return ApiError(404, message, "model", "model_not_found")


def as_api_error(error: RequestError | EngineError) -> ApiError:
    """Clients retry a 500, so a failure that the request itself causes is a 400."""
    if isinstance(error, ContextError):
        return ApiError(400, str(error), error.param, "context_length_exceeded")
    if isinstance(error, RequestError):
        return ApiError(400, str(error), error.param)
    if isinstance(error, GrammarError):
        return ApiError(400, str(error), code="grammar_failed")
    if isinstance(error, CrashError):
        return ApiError(400, str(error), code=CRASHED_WORKERS)
    if isinstance(error, IncompleteWeightsError):
        return ApiError(503, str(error), code=WEIGHTS_INCOMPLETE)
    if isinstance(error, UnknownAdapterError):
        return ApiError(404, str(error), "model", "model_not_found")
    if isinstance(error, AbortedError):
        return ApiError(503, str(error), code="request_aborted")
    return ApiError(500, str(error))


def internal_error() -> ApiError:
    return ApiError(500, "the server failed on this request; its log has the details")
