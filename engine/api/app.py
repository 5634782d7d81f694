"""The FastAPI application: its routes, its error handlers and its OpenAPI document."""

from collections.abc import Awaitable, Callable, Sequence
from http import HTTPMethod
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Match

from engine.api.admin.routes import ADMIN_PATHS, Control, admin_router
from engine.api.batches.routes import batches_router
from engine.api.call import Call, Run, answer_line
from engine.api.drain import Drain
from engine.api.endpoints import ENDPOINTS
from engine.api.errors import ApiError
from engine.api.http.exchange import exchange
from engine.api.http.gate import Gate, error_response, public_path
from engine.api.metrics import CONTENT_TYPE, render_metrics
from engine.api.openai.models import models_router
from engine.api.responses.memory import ResponseMemory
from engine.api.responses.store import ResponseStore, Retention
from engine.api.service import Service
from engine.api.tenants import NO_KEYS, Keys
from engine.errors import RequestError
from engine.protocol.messages import DEFAULT_TENANT

_SCHEMAS = "#/components/schemas/"
_ERROR = {
    "description": "An error.",
    "content": {"application/json": {"schema": {"type": "object", "required": ["error"]}}},
}


def bare_app(
    keys: Keys = NO_KEYS, drain: Drain | None = None, allowed_origins: Sequence[str] = ()
) -> FastAPI:
    """An application with the gate, the errors and /version, and no other route yet."""
    # The documentation pages would load scripts from another host.
    app = FastAPI(
        title="Quire",
        docs_url=None,
        redoc_url=None,
        responses={"4XX": _ERROR, "5XX": _ERROR},
        # Behind Serve's router, the root path is internal, and no client should be sent there.
        root_path_in_servers=False,
        redirect_slashes=False,
    )
    exempt = ADMIN_PATHS if keys.admin else ()
    app.add_middleware(Gate, keys=keys, drain=drain or Drain(), exempt=exempt)
    if allowed_origins:  # Outside the gate: a browser asks without the key, and reads refusals.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    for kind in (ApiError, RequestError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _answer_error)

    @app.get("/version")
    async def quire_version() -> dict[str, str]:
        return {"version": version("quire")}

    return app


def build_app(
    service: Service,
    *,
    keys: Keys = NO_KEYS,
    batch_dir: Path | None = None,
    drain: Drain | None = None,
    allowed_origins: Sequence[str] = (),
    retention: Retention = Retention(),
    control: Control | None = None,
) -> FastAPI:
    """Every route of one engine. With `batch_dir`, also files, batches and stored responses.

    The admin's commands go to `control`, if the engine is one of several.
    """
    drain = drain or Drain()
    app = bare_app(keys, drain, allowed_origins)
    memory = ResponseMemory(ResponseStore(batch_dir, retention) if batch_dir else None, service.run)
    add_model_routes(app, memory)
    app.include_router(models_router(service.cards))
    if keys.admin:
        app.include_router(admin_router(keys.admin, control or service.control))
    if batch_dir is not None:
        served = service.checkpoints
        concurrency = 2 * service.engine.limits.max_num_seqs
        answer = line_answerer(memory.run, keys, drain)
        batches = batches_router(batch_dir, answer, served, concurrency, lambda: [*served()][1:])
        app.include_router(batches)

    @app.api_route("/health", methods=["HEAD"], include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, str]:
        service.check_ready()
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(render_metrics({"": service.metrics.snapshot()}), media_type=CONTENT_TYPE)

    return app


def add_model_routes(app: FastAPI, memory: ResponseMemory) -> None:
    """The routes that a model answers. They parse nothing, so their schemas are added here."""

    async def route(request: Request) -> Response:
        return await exchange(memory.run, request)

    app.include_router(memory.router())
    for url, endpoint in ENDPOINTS.items():
        kind = endpoint.body
        content = {"application/json": {"schema": {"$ref": _SCHEMAS + kind.__name__}}}
        extra: dict[str, Any] = {"requestBody": {"required": True, "content": content}}
        if "stream" in kind.model_fields:
            extra["responses"] = {"200": {"content": {"text/event-stream": {}}}}
        app.add_api_route(url, route, methods=["POST"], name=kind.__name__, openapi_extra=extra)

    describe_routes = app.openapi

    def openapi() -> dict[str, Any]:
        bodies: Any = [(each.body, "validation") for each in ENDPOINTS.values()]
        schemas = models_json_schema(bodies, ref_template=_SCHEMAS + "{model}")[1]["$defs"]
        document = describe_routes()
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
        return document

    app.openapi = openapi  # type: ignore[method-assign]


def line_answerer(
    run: Run, keys: Keys, drain: Drain
) -> Callable[..., Awaitable[tuple[int, bytes]]]:
    """Answers the lines of stored batches. One that a drain refuses keeps its place."""

    async def admit(call: Call) -> bytes:
        with drain.admitting():
            return await run(call)

    async def answer(url: str, body: bytes, tenant: str = DEFAULT_TENANT) -> tuple[int, bytes]:
        return await answer_line(admit, url, body, keys.named(tenant))

    return answer


def _allows(request: Request, method: str) -> bool:
    scope = {**request.scope, "method": method}
    return any(route.matches(scope)[0] is Match.FULL for route in request.app.routes)


async def _answer_error(request: Request, error: Exception) -> Response:
    path = public_path(request.scope)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {path:.200}"
        response = error_response(ApiError(error.status_code, message), path)
        if error.status_code == 405:  # Starlette lists only the methods of the path's first route.
            response.headers["Allow"] = ", ".join(m for m in HTTPMethod if _allows(request, m))
        return response
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        error = RequestError(f"{fault['loc'][-1]}: {fault['msg']}", str(fault["loc"][-1]))
    if isinstance(error, RequestError):
        error = ApiError(400, str(error), error.param)
    assert isinstance(error, ApiError)
    return error_response(error, path)
