"""The front end's handle on a driver process."""

import asyncio
import itertools
import logging
import os
import pickle
import tempfile
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import msgspec
import zmq
import zmq.asyncio

from engine.config import EngineConfig
from engine.driver.process import DriverHost, DriverJob, ProcessHost
from engine.driver.watchdog import Probe, Watchdog
from engine.errors import EngineError, RequestError, StartupError
from engine.frontend.first_adapters import first_loads, stopping_the_start
from engine.frontend.intake import Intake
from engine.frontend.model_info import ModelInfo
from engine.frontend.pacing import Pacer
from engine.protocol.adapters import AdapterCard, Roster
from engine.protocol.commands import Command
from engine.protocol.messages import Delta, Limits, Request, Stats
from engine.protocol.orders import (
    STARTED,
    Abort,
    Answer,
    Close,
    Control,
    DriverReport,
    Order,
    Submit,
)
from engine.protocol.pulse import Phase, Pulse

log = logging.getLogger("quire")
WATCH_SECONDS = 0.25
FIRST_SIGN_TIMEOUTS = 10  # How many `hang_timeout_s` the driver's process may take to begin.
GONE = "the engine has stopped"


@dataclass(eq=False)
class _Inbox:
    deltas: list[Delta] = field(default_factory=list)
    filled: asyncio.Event = field(default_factory=asyncio.Event)
    is_flowing: bool = False  # It has had its first delta.


