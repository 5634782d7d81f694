"""The driver as a process of its own, so that HTTP work never stretches a step.

The front end sends pickled commands over a socket in a private folder, and gets `Report`s back.
"""

import gc
import pickle
import subprocess
import sys
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import msgspec
import psutil
import zmq

from engine.driver.loop import Driver, DriverSetup
from engine.errors import EngineError, RequestError, StartupError
from engine.protocol.messages import Delta, Request, Stats
from engine.protocol.steps import Launcher

STATS_SECONDS = 0.05
IDLE_POLL_MS = 250


@dataclass(frozen=True)
class DriverJob:
    setup: DriverSetup
    commands: str  # Socket addresses, both bound by the front end.
    reports: str
    front_end: int  # Its process id.


@dataclass(frozen=True)
class Call:
    """A command with an answer: "update_weights" or "reset_prefix_cache"."""

    number: int
    method: str
    arguments: tuple[Any, ...] = ()


class Answer(msgspec.Struct, array_like=True):
    number: int  # 0 answers the start itself, with the pool's size in tokens.
    value: int | None = None
    error: str | None = None
    refused: bool = False  # The error is the caller's.


class Report(msgspec.Struct, array_like=True):
    deltas: list[Delta] = []
    stats: Stats | None = None
    answer: Answer | None = None


class DriverHost(Protocol):
    """Where the driver's process lives. It must be on the front end's node."""

    def start(self, job: DriverJob) -> None: ...

    def alive(self) -> bool: ...

    def stop(self) -> None: ...


class ProcessHost:
    """The driver and its one worker in a child process."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, job: DriverJob) -> None:
        if job.setup.workers.config.tensor_parallel_size > 1:
            raise StartupError("tensor_parallel_size above 1 needs Ray; leave out --standalone")
        # Our own folder goes first, so that a user's engine.py can't hide this package.
        program = (
            f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); "
            "from engine.frontend.child import main; sys.path.pop(0); main()"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", program], stdin=subprocess.PIPE
        )
        assert self._process.stdin is not None
        with self._process.stdin as pipe:
            pipe.write(pickle.dumps(job))

    def alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()


def serve_driver(job: DriverJob, launch: Launcher) -> None:
    """Run until told to close, or until the front end's process is gone."""
    with (
        zmq.Context() as context,
        context.socket(zmq.PULL) as commands,
        context.socket(zmq.PUSH) as reports,
    ):
        commands.linger, reports.linger, reports.sndhwm = 0, 2000, 0
        commands.connect(job.commands)
        reports.connect(job.reports)
        try:
            driver = Driver(job.setup, launch, warm=True)
        except StartupError as error:
            reports.send(msgspec.msgpack.encode(Report(answer=Answer(0, error=str(error)))))
            return
        # What exists now lives for ever, and a full collection over it would stall a step.
        gc.freeze()
        try:
            _Loop(driver, commands, reports, psutil.Process(job.front_end)).run()
        finally:
            driver.close()


class _Loop:
    def __init__(
        self, driver: Driver, commands: zmq.Socket, reports: zmq.Socket, front_end: psutil.Process
    ) -> None:
        self._driver = driver
        self._commands = commands
        self._reports = reports
        self._front_end = front_end
        self._encoder = msgspec.msgpack.Encoder()
        # A weight update waits for the engine to drain, and what came after it waits too.
        self._backlog: deque[Request | Call] = deque()

    def run(self) -> None:
        driver, stats_due = self._driver, 0.0
        self._report(Report([], driver.stats(), Answer(0, driver.pool_tokens)))
        while True:
            if not (driver.busy or self._backlog):
                self._commands.poll(IDLE_POLL_MS)
            if not self._read_commands():
                return
            self._work_off_backlog()
            report = Report(driver.turn())
            if time.monotonic() > stats_due or not driver.busy:
                stats_due = time.monotonic() + STATS_SECONDS
                report.stats = driver.stats()
                if not self._front_end.is_running():
                    return
            if report.deltas or report.stats:
                self._report(report)

    def _read_commands(self) -> bool:
        """Requests come as a list, aborts as a set of ids, and None means close."""
        while self._commands.poll(0):
            command = self._commands.recv_pyobj()
            if command is None:
                return False
            if isinstance(command, set):
                for request_id in command:
                    self._driver.abort(request_id)
                self._backlog = deque(
                    item for item in self._backlog if getattr(item, "id", None) not in command
                )
            else:
                self._backlog.extend(command if isinstance(command, list) else [command])
        return True

    def _work_off_backlog(self) -> None:
        while self._backlog:
            item = self._backlog[0]
            if isinstance(item, Request):
                self._driver.add(item)
            elif item.method == "update_weights" and self._driver.busy:
                return
            else:
                answer = self._answer(item)
                self._report(Report([], self._driver.stats(), answer))
            self._backlog.popleft()

    def _answer(self, call: Call) -> Answer:
        try:
            return Answer(call.number, getattr(self._driver, call.method)(*call.arguments))
        except (RequestError, EngineError) as error:
            return Answer(call.number, error=str(error), refused=isinstance(error, RequestError))

    def _report(self, report: Report) -> None:
        self._reports.send(self._encoder.encode(report))
