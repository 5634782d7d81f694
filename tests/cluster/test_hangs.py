"""Ranks that hang or lose their link are replaced with no token changed; a hung driver ends."""

import asyncio
import time

import psutil
import pytest

from cluster.ray_support.embedded import embedded_ray
from cluster.replica.driver_actor import ActorHost
from engine import EngineConfig, SamplingParams
from engine.frontend.async_engine import AsyncEngine
from tests.cluster import stuck
from tests.cluster.links import reset_link
from tests.cluster.running import eventually, quire_serve, streams_through

pytestmark = [pytest.mark.slow, pytest.mark.fault, pytest.mark.timeout(600)]
PARAMS = SamplingParams(seed=1, max_tokens=200, ignore_eos=True)


def named(name):
    children = psutil.Process().children(recursive=True)
    return [child for child in children if is_alive(child) and child.name().startswith(name)]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.02)
    return result


async def tokens(engine, after_the_first=lambda: None):
    ((_, request),) = engine.intake.requests([[5, 6, 7]], PARAMS, stream=True)
    got = []
    async for deltas in engine.generate([request]):
        if not got:
            after_the_first()
        got += [token for delta in deltas for token in delta.token_ids]
    return got


async def stopped_rank_and_a_stopped_replacement(engine, wanted):
    old = named("ray::Rank")
    old[-1].suspend()
    await until(lambda: not engine.ready)
    assert engine.healthy
    answer = asyncio.create_task(tokens(engine))
    loading = await until(lambda: set(named("ray::Rank.load")) - set(old))
    replacement = loading.pop()
    replacement.suspend()
    assert not engine.ready
    assert await answer == wanted
    await until(lambda: engine.ready)
    assert not is_alive(old[-1])
    assert not is_alive(replacement)


async def rank_that_leaves_the_other_in_a_collective(engine, wanted):
    old = named("ray::Rank")
    answer = asyncio.create_task(tokens(engine, lambda: old[-1].send_signal(stuck.SLEEP)))
    await until(lambda: answer.done() or not engine.ready)
    assert not answer.done()
    assert await answer == wanted
    assert not any(map(is_alive, old))


async def reset_link_in_a_stream(engine, wanted):
    old = named("ray::Rank")
    answer = asyncio.create_task(tokens(engine, lambda: reset_link(old[-1])))
    await until(lambda: answer.done() or not engine.ready)
    was_ready = engine.ready
    assert await answer == wanted
    assert not was_ready
    assert not any(map(is_alive, old))


async def stopped_driver(engine):
    (driver,) = named("ray::DriverActor")
    processes = [driver, *named("ray::Rank")]
    driver.suspend()
    await until(lambda: not engine.ready)
    assert engine.healthy
    await until(lambda: not engine.healthy)
    await until(lambda: not any(map(is_alive, processes)))


@pytest.fixture(autouse=True)
def _armed(monkeypatch, tmp_path):
    stuck.arm_new_processes(monkeypatch, tmp_path)


def test_an_engine_outlives_hung_ranks_and_a_reset_link_but_not_its_driver(checkpoints):
    """One engine meets every fault, since starting ranks is most of the time."""
    config = EngineConfig(
        model=checkpoints[0],
        device="cpu",
        tensor_parallel_size=2,
        num_gpu_blocks_override=128,
        hang_timeout_s=4,
    )

    async def main():
        engine = await AsyncEngine.start(config, ActorHost())
        try:
            wanted = await tokens(engine)
            await stopped_rank_and_a_stopped_replacement(engine, wanted)
            await reset_link_in_a_stream(engine, wanted)
            await rank_that_leaves_the_other_in_a_collective(engine, wanted)
            await until(lambda: engine.stats.worker_restarts >= 3)
            await stopped_driver(engine)
        finally:
            await engine.close()

    with embedded_ray(2):
        asyncio.run(main())


def test_standalone_is_unhealthy_while_its_driver_pauses_and_exits_if_it_hangs(checkpoints):
    flags = ["--standalone", "--device", "cpu", "--hang-timeout-s", 6]
    with quire_serve(checkpoints[0], *flags) as server:
        (driver,) = server.running.processes("engine.frontend.child")
        driver.suspend()
        eventually(lambda: server.http.get("/health").status_code == 503)
        driver.resume()
        eventually(lambda: server.http.get("/health").status_code == 200)

        body = {"prompt": [5, 6], "max_tokens": 8000}
        ((ending, _),) = streams_through(server, [body], lambda: driver.send_signal(stuck.SLEEP))
        assert ending == "error event"
        assert server.running.process.wait(60) == 1
        assert "has made no progress" in server.running.output
        assert server.running.processes() == []
