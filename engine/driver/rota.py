"""A queue in which senders take turns (round robin): tenants, and within a tenant its calls."""

import threading
from collections import deque
from typing import Generic, TypeVar

from engine.protocol.messages import Request

Item = TypeVar("Item")


class Rota(Generic[Item]):
    """Thread-safe. The most urgent priority comes first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._items: dict[int, dict[str, dict[str, deque[Item]]]] = {}  # Priority, tenant, call.

    def put(self, request: Request, item: Item) -> None:
        with self._lock:
            tenants = self._items.setdefault(request.priority, {})
            calls = tenants.setdefault(request.tenant, {})
            calls.setdefault(request.call_name, deque()).append(item)

    def take(self) -> Item:
        """It must not be empty. The sender goes to the back of the line."""
        with self._lock:
            priority = min(self._items)
            tenants = self._items[priority]
            calls = tenants.pop(tenant := next(iter(tenants)))
            items = calls.pop(call := next(iter(calls)))
            item = items.popleft()
            if items:
                calls[call] = items
            if calls:
                tenants[tenant] = calls
            if not tenants:
                del self._items[priority]
            return item
