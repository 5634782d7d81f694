"""Gets one line of a batch its answer, trying again while the engine is down or full."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import chain, repeat

import msgspec

from engine.api.batches.errors import BatchError, UnavailableError
from engine.api.batches.input import InputLine
from engine.api.errors import RETRY_STATUSES

Answer = Callable[[str, bytes], Awaitable[tuple[int, bytes]]]  # (url, body) to (status, body).
_RETRY_SECONDS = (0.25, 0.5, 1, 2, 4, 8, 15, 30)
_PATIENT_SECONDS = (0.25, 0.5, 1, 2, 4, 8)  # The last is repeated without end.


async def answered(answer: Answer, line: InputLine, patient: bool) -> tuple[int | None, bytes]:
    if line.fault:
        return None, b""
    pauses = chain(_PATIENT_SECONDS, repeat(_PATIENT_SECONDS[-1])) if patient else _RETRY_SECONDS
    for pause in chain([0], pauses):
        if pause:
            await asyncio.sleep(pause)
        try:
            status, body = await answer(line.url, line.body)
        except BatchError:
            raise
        except Exception as error:  # A replica that died, which says nothing about the request.
            cause = repr(error)
            continue
        if status not in RETRY_STATUSES:
            return status, body
        cause = error_cause(status, body)[1]
    raise UnavailableError(
        f"line {line.number} got no answer ({cause:.200}); run the same command to go on"
    )


def error_cause(status: int, body: bytes) -> tuple[str, str]:
    """The code and the message of an error body."""
    try:
        error = msgspec.json.decode(body)["error"]
        return error["code"] or error["type"], error["message"]
    except (ValueError, LookupError, TypeError):
        return "server_error", f"status {status}"
