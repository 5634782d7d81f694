"""OpenAI's /v1/files and /v1/batches."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from pydantic import ConfigDict, Field
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.responses import FileResponse

from engine.api.batches.disk import is_disk_full
from engine.api.batches.pins import Aliases, Served
from engine.api.batches.queue import BatchQueue, TenantAnswer
from engine.api.batches.store import BatchFolder, BatchStore, Record
from engine.api.endpoints import BATCH_URLS
from engine.api.errors import ApiError
from engine.api.http.gate import limited
from engine.api.limits import MAX_UPLOAD_BYTES
from engine.api.openai.parsing import parse
from engine.api.openai.schemas import Fields
from engine.protocol.messages import DEFAULT_TENANT

_Key = Annotated[str, Field(max_length=64)]
_Value = Annotated[str, Field(max_length=512)]
_UPLOAD = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {"file": {"type": "string", "format": "binary"}, "purpose": {"const": "batch"}},
}


class NewBatch(Fields):
    model_config = ConfigDict(extra="forbid")

    input_file_id: str
    endpoint: Literal[BATCH_URLS]  # type: ignore[valid-type]
    completion_window: _Key = "24h"  # Kept and shown; a batch never expires.
    metadata: dict[_Key, _Value] | None = Field(None, max_length=16)


def batches_router(
    folder: Path,
    answer: TenantAnswer,
    served: Served,
    concurrency: int = 512,
    aliases: Aliases = tuple,
) -> APIRouter:
    """The routes, kept in `folder`. Unfinished batches run for as long as the application does."""
    stores = BatchFolder(folder)
    queue = BatchQueue(stores, answer, served, concurrency, aliases)

    def store_of(request: Request) -> BatchStore:
        return stores.store(_tenant(request))

    @asynccontextmanager
    async def lifespan(_: Any) -> AsyncIterator[None]:
        async with queue.running():
            yield

    router = APIRouter(prefix="/v1", lifespan=lifespan)

    @router.post("/files", openapi_extra=_takes("multipart/form-data", _UPLOAD))
    async def upload_file(request: Request) -> Record:
        with _needing_room():
            return await _upload(request, store_of(request))

    # Plain functions run in FastAPI's threads, where the disk delays no stream.
    @router.get("/files")
    def list_files(
        request: Request,
        after: str = "",
        limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
        order: Literal["asc", "desc"] = "desc",
        purpose: str = "",
    ) -> Record:
        files = store_of(request).files
        return _page(files.ids(), files.read, after, limit, order, purpose)

    @router.get("/files/{id}")
    def retrieve_file(request: Request, id: str) -> Record:
        return store_of(request).files.read(id)

    @router.get("/files/{id}/content", response_class=FileResponse)
    def download_file(request: Request, id: str) -> FileResponse:
        files = store_of(request).files
        files.read(id)
        return FileResponse(files.path(id, "content"), media_type="application/octet-stream")

    @router.delete("/files/{id}")
    def delete_file(request: Request, id: str) -> Record:
        store_of(request).delete_file(id)
        return {"id": id, "object": "file", "deleted": True}

    @router.post("/batches", openapi_extra=_takes("application/json", NewBatch.model_json_schema()))
    async def create_batch(request: Request) -> Record:
        fields = parse(await limited(request, 2**20).body(), NewBatch).model_dump()
        with _needing_room():
            return await queue.create(_tenant(request), fields)

    @router.get("/batches")
    def list_batches(
        request: Request, after: str = "", limit: Annotated[int, Query(ge=1, le=100)] = 20
    ) -> Record:
        read = partial(queue.read, _tenant(request))
        return _page(store_of(request).batches.ids(), read, after, limit)

    @router.get("/batches/{id}")
    def retrieve_batch(request: Request, id: str) -> Record:
        return queue.read(_tenant(request), id)

    @router.post("/batches/{id}/cancel")
    async def cancel_batch(request: Request, id: str) -> Record:
        with _needing_room():
            return await queue.cancel(_tenant(request), id)

    return router


def _tenant(request: Request) -> str:
    tenant = getattr(request.state, "tenant", None)
    return tenant.name if tenant else DEFAULT_TENANT


async def _upload(request: Request, store: BatchStore) -> Record:
    async with limited(request, MAX_UPLOAD_BYTES).form(max_files=1, max_fields=8) as form:
        file = form.get("file")
        if not isinstance(file, UploadFile):
            raise ApiError(400, "send a multipart form with a file named 'file'", "file")
        if form.get("purpose") != "batch":
            raise ApiError(400, "purpose must be 'batch'", "purpose")
        if others := sorted(form.keys() - {"file", "purpose"}):
            raise ApiError(400, f"{others[0]:.64} is not supported; leave it out")
        content = iter(lambda: file.file.read(2**20), b"")
        id = await run_in_threadpool(store.files.new_id)
        return await run_in_threadpool(store.add_file, id, file.filename or "", "batch", content)


@contextmanager
def _needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise
        message = "the server's disk is full; delete files, or try again later"
        raise ApiError(503, message, code="disk_full") from None


def _takes(media_type: str, schema: Record) -> Record:
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}


def _page(
    ids: list[str],
    read: Callable[[str], Record],
    after: str,
    limit: int,
    order: str = "desc",
    purpose: str = "",
) -> Record:
    if order == "desc":
        ids = [id for id in reversed(ids) if not after or id < after]
    else:
        ids = [id for id in ids if id > after]
    found: list[Record] = []
    for id in ids:
        with suppress(ApiError):  # Deleted since it was listed.
            record = read(id)
            if not purpose or record["purpose"] == purpose:
                found.append(record)
        if len(found) > limit:
            break
    data = found[:limit]
    return {
        "object": "list",
        "data": data,
        "first_id": data[0]["id"] if data else None,
        "last_id": data[-1]["id"] if data else None,
        "has_more": len(found) > limit,
    }
