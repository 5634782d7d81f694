"""What we take from Ray Core's private parts: the head's name, its key-value store and GPUs."""

from typing import Any

import ray
from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray.experimental import internal_kv

HEAD = {"node:__internal_head__": 0.001}  # Asks for the one node that never scales away.
NAMESPACE = "quire"  # Of our records and named actors.


def read_record(key: str) -> bytes | None:
    """Records live as long as the cluster."""
    return internal_kv._internal_kv_get(key, namespace=NAMESPACE)


def write_record(key: str, value: bytes) -> None:
    internal_kv._internal_kv_put(key, value, namespace=NAMESPACE)


def settle_record(key: str, value: bytes) -> bytes:
    """Write a record unless it exists. Of several writers, all get the first one's value."""
    internal_kv._internal_kv_put(key, value, overwrite=False, namespace=NAMESPACE)
    return read_record(key) or value


def serve_controller() -> Any:
    """Raises `ValueError` if Serve isn't running. Serve's names for it are slow to import."""
    return ray.get_actor("SERVE_CONTROLLER_ACTOR", "serve")


def serve_id() -> str:
    """Outlasts a restart of the controller, but not `serve shutdown`."""
    return serve_controller()._actor_id.hex()


def machine_has_gpu() -> bool:
    """Whether a Ray started here would offer one. Needs neither Ray to run nor torch."""
    cards = NvidiaGPUAcceleratorManager
    are_hidden = cards.get_current_process_visible_accelerator_ids() == []
    return cards.get_current_node_num_accelerators() > 0 and not are_hidden
