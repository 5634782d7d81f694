"""A Python client's actor in the cluster. Ray's client can't stream, so it fetches results here."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import ray

from cluster.keeper import steer
from cluster.link.jobs import Prompt
from cluster.ray_support.core import HEAD, read_record
from cluster.routing.mover import Move
from engine.api.call import answer_line
from engine.api.drain import Drain
from engine.api.errors import ApiError
from engine.api.tenants import Tenant
from engine.errors import EngineError, RequestError
from engine.protocol.commands import Command, FinishUpdate, UpdateWeights

if TYPE_CHECKING:
    from cluster.routing.model import Model

RELAY_NAMESPACE = "quire-relays"
DRAINING_RECORD = "draining"
FETCH_S = 5  # How long a drain waits for clients to fetch their last results.
POLL_S = 0.05
HEARING_POLLS = 100  # For the replicas' reports of a new version.
PROMPTS_PER_SLOT = 2  # Out at a time, so that a slot that frees has its next one waiting.

Results = AsyncGenerator[Any, None]


@ray.remote(num_cpus=0, resources=HEAD)
class Relay:
    """The client owns it, so a client that dies leaves no request running."""

    async def __init__(self) -> None:  # type: ignore[misc]
        # The client imports this module, without Serve.
        from cluster.routing.directory import Directory

        self._directory = Directory()
        self._jobs: dict[str, tuple[asyncio.Task, asyncio.Queue]] = {}
        self._drain = Drain()
        self._drain.has_begun = bool(read_record(DRAINING_RECORD))

    async def start(self, method: str, *arguments: Any) -> str:
        job = uuid.uuid4().hex
        queue = asyncio.Queue[Any]()
        self._jobs[job] = asyncio.create_task(self._run(method, arguments, queue)), queue
        return job

    async def take(self, job: str) -> list[Any]:
        """The results that are waiting. The job's last is None, or an exception."""
        if job not in self._jobs:
            return [None]
        _, queue = self._jobs[job]
        return [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]

    async def end(self, job: str) -> None:
        if found := self._jobs.pop(job, None):
            task, _ = found
            task.cancel()

    async def drain(self) -> None:
        await self._drain.finish()
        deadline = time.monotonic() + FETCH_S
        while self._jobs and time.monotonic() < deadline:
            await asyncio.sleep(POLL_S)

    async def _run(self, method: str, arguments: tuple, queue: asyncio.Queue) -> None:
        try:
            with nullcontext() if method == "status" else self._drain.admitting():
                await self._directory.loaded()
                async with aclosing(getattr(self, f"_{method}")(*arguments)) as results:
                    async for result in results:
                        queue.put_nowait(result)
        except Exception as error:
            cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
            if isinstance(cause, ApiError) and cause.status in (400, 404):
                cause = RequestError(cause.message, cause.param)
            queue.put_nowait(cause if isinstance(cause, RequestError) else EngineError(str(cause)))
        finally:
            queue.put_nowait(None)

    async def _generate(self, name: str | None, prompts: list[Prompt]) -> Results:
        """Prompts are handed out as there is room, so that new replicas get their share."""
        model = self._directory.find(name)
        running = set[asyncio.Task]()
        done: asyncio.Queue[asyncio.Task] = asyncio.Queue()
        call = uuid.uuid4().hex
        waiting = list(enumerate(replace(prompt, call=call) for prompt in prompts))[::-1]
        try:
            while waiting or running:
                while waiting and len(running) < max(1, PROMPTS_PER_SLOT * model.slots):
                    running.add(task := asyncio.create_task(_complete(model, *waiting.pop())))
                    task.add_done_callback(done.put_nowait)
                running.remove(task := await done.get())
                yield task.result()
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _stream(self, name: str | None, prompt: Prompt) -> Results:
        pieces: asyncio.Queue[list[Any] | None] = asyncio.Queue()
        move = Move(self._directory.find(name), replace(prompt, stream=True), prompt.text)
        moving = asyncio.create_task(move.run(pieces.put))
        moving.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while (outputs := await pieces.get()) is not None:
                for output in outputs:
                    yield output
            await moving
        finally:
            moving.cancel()

    async def _answer(self, url: str, body: bytes) -> Results:
        yield await answer_line(self._directory.run, url, body, Tenant())

    async def _control(self, name: str | None, command: Command) -> Results:
        model = self._directory.find(name)
        answer = await steer(model.name, command)
        if isinstance(command, UpdateWeights | FinishUpdate):
            await _hear_of(answer, model)
        yield [answer]  # A bare None would end the job.

    async def _status(self) -> Results:
        yield {
            name: {member.name: asdict(member.report) for member in model.members.values()}
            for name, model in self._directory.models.items()
        }


async def _hear_of(version: int, model: "Model") -> None:
    """Once this relay has heard of the version, it sends nothing to a replica without it."""
    for _ in range(HEARING_POLLS):
        if all(member.report.weights_version >= version for member in model.ready):
            break
        await asyncio.sleep(POLL_S)


async def _complete(model: "Model", index: int, prompt: Prompt) -> tuple[int, Any]:
    return index, await Move(model, prompt, prompt.text).run()
