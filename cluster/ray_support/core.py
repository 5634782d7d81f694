"""What we take from Ray Core's private parts: the head's name, its key-value store and GPUs."""

from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray.experimental import internal_kv

HEAD = {"node:__internal_head__": 0.001}  # Asks for the one node that never scales away.
NAMESPACE = "quire"  # Of our records and named actors.


def read_record(key: str) -> bytes | None:
    """Records live as long as the cluster."""
    return internal_kv._internal_kv_get(key, namespace=NAMESPACE)


def write_record(key: str, value: bytes) -> None:
    internal_kv._internal_kv_put(key, value, namespace=NAMESPACE)


def machine_has_gpu() -> bool:
    """Whether a Ray started here would offer one. Needs neither Ray to run nor torch."""
    cards = NvidiaGPUAcceleratorManager
    are_hidden = cards.get_current_process_visible_accelerator_ids() == []
    return cards.get_current_node_num_accelerators() > 0 and not are_hidden
