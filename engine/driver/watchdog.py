"""Tells a hang from slow work. A front end watches its driver with this, and a driver its ranks."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Self

import psutil

from engine.protocol.pulse import Phase, Pulse

LATE_SHARE = 1 / 6  # Of `hang_timeout_s`.
LONGEST_GAP_S = 1.0  # More time between two looks says that the watcher itself was held up.
FORGETTING = 1 / 60  # Seconds of the longest wait that are forgotten each second.
BUSY_SHARE = 0.25  # Of a core. Ray's own threads use far less.
BOOKKEEPING_CPU_S = 1.0  # Between two beats. A starved thread takes long to use it.
# Places in a thread's `stat` file, after its name.
STATE_FIELD = 0
FAULT_FIELDS = (7, 9)
TIME_FIELDS = (11, 12)
HALTED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)


class Sign(IntEnum):
    SILENT = 0  # Stopped, gone or out of reach.
    WAITING = 1  # Alive, and no further than at the last look.
    WORKING = 2


@dataclass(frozen=True)
class ThreadUse:
    is_runnable: bool  # On a core, or in line for one: then the host is busy, and it is fine.
    page_faults: int
    cpu_s: float

    @classmethod
    def read(cls, pid: int, thread: int) -> Self:
        try:
            stat = Path(f"/proc/{pid}/task/{thread}/stat").read_bytes()
        except OSError:  # Only Linux tells.
            return cls(is_runnable=True, page_faults=0, cpu_s=0.0)
        fields = stat.rpartition(b")")[2].split()
        return cls(
            is_runnable=fields[STATE_FIELD] == b"R",
            page_faults=sum(int(fields[place]) for place in FAULT_FIELDS),
            cpu_s=sum(int(fields[place]) for place in TIME_FIELDS) / os.sysconf("SC_CLK_TCK"),
        )


class Probe:
    """Looks at a process on this node, with no help from that process's interpreter."""

    def __init__(self, pulse: Pulse) -> None:
        self._pulse = pulse
        self._process: psutil.Process | None = None
        self._use: ThreadUse | None = None
        self._beats = -1
        self._cpu_s_at_beat = 0.0

    def look(self) -> Sign:
        try:
            self._process = self._process or psutil.Process(self._pulse.pid)
            if self._process.status() in HALTED:
                return Sign.SILENT
            cores = self._process.cpu_percent() / 100  # Since the last look.
        except psutil.NoSuchProcess:
            return Sign.SILENT
        return Sign.WORKING if self._is_working(cores) else Sign.WAITING

    def _is_working(self, cores: float) -> bool:
        pulse = self._pulse
        use = ThreadUse.read(pulse.pid, pulse.thread)
        # The thread may be asleep while a pool of others works for it.
        has_run = use.is_runnable or use != self._use or cores > BUSY_SHARE
        self._use = use
        if pulse.beats != self._beats:
            self._beats = pulse.beats
            self._cpu_s_at_beat = use.cpu_s
            return True
        match pulse.phase:
            case Phase.STARTING | Phase.LOADING:
                return True
            case Phase.BOOKKEEPING:
                return has_run and use.cpu_s - self._cpu_s_at_beat < BOOKKEEPING_CPU_S
            case Phase.CPU_STEP:
                return has_run
            case Phase.GPU_STEP:
                return pulse.is_compiling


class Watchdog:
    """Judges processes that work together: they hang if one is silent, or if all of them wait.

    Being late only turns traffic away, and ends with the next good sign. Being hung is final.
    """

    def __init__(self, timeout_s: float, processes: int = 1) -> None:
        self._timeout_s = timeout_s
        self._silent_s = [0.0] * processes
        self._waited_s = 0.0
        # A GPU's step looks like a wait. Steps grow slowly with the context, so each may take as
        # long as the slowest of late before it counts.
        self._usual_s = 0.0
        self._noted_at = time.monotonic()

    def note(self, signs: Sequence[Sign], *, work_is_due: bool = True) -> None:
        """Call it a few times a second."""
        before, self._noted_at = self._noted_at, time.monotonic()
        gap_s = min(self._noted_at - before, LONGEST_GAP_S)
        for index, sign in enumerate(signs):
            self._silent_s[index] = self._silent_s[index] + gap_s if sign is Sign.SILENT else 0.0
        if Sign.WORKING in signs or not work_is_due:
            self._usual_s = max(self._usual_s - gap_s * FORGETTING, self._waited_s)
            self._waited_s = 0.0
        elif Sign.SILENT not in signs:
            self._waited_s += gap_s

    @property
    def is_late(self) -> bool:
        return self._overdue_s > self._timeout_s * LATE_SHARE

    @property
    def is_hung(self) -> bool:
        return self._overdue_s > self._timeout_s

    def describe(self, names: Sequence[str]) -> str:
        silent_s = max(self._silent_s)
        if silent_s >= self._overdue_s:
            return f"{names[self._silent_s.index(silent_s)]} has not answered for {silent_s:.0f} s"
        return (
            f"the work has made no progress for {self._waited_s:.0f} s; "
            "if a step can take this long, raise hang_timeout_s"
        )

    @property
    def _overdue_s(self) -> float:
        return max(*self._silent_s, self._waited_s - self._usual_s)
