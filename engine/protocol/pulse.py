"""What a driver or a rank is doing, in a few words of memory that another process reads.

This is the heartbeat. A thread that sent one would fall silent whenever an import, a compile or a
load held the GIL, and would go on beating while the work was stuck.
"""

import mmap
import os
import tempfile
import threading
from contextlib import suppress
from enum import IntEnum
from typing import Self

MEMORY_FOLDER = "/dev/shm"  # A write to a disk's mapped page can wait for the disk.
PID, THREAD, BEATS, PHASE, COMPILING, RANKS_LATE = WORDS = range(6)
WORD_BYTES = 8


class Phase(IntEnum):
    STARTING = 0  # Launching workers, which may take any time.
    LOADING = 1  # Obeying a command, which may too.
    BOOKKEEPING = 2  # It takes little CPU time, so a thread that runs on and on is in a loop.
    CPU_STEP = 3  # The thread runs for as long as it has work.
    GPU_STEP = 4  # It may be spinning on a stuck kernel, so running proves nothing.


class Pulse:
    """The watched process writes it, and its watcher only reads."""

    def __init__(self, path: str) -> None:
        self.path = path
        with open(path, "r+b") as file:
            self._words = memoryview(mmap.mmap(file.fileno(), length=0)).cast("Q")

    @classmethod
    def create(cls) -> Self:
        folder = MEMORY_FOLDER if os.access(MEMORY_FOLDER, os.W_OK) else None
        with tempfile.NamedTemporaryFile(prefix="quire-pulse-", dir=folder, delete=False) as file:
            file.write(bytes(len(WORDS) * WORD_BYTES))
        return cls(file.name)

    def unlink(self) -> None:
        """Those that have opened it keep it."""
        with suppress(FileNotFoundError):
            os.unlink(self.path)

    def claim(self) -> None:
        """Make the calling thread the one that is watched."""
        self._words[THREAD] = threading.get_native_id()
        self._words[PID] = os.getpid()

    def beat(self) -> None:
        self._words[BEATS] += 1

    def enter(self, phase: Phase) -> None:
        """This is a beat too."""
        self._words[PHASE] = phase
        self._words[BEATS] += 1

    @property
    def pid(self) -> int:
        """0 until it is claimed."""
        return self._words[PID]

    @property
    def thread(self) -> int:
        return self._words[THREAD]

    @property
    def beats(self) -> int:
        return self._words[BEATS]

    @property
    def phase(self) -> Phase:
        return Phase(self._words[PHASE])

    @property
    def is_compiling(self) -> bool:
        return bool(self._words[COMPILING])

    @is_compiling.setter
    def is_compiling(self, value: bool) -> None:
        self._words[COMPILING] = value

    @property
    def ranks_are_late(self) -> bool:
        """A driver's word on its ranks."""
        return bool(self._words[RANKS_LATE])

    @ranks_are_late.setter
    def ranks_are_late(self, value: bool) -> None:
        self._words[RANKS_LATE] = value
