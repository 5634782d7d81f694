"""One engine behind every protocol: takes a route and a body, and writes the answer.

HTTP and batch files share it, so it knows nothing of sockets.
"""

import asyncio
import logging
import uuid
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, aclosing, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from engine.api.call import Call, answer_line, header_list
from engine.api.capacity import Capacity, Room
from engine.api.endpoints import ENDPOINTS
from engine.api.errors import ApiError, as_api_error, internal_error, unknown_model
from engine.api.limits import HUGE_BODY_BYTES
from engine.api.metrics import Metrics
from engine.api.openai.models import ServedAdapter, model_card
from engine.api.openai.parsing import parse
from engine.api.openai.schemas import Body, Generation, Sampling
from engine.api.openai.translator import Translator
from engine.api.pooling.schemas import Pooled
from engine.api.reply import Reply
from engine.api.tenants import Tenant
from engine.errors import AbortedError, EngineError, RequestError, StartupError
from engine.frontend.async_engine import AsyncEngine
from engine.frontend.journal import Journal
from engine.models.checkpoint.source import pinned_name
from engine.protocol.commands import Command
from engine.protocol.messages import DEFAULT_TENANT, Delta, Request

if TYPE_CHECKING:
    from engine.api.traces import Traces

T = TypeVar("T")
log = logging.getLogger("quire.api")

# Work below these sizes takes under a millisecond, and stays on the event loop.
_SMALL_BODY = 2048
_SMALL_REPLY = 512
# Work above this takes many times its size in memory, so it is done one at a time.
_HUGE_REPLY = 2**18
_BATCH_PRIORITY = 2**32  # Behind every priority that a body can ask for.
_MOST_NAMES_LOGGED = 1000


