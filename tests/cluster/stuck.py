"""Makes a real driver or rank get stuck when a test says so, while its other threads live on."""

import os
import signal

SLEEP = signal.SIGUSR1  # As in a deadlock.
LOOP = signal.SIGUSR2
HANDLERS = """
import signal, time

def loop(*_):
    while True:
        pass

signal.signal(signal.SIGUSR1, lambda *_: time.sleep(1e6))
signal.signal(signal.SIGUSR2, loop)
"""


def arm_new_processes(monkeypatch, folder):
    """Every Python that starts from now on obeys `SLEEP` and `LOOP` in its main thread."""
    (folder / "sitecustomize.py").write_text(HANDLERS)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
