"""Which applications a configuration needs, and under which names and routes."""

import hashlib
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from ray import serve

from cluster.deploy.applications import gateway_application, model_application, router_application
from cluster.ray_support.endpoint import check_tls
from cluster.ray_support.serve_internals import haproxy_is_on
from cluster.replica.replica import Ingress
from cluster.settings import Settings, load_settings
from engine.api.tenants import NO_KEYS, Keys
from engine.errors import StartupError

PREFIX = "quire-"  # Of the applications that `deploy` looks after.

Plan = dict[str, tuple[str, Any, Callable[[], serve.Application]]]  # route, settings, builder


def lone_application(arguments: dict[str, Any]) -> serve.Application:
    if misplaced := sorted({"host", "port", "address"} & set(arguments)):
        raise StartupError(f"{misplaced[0]} is Ray Serve's to set here; or use `quire serve`")
    if "gateways" in arguments:
        raise StartupError("gateways is a setting of serve_app:gateway")
    settings = load_settings(arguments)
    check_tls(settings.server)
    if len(settings.models) > 1:
        raise StartupError("an application holds one model; use `quire serve --config` for several")
    server = settings.server
    ingress = Ingress(
        server.keys,
        server.otlp_traces_endpoint,
        server.batch_folder,
        server.origins,
        server.retention,
    )
    return model_application(settings.models[0], ingress)


def plan_applications(settings: Settings) -> Plan:
    server = settings.server
    # No key opens a replica's own port, so keys can change while the replicas keep running.
    keys = NO_KEYS if server.keys.tenants is None else Keys({})
    ingress = Ingress(keys, server.otlp_traces_endpoint)
    plan: Plan = {}
    for model in settings.models:
        name = model.engine.name
        slug = re.sub(r"[^a-z0-9]+", "-", name.lower())[-40:].strip("-")
        slug += "-" + hashlib.sha256(name.encode()).hexdigest()[:8]
        build = partial(model_application, model, ingress)
        plan[PREFIX + slug] = (f"/-/{slug}", (model, ingress), build)
    has_router = server.gateways > 1
    if has_router and not haproxy_is_on():
        raise StartupError("gateways above 1 needs HAProxy, and this Ray Serve runs without it")
    shared = (server.keys, server.batch_folder, server.gateways, server.origins, server.retention)
    route = "/-/gateway" if has_router else "/"
    plan[PREFIX + "gateway"] = (route, shared, partial(gateway_application, server))
    if has_router:
        plan[PREFIX + "router"] = ("/", server.keys, partial(router_application, server))
    return plan
