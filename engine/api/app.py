"""The FastAPI application: its routes, its error handlers and its OpenAPI document."""

from http import HTTPMethod
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.routing import Match

from engine.api.batches.routes import batches_router
from engine.api.errors import ApiError
from engine.api.http.exchange import Exchange
from engine.api.http.gate import Gate, error_response, public_path, read_body
from engine.api.metrics import CONTENT_TYPE, render_metrics
from engine.api.openai.models import models_router
from engine.api.service import ROUTES, Service
from engine.errors import RequestError, StartupError
from engine.models.checkpoint.source import checkpoint_name

_SCHEMAS = "#/components/schemas/"
_ERROR = {
    "description": "An error.",
    "content": {"application/json": {"schema": {"type": "object", "required": ["error"]}}},
}


def bare_app(*, api_key: str | None = None) -> FastAPI:
    """An application with the gate and OpenAI's errors, and no routes yet."""
    if api_key is not None and not api_key.strip():
        raise StartupError("the API key is empty; give one, or leave the option out")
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
    app.add_middleware(Gate, api_key=api_key)
    for kind in (ApiError, RequestError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _answer_error)
    return app


def build_app(
    service: Service, *, api_key: str | None = None, batch_dir: Path | None = None
) -> FastAPI:
    """Every route of one engine. With `batch_dir`, also /v1/files and /v1/batches."""
    app = bare_app(api_key=api_key)
    for url in ROUTES:
        _add_engine_route(app, service, url)
    app.include_router(models_router(lambda: [service.card()]))
    if batch_dir is not None:
        config = service.engine.config
        served = {config.name: checkpoint_name(config)}
        concurrency = 2 * service.engine.limits.max_num_seqs
        app.include_router(batches_router(batch_dir, service.answer, served.copy, concurrency))

    @app.api_route("/health", methods=["HEAD"], include_in_schema=False)
    @app.get("/health")
    async def health() -> dict[str, str]:
        service.check_health()
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(render_metrics({"": service.metrics.snapshot()}), media_type=CONTENT_TYPE)

    describe_routes = app.openapi

    def openapi() -> dict[str, Any]:
        bodies: Any = [(kind, "validation") for kind in ROUTES.values()]
        schemas = models_json_schema(bodies, ref_template=_SCHEMAS + "{model}")[1]["$defs"]
        document = describe_routes()
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
        return document

    app.openapi = openapi  # type: ignore[method-assign]
    return app


def _add_engine_route(app: FastAPI, service: Service, url: str) -> None:
    """The service parses the body itself: within limits, and off the event loop if it is large."""

    async def route(request: Request) -> Response:
        return Exchange(service, url, await read_body(request), request.state.id)

    name = ROUTES[url].__name__
    content = {"application/json": {"schema": {"$ref": _SCHEMAS + name}}}
    extra: dict[str, Any] = {"requestBody": {"required": True, "content": content}}
    if "stream" in ROUTES[url].model_fields:
        extra["responses"] = {"200": {"content": {"text/event-stream": {}}}}
    app.add_api_route(url, route, methods=["POST"], name=name, openapi_extra=extra)


def _allows(request: Request, method: str) -> bool:
    scope = {**request.scope, "method": method}
    return any(route.matches(scope)[0] is Match.FULL for route in request.app.routes)


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {public_path(request.scope):.200}"
        response = error_response(ApiError(error.status_code, message))
        if error.status_code == 405:  # Starlette lists only the methods of the path's first route.
            response.headers["Allow"] = ", ".join(m for m in HTTPMethod if _allows(request, m))
        return response
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        error = RequestError(f"{fault['loc'][-1]}: {fault['msg']}", str(fault["loc"][-1]))
    if isinstance(error, RequestError):
        error = ApiError(400, str(error), error.param)
    assert isinstance(error, ApiError)
    return error_response(error)
