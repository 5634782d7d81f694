"""Puts a configuration on a running Ray, and waits until it serves."""

import hashlib
import logging
import math
import re
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ray import serve

from cluster.deploy.applications import (
    choose_device,
    gateway_application,
    model_application,
    router_application,
)
from cluster.logs import logger
from cluster.ranks.placement import check_capacity, rank_bundles
from cluster.ray_support.core import read_record, write_record
from cluster.ray_support.serve_internals import confine_proxies, haproxy_is_on, http_address
from cluster.routing.router import SETTLED_PATH
from cluster.settings import Settings, load_settings
from engine.errors import StartupError

PREFIX = "quire-"  # Of the applications that `deploy` looks after.

Plan = dict[str, tuple[str, Any, Callable[[], serve.Application]]]  # route, settings, builder


def deploy(settings: Settings) -> str:
    """Start or update the applications; those that didn't change keep running. Returns the URL."""
    check_capacity(
        bundle
        for model in settings.models
        for bundle in max(1, model.replicas.min_replicas)
        * rank_bundles(model.engine, choose_device(model.engine), model.replicas.cpus_per_rank or 1)
    )
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    server = settings.server
    serve.start("HeadOnly", {"host": server.host, "port": server.port})
    if (address := http_address()) != (server.host, server.port):
        raise StartupError(
            "Serve is running on {}:{} already; ask for that host and port, "
            "or run `serve shutdown` first".format(*address)
        )
    confine_proxies(close_exporter=server.is_local)
    plan = _plan(settings)
    running = serve.status().applications
    for name in running:
        if name.startswith(PREFIX) and name not in plan:
            serve.delete(name)
    targets = []
    for name, (route, inputs, build) in plan.items():
        digest = hashlib.sha256(repr((route, inputs)).encode()).digest()
        same = read_record(name) == digest
        if not (same and name in running and running[name].status == "RUNNING"):
            targets.append(serve.RunTarget(build(), name, route))
            write_record(name, digest)
    if targets:
        serve.run_many(targets, wait_for_applications_running=False)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(server.host, server.host)
    url = f"http://[{host}]:{server.port}" if ":" in host else f"http://{host}:{server.port}"
    _await_running(list(plan), patient=server.address is not None)
    if server.address is None:  # On a cluster, the endpoint may be out of this machine's reach.
        _await_health(url)
    return url


def lone_application(arguments: dict[str, Any]) -> serve.Application:
    if misplaced := sorted({"host", "port", "address"} & set(arguments)):
        raise StartupError(f"{misplaced[0]} is Ray Serve's to set here; or use `quire serve`")
    settings = load_settings(arguments)
    if len(settings.models) > 1:
        raise StartupError("an application holds one model; use `quire serve --config` for several")
    server = settings.server
    return model_application(settings.models[0], server.api_key, server.batch_folder)


def _plan(settings: Settings) -> Plan:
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


def _await_running(names: list[str], *, patient: bool) -> None:
    """Serve tries each replica three times, which is worth the wait where nodes come and go."""
    started = time.monotonic()
    told = 0
    while True:
        found = serve.status().applications
        pending = [found[name] for name in names if found[name].status != "RUNNING"]
        if not pending:
            return
        reasons = [part.message for app in pending for part in app.deployments.values()]
        for app in pending:
            messages = [app.message, *(part.message for part in app.deployments.values())]
            ours = re.findall(r"\bStartupError: (.+)", text := "\n".join(messages))
            if app.status == "DEPLOY_FAILED" or (ours and not patient):
                raise StartupError(ours[-1] if ours else text)
        minutes = math.floor((time.monotonic() - started) / 60)
        if minutes > told and any("to be scheduled" in reason for reason in reasons):
            logger.warning("Waiting for the cluster to free or add a node with room for a replica")
            told = minutes
        time.sleep(0.2)


def _await_health(url: str) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(1200):
        with suppress(OSError), direct.open(url + SETTLED_PATH, timeout=60):
            return
        time.sleep(0.1)
    raise StartupError(f"the replicas are up, but {url}/health doesn't answer")
