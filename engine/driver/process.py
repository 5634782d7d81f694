"""The driver as a process of its own, so that HTTP work never stretches a step.

The front end sends pickled `Order`s over a socket in a private folder, and gets reports back.
"""

import gc
import pickle
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import msgspec
import psutil
import zmq

from engine.driver.loop import Driver, DriverSetup
from engine.errors import EngineError, RequestError, StartupError
from engine.protocol.commands import AbortRequests
from engine.protocol.messages import Request
from engine.protocol.orders import STARTED, Abort, Answer, Close, Control, DriverReport, Submit
from engine.protocol.pulse import Phase, Pulse
from engine.protocol.steps import Launcher, Workers
from engine.protocol.worker_setup import WorkerSetup

STATS_SECONDS = 0.05
IDLE_POLL_MS = 250
LAST_WORDS_MS = 2000
EXIT_SECONDS = 30


@dataclass(frozen=True)
class DriverJob:
    setup: DriverSetup
    orders: str  # Socket addresses, both bound by the front end.
    reports: str
    front_end: int  # Its process id.
    pulse: str  # The file of the `Pulse` by which it watches the driver.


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
            with suppress(subprocess.TimeoutExpired):  # A GPU's driver can hold it for ever.
                self._process.wait(EXIT_SECONDS)


def serve_driver(job: DriverJob, launch: Launcher) -> None:
    """Run until told to close, or until the front end's process is gone."""
    pulse = Pulse(job.pulse)
    pulse.claim()

    def launch_unready(setup: WorkerSetup) -> Workers:
        pulse.enter(Phase.STARTING)  # Until the turn ends, so also while weights are restored.
        return launch(setup)

    with (
        zmq.Context() as context,
        context.socket(zmq.PULL) as orders,
        context.socket(zmq.PUSH) as reports,
    ):
        orders.linger = 0
        reports.linger = LAST_WORDS_MS
        reports.sndhwm = 0
        orders.connect(job.orders)
        reports.connect(job.reports)
        try:
            driver = Driver(job.setup, launch_unready, warm=True)
        except StartupError as error:
            refusal = DriverReport(answer=Answer(STARTED, error=str(error)))
            reports.send(msgspec.msgpack.encode(refusal))
            return
        # What exists now lives for ever, and a full collection over it would stall a step.
        gc.freeze()
        try:
            _Loop(driver, orders, reports, psutil.Process(job.front_end), pulse).run()
        finally:
            driver.close()


class _Loop:
    def __init__(
        self,
        driver: Driver,
        orders: zmq.Socket,
        reports: zmq.Socket,
        front_end: psutil.Process,
        pulse: Pulse,
    ) -> None:
        self._driver = driver
        self._orders = orders
        self._reports = reports
        self._front_end = front_end
        self._pulse = pulse
        self._encoder = msgspec.msgpack.Encoder()
        # A command may wait for the engine to drain, and what came after it waits too.
        self._backlog: deque[Request | Control] = deque()

    def run(self) -> None:
        driver = self._driver
        stats_due = 0.0
        self._pulse.enter(Phase.BOOKKEEPING)
        self._answer(Answer(STARTED, driver.limits))
        while True:
            if not (driver.busy or self._backlog):
                self._orders.poll(IDLE_POLL_MS)
            if not self._read_orders():
                return
            self._work_off_backlog()
            report = DriverReport(driver.turn())
            self._pulse.enter(Phase.BOOKKEEPING)
            if time.monotonic() > stats_due or not driver.busy:
                stats_due = time.monotonic() + STATS_SECONDS
                report.stats = driver.stats()
                if not self._front_end.is_running():
                    return
            if report.deltas or report.stats:
                self._reports.send(self._encoder.encode(report))

    def _read_orders(self) -> bool:
        """Returns whether to go on."""
        while self._orders.poll(0):
            match self._orders.recv_pyobj():
                case Submit(requests):
                    self._backlog.extend(requests)
                case Control() as control if control.command.overtakes:
                    self._overtake(control)
                case Control() as control:
                    self._backlog.append(control)
                case Abort(request_ids):
                    self._abort(request_ids)
                case Close():
                    return False
        return True

    def _abort(self, request_ids: set[str]) -> None:
        for request_id in request_ids:
            self._driver.abort(request_id)
        self._backlog = deque(
            item
            for item in self._backlog
            if isinstance(item, Control) or item.id not in request_ids
        )

    def _overtake(self, control: Control) -> None:
        """It passes only what has to wait. Requests that it aborts come along."""
        self._work_off_backlog()
        command = control.command
        if isinstance(command, AbortRequests):
            backlog, self._backlog = self._backlog, deque()
            for item in backlog:
                if isinstance(item, Request) and command.covers(item.label):
                    self._driver.add(item)
                else:
                    self._backlog.append(item)
        self._answer(self._obey(control))

    def _work_off_backlog(self) -> None:
        while self._backlog:
            item = self._backlog[0]
            if isinstance(item, Request):
                self._driver.add(item)
            elif item.command.needs_idle and self._driver.busy:
                return
            else:
                self._answer(self._obey(item))
            self._backlog.popleft()
            self._pulse.beat()

    def _obey(self, control: Control) -> Answer:
        self._pulse.enter(Phase.LOADING)
        try:
            return Answer(control.number, self._driver.control(control.command))
        except (RequestError, EngineError) as error:
            return Answer(control.number, error=str(error), refused=isinstance(error, RequestError))
        finally:
            self._pulse.enter(Phase.BOOKKEEPING)

    def _answer(self, answer: Answer) -> None:
        report = DriverReport(stats=self._driver.stats(), answer=answer)
        self._reports.send(self._encoder.encode(report))
