"""Puts a configuration on a running Ray, and waits until it serves."""

import hashlib
import logging
import math
import re
import ssl
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from http.client import HTTPException

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from cluster.deploy.applications import choose_device
from cluster.deploy.plan import PREFIX, plan_applications
from cluster.logs import logger
from cluster.ranks.placement import check_capacity, rank_bundles
from cluster.ray_support.core import read_record, write_record
from cluster.ray_support.endpoint import ProxyOptions, close_unused_endpoint, open_endpoint
from cluster.ray_support.forwarding import publish_variables
from cluster.ray_support.messages import gist
from cluster.routing.router import SETTLED_PATH
from cluster.settings import ModelConfig, Settings
from engine.errors import StartupError
from engine.models.checkpoint.source import pin_commits

ATTEMPTS = 3
PAUSE_S = 2  # Time for Serve to replace an actor that has died.
HEALTH_TIMEOUT_S = 300


def deploy(settings: Settings) -> str:
    """Start or update the applications; those that didn't change keep running. Returns the URL."""
    check_capacity(
        bundle
        for model in settings.models
        for bundle in max(1, model.replicas.min_replicas)
        * rank_bundles(model.engine, choose_device(model.engine), model.replicas.cpus_per_rank or 1)
    )
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    endpoint = ProxyOptions.of(settings.server)
    settings = replace(settings, models=[_pinned(model) for model in settings.models])
    if failure := _attempt(partial(open_endpoint, endpoint)):
        close_unused_endpoint()
        raise StartupError(f"Ray Serve can't start: {failure}")
    if failure := _attempt(partial(_run_applications, settings)):
        raise StartupError(f"Ray Serve can't deploy: {failure}")
    if settings.server.address is None:  # On a cluster, it may be out of this machine's reach.
        _await_health(endpoint.url)
    return endpoint.url


def _pinned(model: ModelConfig) -> ModelConfig:
    try:
        return replace(model, engine=pin_commits(model.engine))
    except StartupError as error:  # The workers may have a token or a cache that we lack.
        logger.warning("Leaving it to the replicas to find %s: %s", model.engine.name, error)
        return model


def _attempt(step: Callable[[], None]) -> str | None:
    """A busy machine misses Serve's fixed deadlines. Returns the last failure, if all fail."""
    for attempt in range(1, ATTEMPTS + 1):
        try:
            step()
            return None
        except (RayError, RayServeException, TimeoutError) as error:
            failure = gist(error)
        if attempt < ATTEMPTS:
            logger.warning("Trying again: %s", failure)
            time.sleep(PAUSE_S)
    return failure


def _run_applications(settings: Settings) -> None:
    variables = publish_variables()
    plan = plan_applications(settings)
    running = serve.status().applications
    for name in running:
        if name.startswith(PREFIX) and name not in plan:
            serve.delete(name)
    targets = []
    digests = {}
    for name, (route, inputs, build) in plan.items():
        digest = hashlib.sha256(repr((route, inputs, variables)).encode()).digest()
        same = read_record(name) == digest
        if not (same and name in running and running[name].status == "RUNNING"):
            targets.append(serve.RunTarget(build(), name, route))
            digests[name] = digest
            write_record(name, b"")  # Until Serve has the new settings, it may have either.
    if targets:
        serve.run_many(targets, wait_for_applications_running=False)
    for name, digest in digests.items():
        write_record(name, digest)
    _await_running(list(plan), patient=settings.server.address is not None)


def _await_running(names: list[str], *, patient: bool) -> None:
    """Serve tries each replica three times, which is worth the wait where nodes come and go."""
    started = time.monotonic()
    told = 0
    while True:
        found = serve.status().applications
        if removed := [name for name in names if name not in found]:
            raise StartupError(f"{removed[0]} was removed while it was starting")
        pending = [found[name] for name in names if found[name].status != "RUNNING"]
        if not pending:
            return
        reasons = [part.message for app in pending for part in app.deployments.values()]
        for app in pending:
            messages = [app.message, *(part.message for part in app.deployments.values())]
            ours = re.findall(r"\bStartupError: (.+)", text := "\n".join(messages))
            if app.status == "DEPLOY_FAILED" or (ours and not patient):
                raise StartupError(ours[-1] if ours else f"a replica can't start: {gist(text)}")
        minutes = math.floor((time.monotonic() - started) / 60)
        if minutes > told and any("to be scheduled" in reason for reason in reasons):
            logger.warning("Waiting for the cluster to free or add a node with room for a replica")
            told = minutes
        time.sleep(0.2)


def _await_health(url: str) -> None:
    # The certificate is for the name that clients use, and this request holds no secret.
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname = False
    trusting.verify_mode = ssl.CERT_NONE
    direct = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trusting)
    )
    deadline = time.monotonic() + HEALTH_TIMEOUT_S
    while time.monotonic() < deadline:
        with suppress(OSError, HTTPException), direct.open(url + SETTLED_PATH, timeout=60):
            return
        time.sleep(0.1)
    raise StartupError(f"the replicas are up, but {url}/health doesn't answer")