class AsyncEngine:
    """Make one with `await AsyncEngine.start(config)`, and use it from that event loop."""

    intake: Intake
    limits: Limits

    def __init__(self, config: EngineConfig, host: DriverHost) -> None:
        self.config = config
        self.stats = Stats()
        self.adapters: dict[str, AdapterCard] = {}  # By name, as of the last command's answer.
        self.healthy = True  # False for good once the driver is gone or hung.
        self._host = host
        self._pulse = Pulse.create()
        self._watchdog = Watchdog(config.hang_timeout_s)
        self._folder = tempfile.TemporaryDirectory(prefix="quire-")
        self._context = zmq.Context()
        self._orders = self._context.socket(zmq.PUSH)
        self._orders.sndhwm = 0
        self._reports = zmq.asyncio.Socket(self._context, zmq.PULL)
        self._inboxes: dict[str, _Inbox] = {}
        self._submissions = itertools.count()
        self._pacer = Pacer()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._control_numbers = itertools.count(STARTED + 1)
        self._tasks: list[asyncio.Task[None]] = []

    @classmethod
    async def start(
        cls, config: EngineConfig, host: DriverHost | None = None, *, device: str | None = None
    ) -> Self:
        info = await asyncio.to_thread(ModelInfo.load, config, device)
        loads = await asyncio.to_thread(first_loads, config)
        engine = cls(config, host or ProcessHost())
        try:
            engine.limits = await engine._launch(info)
            engine.intake = Intake(info, engine.limits.longest_sequence)
            with stopping_the_start():
                for load in loads:
                    await engine.control(load)
        except BaseException:
            await engine.close()
            raise
        return engine

    @property
    def ready(self) -> bool:
        """Whether to send requests here. Those that come anyway wait, and are answered."""
        is_late = self._watchdog.is_late or self._pulse.ranks_are_late
        return self.healthy and not is_late and self._pulse.phase is not Phase.STARTING

    async def generate(self, requests: Sequence[Request]) -> AsyncGenerator[list[Delta], None]:
        """Yields all deltas that are waiting. Closing it early aborts the requests."""
        # A request that is aborted and sent again must not get the deltas that were on their way.
        number = next(self._submissions)
        ids = {f"{request.id}/{number}": request.id for request in requests}
        if len(ids) < len(requests):
            raise RequestError("a request can be submitted only once")
        inbox = _Inbox()
        unfinished = sum(len(request.choices) for request in requests)
        self._send(Submit([replace(each, id=id) for each, id in zip(requests, ids, strict=True)]))
        self._inboxes.update(dict.fromkeys(ids, inbox))
        try:
            while unfinished:
                await inbox.filled.wait()
                inbox.filled.clear()
                deltas, inbox.deltas = inbox.deltas, []
                for delta in deltas:
                    delta.raise_error()
                    delta.request_id = ids[delta.request_id]
                    unfinished -= delta.finish_reason is not None
                if deltas:
                    yield deltas
        finally:
            for request_id in ids:
                del self._inboxes[request_id]
            if unfinished and self.healthy:
                self._send(Abort(set(ids)))

    async def control(self, command: Command) -> Any:
        """Requests that are submitted after a command are started after it."""
        number = next(self._control_numbers)
        self._send(Control(number, command))
        self._answers[number] = asyncio.get_running_loop().create_future()
        return await self._answers[number]

    async def close(self) -> None:
        if self._context.closed:
            return
        if self.healthy and hasattr(self, "intake"):
            self._send(Close())
        self._fail_all()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.to_thread(self._host.stop)
        self._reports.close(linger=0)
        self._context.destroy(linger=0)
        self._folder.cleanup()
        self._pulse.unlink()

    async def _launch(self, info: ModelInfo) -> Limits:
        address = f"ipc://{self._folder.name}/"
        job = DriverJob(
            info.driver_setup,
            address + "orders",
            address + "reports",
            os.getpid(),
            self._pulse.path,
        )
        self._orders.bind(job.orders)
        self._reports.bind(job.reports)
        await self._start_host(job)
        ready = self._answers[STARTED] = asyncio.get_running_loop().create_future()
        reading = asyncio.create_task(self._read())
        reading.add_done_callback(lambda _: self._fail_all())
        pacing = asyncio.create_task(self._pacer.run())
        self._tasks = [reading, pacing, asyncio.create_task(self._watch())]
        try:
            return await ready
        except EngineError as error:
            crashed = "the engine's process ended during start-up; its own error is above"
            raise StartupError(crashed if str(error) == GONE else str(error)) from None
        finally:
            self._pulse.unlink()

    async def _start_host(self, job: DriverJob) -> None:
        """Until the driver has claimed its pulse, only a deadline can show that it hangs."""
        seconds = FIRST_SIGN_TIMEOUTS * self.config.hang_timeout_s
        try:
            async with asyncio.timeout(seconds):
                await asyncio.to_thread(self._host.start, job)
                while not self._pulse.pid and self._host.alive():
                    await asyncio.sleep(WATCH_SECONDS)
        except TimeoutError:
            raise StartupError(
                f"the engine's process did not begin in {seconds:g} s; "
                "on a very busy host, raise hang_timeout_s"
            ) from None

    def _send(self, order: Order) -> None:
        if not self.healthy:
            raise EngineError(GONE)
        try:
            self._orders.send(pickle.dumps(order, pickle.HIGHEST_PROTOCOL), zmq.NOBLOCK)
        except zmq.Again:  # Nothing is connected any more.
            self._fail_all()
            if isinstance(order, Submit | Control):
                raise EngineError(GONE) from None

    async def _read(self) -> None:
        decoder = msgspec.msgpack.Decoder(DriverReport)
        while True:
            report = decoder.decode(await self._reports.recv())
            self.stats = report.stats or self.stats
            self._deliver(report.deltas)
            if report.answer:
                self._take_answer(report.answer)

    def _deliver(self, deltas: Sequence[Delta]) -> None:
        """A stream's first and last deltas wake its reader at once, and the others are paced."""
        for delta in deltas:
            if inbox := self._inboxes.get(delta.request_id):
                inbox.deltas.append(delta)
                if inbox.is_flowing and not (delta.finish_reason or delta.error):
                    self._pacer.wake_soon(inbox.filled)
                else:
                    inbox.is_flowing = True
                    inbox.filled.set()

    def _take_answer(self, answer: Answer) -> None:
        if isinstance(answer.value, Roster):
            self.adapters = {card.name: card for card in answer.value.cards}
        future = self._answers.pop(answer.number, None)
        if future is None or future.done():
            return
        if answer.error is None:
            future.set_result(answer.value)
        else:
            kind = RequestError if answer.refused else EngineError
            future.set_exception(kind(answer.error))

    async def _watch(self) -> None:
        probe = Probe(self._pulse)
        while self._host.alive():
            self._watchdog.note([probe.look()])
            if self._watchdog.is_hung:
                return await self._end_hung_driver()
            await asyncio.sleep(WATCH_SECONDS)
        await asyncio.sleep(WATCH_SECONDS)  # Its last words may still be on their way.
        self._fail_all()

    async def _end_hung_driver(self) -> None:
        reason = self._watchdog.describe(["the driver"])
        log.error("Stopping the engine: %s", reason)
        if (starting := self._answers.pop(STARTED, None)) and not starting.done():
            starting.set_exception(EngineError(reason))
        self._fail_all()
        await asyncio.to_thread(self._host.stop)

    def _fail_all(self) -> None:
        self.healthy = False
        for request_id, inbox in self._inboxes.items():
            inbox.deltas.append(Delta(request_id, 0, error=GONE))
            inbox.filled.set()
        while self._answers:
            if not (future := self._answers.popitem()[1]).done():
                future.set_exception(EngineError(GONE))
