"""Gives any `Run` a memory of responses, and has the routes that read and delete them.

It stands where requests come in: in the gateway, or in a server that has none.
"""

import asyncio
import hashlib
import logging
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import msgspec
from fastapi import APIRouter, Request, Response

from engine.api.batches.disk import is_disk_full
from engine.api.call import Call, Run
from engine.api.errors import ApiError
from engine.api.http.gate import credentials
from engine.api.limits import HUGE_BODY_BYTES
from engine.api.responses.history import expand
from engine.api.responses.schemas import CREATE, INPUT_TOKENS
from engine.api.responses.store import Record, ResponseStore

T = TypeVar("T")
log = logging.getLogger("quire.api")

_SWEEP_SECONDS = 600


class _Identified(msgspec.Struct):
    id: str


class _LastEvent(msgspec.Struct):
    response: msgspec.Raw


class ResponseMemory:
    def __init__(self, store: ResponseStore | None, run: Run) -> None:
        self._store = store
        self._run = run
        self._disk = ThreadPoolExecutor(8, "quire-responses")
        self._reading_huge_body = asyncio.Lock()

    async def run(self, call: Call) -> bytes:
        """A `Run`. A response is stored before its client learns that it has ended."""
        store = self._store
        if store is None or not store.retention.size or call.url not in (CREATE, INPUT_TOKENS):
            return await self._run(call)
        call.has_store = True
        tenant = call.tenant.name
        key = _digest(call.credentials or ())
        try:
            async with (
                self._reading_huge_body if len(call.data) > HUGE_BODY_BYTES else nullcontext()
            ):
                find = partial(self._find, tenant, key)
                call.data, items = await self._on_disk(expand, call.data, find)
            result = await self._run(call)
            if items is not None and call.url == CREATE:
                lock = key if call.tally.needed_key else None
                await self._on_disk(_save, store, tenant, items, result, lock)
            return result
        except ApiError as error:
            call.tally.outcome = error.outcome
            raise

    def router(self) -> APIRouter:
        @asynccontextmanager
        async def lifespan(_: Any) -> AsyncIterator[None]:
            sweeping = asyncio.create_task(self._keep_sweeping())
            try:
                yield
            finally:
                sweeping.cancel()

        router = APIRouter(prefix=CREATE, lifespan=lifespan)

        @router.get("/{id}", response_class=Response)
        async def retrieve_response(request: Request, id: str, stream: bool = False) -> Response:
            if stream:
                raise ApiError(400, "a stored response can't be streamed again", "stream")
            record = await self._own(request, id)
            return Response(bytes(record.response), media_type="application/json")

        @router.delete("/{id}")
        async def delete_response(request: Request, id: str) -> dict[str, Any]:
            await self._own(request, id)
            assert self._store
            await self._on_disk(self._store.delete, request.state.tenant.name, id)
            return {"id": id, "object": "response", "deleted": True}

        return router

    async def _own(self, request: Request, id: str) -> Record:
        key = _digest(credentials(request.scope))
        record = await self._on_disk(self._find, request.state.tenant.name, key, id)
        if record is None:
            raise ApiError(404, f"the response {id!r:.80} is not stored for this key")
        return record

    def _find(self, tenant: str, key: str, id: str) -> Record | None:
        record = self._store.read(tenant, id) if self._store else None
        return record if record and record.key in (None, key) else None

    async def _keep_sweeping(self) -> None:
        while self._store:
            with suppress(ApiError):
                await self._on_disk(self._store.sweep)
            await asyncio.sleep(_SWEEP_SECONDS)

    async def _on_disk(self, work: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._disk, work, *arguments)
        except OSError as error:
            log.error("The store of responses failed: %s", error)
            message = f"the store of responses failed ({error.strerror}); send store as false"
            status = 503 if is_disk_full(error) else 500  # A batch waits for room.
            raise ApiError(status, message, "store", "store_failed") from None


def _save(
    store: ResponseStore, tenant: str, items: list[msgspec.Raw], result: bytes, key: str | None
) -> None:
    """`result` is a response, or the last event of its stream."""
    response = msgspec.Raw(result)
    if result.startswith(b"event:"):
        response = msgspec.json.decode(result.partition(b"data: ")[2], type=_LastEvent).response
    id = msgspec.json.decode(response, type=_Identified).id
    store.write(tenant, id, Record(items, response, key))


def _digest(given: tuple[bytes, ...]) -> str:
    return hashlib.sha256(b"\n".join(given)).hexdigest()
