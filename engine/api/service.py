"""One engine behind the OpenAI protocol: takes a route and a body, and writes the answer.

HTTP and batch files share it, so it knows nothing of sockets.
"""

import asyncio
import logging
import time
import uuid
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, aclosing, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

from engine.api.capacity import Capacity
from engine.api.errors import RETRY_STATUSES, ApiError, internal_error, unknown_model
from engine.api.metrics import Metrics
from engine.api.openai.models import model_card
from engine.api.openai.parsing import parse
from engine.api.openai.replies import Reply
from engine.api.openai.schemas import Body, Chat, Completion, Detokenize, Generation, Tokenize
from engine.api.openai.translator import Translator, blaming
from engine.errors import EngineError, GrammarError, RequestError, StartupError
from engine.frontend.async_engine import AsyncEngine

T = TypeVar("T")
log = logging.getLogger("quire.api")

ROUTES: dict[str, type[Body]] = {
    "/v1/completions": Completion,
    "/v1/chat/completions": Chat,
    "/tokenize": Tokenize,
    "/detokenize": Detokenize,
}
# Work below these sizes takes under a millisecond, and stays on the event loop.
_SMALL_BODY = 2048
_SMALL_REPLY = 512
_BATCH_PRIORITY = 2**32  # Behind every priority that a body can ask for.
_MOST_NAMES_LOGGED = 1000


@dataclass
class Call:
    """One request. `Service.run` fills in the fields after `write`."""

    url: str
    data: bytes
    id: str
    write: Callable[[bytes], Awaitable[None]] | None = None  # Takes events; None for a batch line.
    unknown_fields: list[str] = field(default_factory=list)
    reply: Reply | None = None
    outcome: str = "aborted"
    arrival: float = field(default_factory=time.monotonic)


