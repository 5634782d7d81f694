"""Puts a configuration on a running Ray, and waits until it serves."""

import hashlib
import logging
import math
import re
import time
import urllib.request
from contextlib import suppress

from ray import serve

from cluster.deploy.applications import (
    choose_device,
)
from cluster.deploy.plan import PREFIX, plan_applications
from cluster.logs import logger
from cluster.ranks.placement import check_capacity, rank_bundles
from cluster.ray_support.core import read_record, write_record
from cluster.ray_support.serve_internals import confine_proxies, http_address
from cluster.routing.router import SETTLED_PATH
from cluster.settings import Settings
from engine.errors import StartupError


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
    plan = plan_applications(settings)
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
