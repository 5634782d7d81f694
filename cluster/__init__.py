"""Quire on Ray. Names load on first use, so that the command line starts without Ray."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cluster.client.client import Client, connect

__all__ = ["Client", "connect"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        from cluster.client import client

        return getattr(client, name)
    raise AttributeError(f"module 'cluster' has no attribute {name!r}")