class Service:
    def __init__(
        self,
        engine: AsyncEngine,
        *,
        max_queued_requests: int = 4096,
        traces_endpoint: str | None = None,
    ) -> None:
        if max_queued_requests < 0:
            raise StartupError(f"max_queued_requests can't be negative; got {max_queued_requests}")
        self.engine = engine
        self.metrics = Metrics(engine.config.name, lambda: engine.stats)
        self.in_flight = 0
        self._traces: Traces | None = None
        if traces_endpoint:
            from engine.api import traces  # OpenTelemetry takes a while to import.

            self._traces = traces.Traces(traces_endpoint, engine.config.name)
        self._capacity = Capacity(engine.limits.max_num_seqs + max_queued_requests)
        self._room = Room()
        self._reading_huge_body = asyncio.Lock()
        self._translator = Translator(engine.config, engine.intake)
        self._cards = [
            model_card(name, engine.intake.max_model_len) for name in engine.config.names
        ]
        self._names_logged: set[str] = set()
        # Apart, so that slow grammars and huge bodies can't take every thread from plain requests.
        self._quick = ThreadPoolExecutor(8, "quire-quick")
        self._slow = ThreadPoolExecutor(8, "quire-slow")
        self._huge_replies = ThreadPoolExecutor(1, "quire-huge")

    @property
    def adapters(self) -> list[ServedAdapter]:
        return ServedAdapter.all_of(list(self.engine.adapters.values()), self.engine.config)

    async def cards(self) -> list[dict[str, Any]]:
        """The entries in /v1/models: one for each of the model's names, and for each adapter."""
        length = self.engine.intake.max_model_len
        return self._cards + [model_card(each.name, length, each.parent) for each in self.adapters]

    def checkpoints(self) -> dict[str, str]:
        """What each name stands for, the model's first name first."""
        config = self.engine.intake.info.config
        base = pinned_name(config)
        adapted = {adapter.name: adapter.checkpoint(base) for adapter in self.adapters}
        return dict.fromkeys(config.names, base) | adapted

    def check_ready(self) -> None:
        self._check_health()
        if not self.engine.ready:
            raise ApiError(503, "the engine's workers don't answer", code="engine_unavailable")

    async def answer(
        self, url: str, body: bytes, tenant: str = DEFAULT_TENANT
    ) -> tuple[int, bytes]:
        return await answer_line(self.run, url, body, Tenant(tenant))

    async def run(self, call: Call) -> bytes:
        """A `Run`."""
        self.in_flight += 1
        try:
            self._check_health()
            with self._holding(call, requests=1, bytes=len(call.data)):
                result = await self._answer(call)
            call.tally.outcome = "ok"
            return result
        except Exception as cause:
            # Kept in a variable, the error would hold this frame, and the body, in a cycle.
            raise self._failure(call, cause) from None
        finally:
            self.in_flight -= 1
            self.metrics.count(call)
            if self._traces:
                self._traces.record(call)

    async def control(self, model: str | None, command: Command) -> Any:
        self._check_model(model)
        return await self.engine.control(command)

    async def close(self) -> None:
        """Ends the requests that still run with an error."""
        await self.engine.close()
        if self._traces:
            await asyncio.to_thread(self._traces.close)

    def _check_health(self) -> None:
        if not self.engine.healthy:
            raise ApiError(503, "the engine has stopped", code="engine_unavailable")

    def _check_model(self, name: str | None, adapters: Collection[str] = ()) -> None:
        names = self.engine.config.names
        if name and name not in names and name not in adapters:
            raise unknown_model(name, [*names, *adapters])

    async def _answer(self, call: Call) -> bytes:
        if call.url not in ENDPOINTS:
            raise ApiError(404, f"there is no route {call.url!r:.100}")
        async with self._reading_huge_body if len(call.data) > HUGE_BODY_BYTES else nullcontext():
            reply = await self._read(call)
        if not isinstance(reply, Reply):
            return reply
        sender: Any = {"tenant": call.tenant.name, "call": uuid.uuid4().hex}
        sender["label"] = call.label or call.id
        sender["adapter"] = call.adapter
        reply.requests = [replace(request, **sender) for request in reply.requests]
        call.tally.prompt_tokens = reply.prompt_tokens
        call.tally.unenforced = header_list(reply.unenforced, safe="/: ")
        with self._holding(call, sequences=reply.sequences):
            async with self._room.taking(reply.footprint):
                result = await (self._stream if reply.stream else self._collect)(call, reply)
        if not call.moves:  # Its times are those of two machines.
            call.first_token_time = reply.first_token_time
            self.metrics.observe(call, tokens=reply.completion_tokens / reply.sequences)
        return result

    async def _read(self, call: Call) -> Reply | bytes:
        """What the engine is to generate, or the whole answer if that needs no engine."""
        endpoint = ENDPOINTS[call.url]
        size = len(call.data)
        pool = self._slow if size > HUGE_BODY_BYTES else self._quick if size > _SMALL_BODY else None
        body = await _run(pool, parse, call.data, endpoint.body)
        call.data = b""  # A queued request shouldn't hold its body twice.
        self._note_unknown_fields(call, body)
        self._check_model(body.model, self.engine.adapters)
        call.adapter = body.model if body.model in self.engine.adapters else None
        if isinstance(body, Generation):
            call.label = body.request_id
        if isinstance(body, Sampling | Pooled):
            _settle_priority(body, call)
        if body.needs_grammar:
            pool = self._slow
        elif endpoint.renders:
            pool = pool or self._quick
        translator = self._translator.named(call.adapter) if call.adapter else self._translator
        return await _run(pool, endpoint.translate, translator, body, call)

    def _holding(self, call: Call, **amounts: int) -> AbstractContextManager[None]:
        """Batch lines don't count: their runner bounds them, and they must not crowd users out."""
        if call.is_line:
            return nullcontext()
        return self._capacity.holding(call.tenant.name, **amounts)

    async def _collect(self, call: Call, reply: Reply) -> bytes:
        async with aclosing(self.engine.generate(reply.requests)) as batches:
            deltas = [delta async for batch in batches for delta in batch]
        if call.is_line and any(delta.finish_reason == "abort" for delta in deltas):
            raise AbortedError  # Its batch runs it again, instead of keeping half an answer.
        body = await _run(self._pool_for(reply, deltas), reply.whole, deltas)
        call.tally.completion_tokens = reply.completion_tokens
        return body

    async def _stream(self, call: Call, reply: Reply) -> bytes:
        assert call.write
        requests = await self._catch_up(reply, call.journal) if call.journal else reply.requests
        call.tally.sent_events = reply.sent_events
        await call.write(b"")
        async with aclosing(self.engine.generate(requests)) as batches:
            async for deltas in batches:
                events = await _run(self._pool_for(reply, deltas), reply.events, deltas)
                call.tally.completion_tokens = reply.completion_tokens
                call.tally.sent_events = reply.sent_events
                if call.journal:
                    call.journal.record(deltas)
                await call.write(events)
        call.tally.completion_tokens = reply.completion_tokens
        return reply.last_events()

    async def _catch_up(self, reply: Reply, journal: Journal) -> Sequence[Request]:
        """Bring a reply to where its stream stands. Returns what is left to generate."""
        reply.reopen(journal.open(reply.opening))
        if journal.delivered:
            await _run(self._quick, reply.events, journal.delivered)
        return journal.remaining()

    def _pool_for(self, reply: Reply, deltas: list[Delta]) -> ThreadPoolExecutor | None:
        weight = reply.weight(deltas)
        if weight > _HUGE_REPLY:
            return self._huge_replies
        return self._quick if weight > _SMALL_REPLY else None

    def _note_unknown_fields(self, call: Call, body: Body) -> None:
        names = [name[:64] for name in body.unknown_fields()[:16]]
        call.tally.unknown_fields = header_list(names)
        for name in names:
            if name not in self._names_logged and len(self._names_logged) < _MOST_NAMES_LOGGED:
                self._names_logged.add(name)
                log.warning("ignoring the unknown request field %a", name)

    def _failure(self, call: Call, cause: Exception) -> ApiError:
        error = self._as_api_error(cause)
        call.tally.outcome = error.outcome
        return error

    def _as_api_error(self, error: Exception) -> ApiError:
        if isinstance(error, ApiError):
            return error
        if isinstance(error, EngineError) and not self.engine.healthy:
            return ApiError(503, str(error))
        if isinstance(error, RequestError | EngineError):
            return as_api_error(error)
        log.error("a request failed", exc_info=error)
        return internal_error()


def _settle_priority(body: Sampling | Pooled, call: Call) -> None:
    asked = body.priority if "priority" in body.model_fields_set else None
    body.priority = call.tenant.priority_for(asked)
    if call.is_line:
        if body.stream:
            raise RequestError("a request in a batch can't be streamed", "stream")
        body.priority += _BATCH_PRIORITY


async def _run(pool: ThreadPoolExecutor | None, work: Callable[..., T], *arguments: Any) -> T:
    if pool is None:
        return work(*arguments)
    return await asyncio.get_running_loop().run_in_executor(pool, work, *arguments)
