"""A worker that says in a `Pulse` when it may be waiting for its GPU, and when it compiles."""

import sys
import threading
import traceback

from engine.models.parallel import Group
from engine.protocol.pulse import Phase, Pulse
from engine.protocol.steps import Guidance, Step, StepResult
from engine.protocol.worker_setup import WorkerSetup
from engine.runtime.worker import Worker

SAMPLE_SECONDS = 0.25


class WatchedWorker(Worker):
    """Use it from the thread that made it."""

    def __init__(self, setup: WorkerSetup, group: Group | None = None, *, pulse: Pulse) -> None:
        super().__init__(setup, group)
        self._pulse = pulse
        self._closed = threading.Event()
        # A launch waits too, once the queue behind a stuck kernel is full.
        self._stepping = Phase.GPU_STEP if setup.device == "cuda" else Phase.CPU_STEP
        if setup.device == "cuda":
            report_compiles(pulse, until=self._closed)

    def send(self, message: Step | Guidance) -> None:
        self._pulse.enter(self._stepping)
        super().send(message)
        self._pulse.enter(Phase.BOOKKEEPING)

    def collect(self) -> StepResult:
        self._pulse.enter(self._stepping)
        result = super().collect()
        self._pulse.enter(Phase.BOOKKEEPING)
        return result

    def close(self) -> None:
        self._closed.set()
        super().close()


def report_compiles(pulse: Pulse, until: threading.Event) -> None:
    """Keep `pulse.is_compiling` true of the calling thread, by looking at its stack.

    Triton has hooks for this, but with one set it fails on constants that JSON can't hold.
    """
    if (triton := sys.modules.get("triton")) is None:  # The kernels that use it are loaded by now.
        return
    compiler = triton.compile.__code__
    watched = threading.get_ident()

    def is_compiling() -> bool:
        top = sys._current_frames().get(watched)
        return bool(top) and any(frame.f_code is compiler for frame, _ in traceback.walk_stack(top))

    def sample() -> None:
        while not until.wait(SAMPLE_SECONDS):
            pulse.is_compiling = is_compiling()

    threading.Thread(target=sample, name="report-compiles", daemon=True).start()
