"""The queue that tenants share, and the memory that heavy requests do."""

import asyncio
from contextlib import ExitStack, suppress

import pytest

from engine.api import capacity
from engine.api.capacity import Capacity, Room
from engine.api.errors import ApiError
from engine.api.limits import HEAVY_BYTES, ROOM_BYTES


def test_a_tenant_that_fills_the_queue_leaves_another_its_share():
    def fill(tenant):
        with suppress(ApiError):
            for count in range(99):  # noqa: B007
                stack.enter_context(queue.holding(tenant, requests=1))
        return count

    queue = Capacity(requests=12)
    for _ in range(2):
        with ExitStack() as stack:
            assert [*map(fill, "abca")] == [12, 6, 4, 0]


def test_heavy_requests_start_in_order_and_light_ones_never_wait():
    sizes = {"half": ROOM_BYTES // 2, "leaves": ROOM_BYTES, "vast": 9 * ROOM_BYTES}
    sizes |= {"would fit": 2 * HEAVY_BYTES, "light": HEAVY_BYTES}

    async def main():
        room = Room()
        running = set()

        async def run(name):
            async with room.taking(sizes[name]):
                running.add(name)
                await asyncio.Event().wait()

        async def after_ending(*names):
            for name in names:
                tasks[name].cancel()
                running.discard(name)
            for _ in range(10):
                await asyncio.sleep(0)
            return running

        tasks = {name: asyncio.create_task(run(name)) for name in sizes}
        assert await after_ending() == {"half", "light"}
        assert await after_ending("leaves", "light") == {"half"}
        assert await after_ending("half") == {"vast"}
        assert await after_ending("vast") == {"would fit"}

    asyncio.run(main())


def test_a_heavy_request_waits_only_so_long(monkeypatch):
    monkeypatch.setattr(capacity, "MAX_ROOM_SECONDS", 0.01)

    async def main():
        room = Room()
        async with room.taking(ROOM_BYTES):
            with pytest.raises(ApiError, match="try again") as refusal:
                await room.taking(ROOM_BYTES).__aenter__()
        async with room.taking(ROOM_BYTES):
            return refusal.value.status

    assert asyncio.run(main()) == 429
