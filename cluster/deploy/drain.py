"""Drains a cluster that is about to stop, at the gateways and relays that hold its requests."""

import asyncio
from contextlib import suppress

import ray

from cluster.client.relay import DRAINING_RECORD, RELAY_NAMESPACE
from cluster.ray_support.core import write_record
from cluster.ray_support.serve_internals import ReplicaLink
from cluster.routing.gateway import GATEWAY

LAST_WRITES_S = 0.5  # For the proxy to pass on what the gateways wrote last.


async def drain(timeout_s: float) -> None:
    """New requests are refused from now on. Returns when the running ones have ended."""
    write_record(DRAINING_RECORD, b"yes")  # For relays that start later.
    calls = []
    for actor in ray.util.list_named_actors(all_namespaces=True):
        if f"#{GATEWAY}#" in actor["name"]:
            calls.append(ReplicaLink(actor["name"]).call("drain"))
        elif actor["namespace"] == RELAY_NAMESPACE:
            with suppress(ValueError):  # Its client has just left.
                calls.append(ray.get_actor(**actor).drain.remote())
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), timeout_s)
    await asyncio.sleep(LAST_WRITES_S)
