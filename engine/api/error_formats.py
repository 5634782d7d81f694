"""How each protocol writes an error: as a body, and as the last event of a stream."""

from typing import Any

import msgspec

from engine.api.errors import ApiError
from engine.api.reply import named_event

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ErrorFormat:
    """OpenAI's first, which the other routes share."""

    id_headers: tuple[bytes, ...] = (b"x-request-id",)

    def body(self, error: ApiError) -> bytes:
        return error.body

    def event(self, error: ApiError, sent_events: int) -> bytes:
        return b"data: " + error.body + b"\n\n"


class _Responses(ErrorFormat):
    def event(self, error: ApiError, sent_events: int) -> bytes:
        """The SDK's type has the fields at the top, and the SDK raises if they are in `error`."""
        fields = error.fields | {"sequence_number": sent_events, "error": error.fields}
        return named_event(fields | {"type": "error"})


class _Anthropic(ErrorFormat):
    id_headers = (b"x-request-id", b"request-id")

    def body(self, error: ApiError) -> bytes:
        return msgspec.json.encode(self._fields(error))

    def event(self, error: ApiError, sent_events: int) -> bytes:
        return named_event(self._fields(error))

    def _fields(self, error: ApiError) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
        details = {"details": {"error_code": error.code}} if error.code else {}
        return {
            "type": "error",
            "error": {"type": kind, "message": error.fields["message"], **details},
        }


_BY_PREFIX = (("/v1/messages", _Anthropic()), ("/v1/responses", _Responses()), ("", ErrorFormat()))


def error_format(path: str) -> ErrorFormat:
    return next(form for prefix, form in _BY_PREFIX if path.startswith(prefix))
