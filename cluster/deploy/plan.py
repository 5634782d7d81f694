"""Which applications a configuration needs, and under which names and routes."""

import hashlib
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from ray import serve

from cluster.deploy.applications import gateway_application, model_application, router_application
from cluster.logs import logger
from cluster.ray_support.endpoint import check_tls
from cluster.ray_support.serve_internals import haproxy_is_on
from cluster.settings import Settings, load_settings
from engine.errors import StartupError

PREFIX = "quire-"  # Of the applications that `deploy` looks after.

Plan = dict[str, tuple[str, Any, Callable[[], serve.Application]]]  # route, settings, builder


def lone_application(arguments: dict[str, Any]) -> serve.Application:
    if misplaced := sorted({"host", "port", "address"} & set(arguments)):
        raise StartupError(f"{misplaced[0]} is Ray Serve's to set here; or use `quire serve`")
    settings = load_settings(arguments)
    check_tls(settings.server)
    if len(settings.models) > 1:
        raise StartupError("an application holds one model; use `quire serve --config` for several")
    server = settings.server
    return model_application(settings.models[0], server.api_key, server.batch_folder)


def plan_applications(settings: Settings) -> Plan:
    server = settings.server
    key = settings.server.api_key
    has_haproxy = haproxy_is_on()
    if not has_haproxy and len(settings.models) == 1:
        logger.warning("Without HAProxy: no prefix routing, and /metrics shows one replica.")
        inputs = (settings.models[0], key, server.batch_folder)
        return {PREFIX + "model": ("/", inputs, partial(model_application, *inputs))}
    plan: Plan = {}
    for model in settings.models:
        name = model.engine.name
        slug = re.sub(r"[^a-z0-9]+", "-", name.lower())[-40:].strip("-")
        slug += "-" + hashlib.sha256(name.encode()).hexdigest()[:8]
        build = partial(model_application, model, key)
        plan[PREFIX + slug] = (f"/-/{slug}", (model, key), build)
    shared = (key, server.batch_folder)
    route = "/-/gateway" if has_haproxy else "/"
    plan[PREFIX + "gateway"] = (route, shared, partial(gateway_application, server))
    if has_haproxy:
        plan[PREFIX + "router"] = ("/", key, partial(router_application, server))
    else:
        logger.warning("Without HAProxy, tokens pass through the gateway, which is much slower.")
    return plan
