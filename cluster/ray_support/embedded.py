"""A private Ray on this machine, which contacts no other host and leaves no process behind."""

import logging
import os
import secrets
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray
from ray._private import node, ray_constants, services, utils, worker
from ray.job_config import JobConfig

from cluster.logs import logger
from cluster.ray_support.environment import EMBEDDED
from cluster.ray_support.messages import gist
from cluster.ray_support.overrides import environment, replaced
from engine.errors import StartupError

CLIENT_ATTEMPTS = 3
START_ATTEMPTS = 3
WATCH_S = 0.1
REACH_TIMEOUT_S = 10
EXIT_TIMEOUT_S = 3


def attach(address: str, **options: Any) -> None:
    """Make this process a Ray driver whose workers don't import from the working folder.

    A user's own `engine.py` there would hide our package. Ray leaves the folder out for the jobs
    of remote clients.
    """
    try:
        if address == "auto":
            address = services.get_ray_address_from_environment(address, None)
        loopback = address == "local" or _reach(address.removeprefix("ray://"))
        if not address.startswith("ray://"):
            options["job_config"] = JobConfig(_client_job=True)
        # Ray would put this machine's outer address in the place of a loopback one.
        is_open = ray_constants.ENABLE_RAY_CLUSTER and not loopback
        with replaced(ray_constants, "ENABLE_RAY_CLUSTER", is_open):
            _init(address, options)
    except Exception as error:  # Ray's time-outs are of several kinds, plain `Exception` too.
        reason = gist(error)
        raise StartupError(f"can't use a Ray cluster at {address!r}: {reason}") from None


def _init(address: str, options: dict[str, Any]) -> None:
    """The process that the head forks for each `ray://` client sometimes dies of a race in gRPC."""
    for attempt in range(1, CLIENT_ATTEMPTS + 1):
        try:
            ray.init(address, logging_level=logging.ERROR, **options)
            return
        except ConnectionAbortedError:
            if attempt == CLIENT_ATTEMPTS:
                raise


def _reach(address: str) -> bool:
    """Fail at once where Ray would try for minutes. Returns whether the address is loopback."""
    url = urlsplit(f"//{address}")
    if url.port is None:
        raise ValueError("give 'auto', HOST:PORT or ray://HOST:PORT")
    with socket.create_connection((url.hostname, url.port), timeout=REACH_TIMEOUT_S) as probe:
        return ip_address(probe.getpeername()[0]).is_loopback


@contextmanager
def embedded_ray(cpus: int) -> Iterator[None]:
    """Start Ray on free ports with at least `cpus` to hand out, and stop it on the way out."""
    _make_token()
    before = set(psutil.Process().children())
    with (
        environment(EMBEDDED),
        replaced(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", value=False),
        # Even with the dashboard and usage statistics off, this process would ask the clouds'
        # metadata addresses where it is. Nothing that we use needs it.
        replaced(node.Node, "start_api_server", lambda *_, **__: None),
        # This makes the node's agent a minimal one. The full one only reports to the dashboard,
        # and on a busy machine it misses a deadline that brings the node down.
        replaced(utils, "get_dashboard_dependency_error", ImportError),
    ):
        _start(max(cpus, local_cores()), before)
    roots = set(psutil.Process().children()) - before
    try:
        yield
    finally:
        _stop(roots)


@contextmanager
def exit_if_ray_stops() -> Iterator[None]:
    """End this process in one line if a daemon of its private Ray dies.

    A call to Ray would wait for ever, or for a minute and then abort, and it can't be interrupted.
    """
    head: Any = worker._global_node
    kinds = (ray_constants.PROCESS_TYPE_GCS_SERVER, ray_constants.PROCESS_TYPE_RAYLET)
    daemons = [head.all_processes[kind][0].process for kind in kinds]
    leaving = threading.Event()

    def watch() -> None:
        while not leaving.wait(WATCH_S):
            if any(daemon.poll() is not None for daemon in daemons):
                logs = head.get_logs_dir_path()
                print(
                    f"quire: Ray has stopped; its logs are in {logs}", file=sys.stderr, flush=True
                )
                _kill(psutil.Process().children(recursive=True))
                os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        leaving.set()
        watcher.join()


def local_cores() -> int:
    return max(1, int(utils.get_num_cpus(override_docker_cpu_warning=True)))


def _start(cpus: int, others: set[psutil.Process]) -> None:
    """Ray gives its daemons fixed times to come up, which a busy machine can miss."""
    for attempt in range(1, START_ATTEMPTS + 1):
        try:
            attach("local", num_cpus=cpus, include_dashboard=False)
            return
        except BaseException as error:
            _stop(set(psutil.Process().children()) - others)
            if attempt == START_ATTEMPTS or not isinstance(error, StartupError):
                raise
            logger.warning("Trying again: %s", error)


def _make_token() -> None:
    """Ray would make the same file, and say so in the format of its C++ log."""
    path = Path.home() / ".ray" / "auth_token"
    if path.exists() or os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
        return
    with suppress(OSError):  # Another server was quicker, or Ray will say what is wrong.
        path.parent.mkdir(0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(secrets.token_hex(32), end="", file=draft, flush=True)
            os.link(draft.name, path)


def _stop(roots: set[psutil.Process]) -> None:
    processes = list(roots)
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            processes += root.children(recursive=True)
    ray.shutdown()
    # Ray ends its daemons, but not always what its workers started, such as HAProxy.
    _kill(processes)
    psutil.wait_procs(processes, timeout=EXIT_TIMEOUT_S)


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