class Service:
    def __init__(self, engine: AsyncEngine, *, max_queued_requests: int = 4096) -> None:
        if max_queued_requests < 0:
            raise StartupError(f"max_queued_requests can't be negative; got {max_queued_requests}")
        self.engine = engine
        self.metrics = Metrics(engine.config.name, lambda: engine.stats)
        self.in_flight = 0
        self._capacity = Capacity(engine.limits.max_num_seqs + max_queued_requests)
        self._translator = Translator(engine.config, engine.intake)
        self._card = model_card(engine.config.name, engine.intake.max_model_len)
        self._names_logged: set[str] = set()
        # Apart, so that slow grammars and huge bodies can't take every thread from plain requests.
        self._quick = ThreadPoolExecutor(8, "quire-quick")
        self._slow = ThreadPoolExecutor(8, "quire-slow")

    def card(self) -> dict[str, Any]:
        """The model's entry in /v1/models."""
        return self._card

    def check_health(self) -> None:
        if not self.engine.healthy:
            raise ApiError(503, "the engine has stopped", code="engine_unavailable")

    async def answer(self, url: str, body: bytes, tenant: str = "") -> tuple[int, bytes]:
        """Answers one line of a batch, behind interactive requests, with a status and a body."""
        try:
            return 200, await self.run(Call(url, body, uuid.uuid4().hex))
        except ApiError as error:
            return error.status, error.body

    async def run(self, call: Call) -> bytes:
        """Returns the body, or a stream's last events. Raises ApiError; cancelling aborts.

        A stream opens with an empty `write`, once nothing can be refused any more.
        """
        self.in_flight += 1
        try:
            self.check_health()
            with self._holding(call, requests=1, bytes=len(call.data)):
                result = await self._answer(call)
            call.outcome = "ok"
            return result
        except Exception as cause:
            # Kept in a variable, the error would hold this frame, and the body, in a cycle.
            raise self._failure(call, cause) from None
        finally:
            self.in_flight -= 1
            self.metrics.requests.labels(call.outcome).inc()

    async def _answer(self, call: Call) -> bytes:
        if call.url not in ROUTES:
            raise ApiError(404, f"there is no route {call.url!r:.100}")
        is_huge = len(call.data) > 256 * _SMALL_BODY
        pool = self._slow if is_huge else self._quick if len(call.data) > _SMALL_BODY else None
        body = await _run(pool, parse, call.data, ROUTES[call.url])
        call.data = b""  # A queued request shouldn't hold its body twice.
        self._note_unknown_fields(call, body)
        if body.model and body.model != self.engine.config.name:
            raise unknown_model(body.model, [self.engine.config.name])
        if isinstance(body, Tokenize):
            return await _run(pool or self._quick, self._translator.tokenize, body)
        if isinstance(body, Detokenize):
            return await _run(pool, self._translator.detokenize, body)
        assert isinstance(body, Generation)
        if call.write is None:
            if body.stream:
                raise RequestError("a request in a batch can't be streamed", "stream")
            body.priority += _BATCH_PRIORITY
        if body.constraint_fields or getattr(body, "tools", None):
            pool = self._slow
        if isinstance(body, Chat):  # A template's cost can't be told from the body.
            translate: Any = self._translator.chat
            pool = pool or self._quick
        else:
            translate = self._translator.completion
        with blaming(body):
            reply = call.reply = await _run(pool, translate, body, body.request_id or call.id)
        with self._holding(call, sequences=reply.sequences):
            result = await (self._stream(call, reply) if reply.stream else self._collect(reply))
        tokens = reply.completion_tokens / reply.sequences
        self.metrics.observe(call.arrival, reply.first_token_time, time.monotonic(), tokens)
        return result

    def _holding(self, call: Call, **amounts: int) -> AbstractContextManager[None]:
        """Batch lines don't count: their runner bounds them, and they must not crowd users out."""
        return self._capacity.holding(**amounts) if call.write else nullcontext()

    async def _collect(self, reply: Reply) -> bytes:
        async with aclosing(self.engine.generate(reply.requests)) as batches:
            deltas = [delta async for batch in batches for delta in batch]
        pool = self._quick if reply.weight(deltas) > _SMALL_REPLY else None
        return await _run(pool, reply.whole, deltas)

    async def _stream(self, call: Call, reply: Reply) -> bytes:
        assert call.write
        await call.write(b"")
        async with aclosing(self.engine.generate(reply.requests)) as batches:
            async for deltas in batches:
                if reply.weight(deltas) > _SMALL_REPLY:
                    await call.write(await _run(self._quick, reply.events, deltas))
                elif events := reply.events(deltas):
                    await call.write(events)
        return reply.last_events()

    def _note_unknown_fields(self, call: Call, body: Body) -> None:
        call.unknown_fields = [name[:64] for name in body.unknown_fields()[:16]]
        for name in call.unknown_fields:
            if name not in self._names_logged and len(self._names_logged) < _MOST_NAMES_LOGGED:
                self._names_logged.add(name)
                log.warning("ignoring the unknown request field %a", name)

    def _failure(self, call: Call, cause: Exception) -> ApiError:
        error = self._as_api_error(cause)
        usual = "refused" if error.status < 500 else "error"
        call.outcome = "overloaded" if error.status in RETRY_STATUSES else usual
        return error

    def _as_api_error(self, error: Exception) -> ApiError:
        if isinstance(error, ApiError):
            return error
        if isinstance(error, RequestError):
            return ApiError(400, str(error), error.param)
        if isinstance(error, GrammarError):  # Clients would retry a 500.
            return ApiError(400, str(error), code="grammar_failed")
        if isinstance(error, EngineError):
            return ApiError(500 if self.engine.healthy else 503, str(error))
        log.error("a request failed", exc_info=error)
        return internal_error()


async def _run(pool: ThreadPoolExecutor | None, work: Callable[..., T], *arguments: Any) -> T:
    if pool is None:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(pool, work, *arguments)
