"""Runs one call over one HTTP connection, and aborts it when the client leaves."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine.api.call import Call, Run
from engine.api.error_formats import error_format
from engine.api.errors import ApiError
from engine.api.http.gate import credentials, public_path, read_body

_JSON = {"Content-Type": "application/json"}
_EVENTS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx holds tokens back.
}


async def exchange(run: Run, request: Request) -> Response:
    """The body is parsed by `run`: within limits, and off the event loop if it is large."""
    call = Call(
        public_path(request.scope),
        await read_body(request),
        request.state.id,
        request.state.tenant,
        credentials=credentials(request.scope),
        traceparent=request.headers.get("traceparent", ""),
    )
    return _Exchange(run, call)


class _Exchange(Response):
    """A response that does its work while it is being sent, so it can watch the connection."""

    def __init__(self, run: Run, call: Call) -> None:
        super().__init__()
        self._run = run
        self._call = call

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._respond(send))
        watch = asyncio.create_task(_cancel_on_disconnect(receive, work))
        try:
            await work  # Cancelling this task cancels that one too.
        except asyncio.CancelledError:
            if not watch.done():
                raise
        finally:
            watch.cancel()
            scope["state"]["note"] = self._note()

    async def _respond(self, send: Send) -> None:
        is_open = False

        async def write(events: bytes) -> None:
            nonlocal is_open
            if not is_open:
                is_open = True
                await self._start(send, 200, _EVENTS)
            if events:
                await send({"type": "http.response.body", "body": events, "more_body": True})

        self._call.write = write
        status = 200
        headers = _JSON
        try:
            body = await self._run(self._call)
        except ApiError as error:
            # No [DONE] follows an error: a cut stream must not look finished.
            form = error_format(self._call.url)
            sent = self._call.tally.sent_events
            body = form.event(error, sent) if is_open else form.body(error)
            status = error.status
            headers = _JSON | error.headers
        finally:
            self._call.write = None  # Breaks a cycle that would keep the reply until a collection.
        if not is_open:
            await self._start(send, status, headers | {"Content-Length": str(len(body))})
        await send({"type": "http.response.body", "body": body})

    async def _start(self, send: Send, status: int, headers: dict[str, str]) -> None:
        tally = self._call.tally
        notes = {
            "X-Quire-Unknown-Fields": tally.unknown_fields,
            "X-Quire-Unenforced": tally.unenforced,
        }
        headers = headers | {name: value for name, value in notes.items() if value}
        raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": status, "headers": raw})

    def _note(self) -> str:
        tally = self._call.tally
        note = f" outcome={tally.outcome}"
        if tally.prompt_tokens is not None:
            note += f" prompt_tokens={tally.prompt_tokens}"
            note += f" completion_tokens={tally.completion_tokens}"
        if self._call.moves:
            note += f" moves={self._call.moves}"
        return note


async def _cancel_on_disconnect(receive: Receive, work: asyncio.Task[None]) -> None:
    try:
        while (await receive())["type"] != "http.disconnect":
            pass
    finally:
        work.cancel()
