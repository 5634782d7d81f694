"""A small process beside each rank, which tells the driver how that rank is.

The driver may be on another node, and a rank can't speak for itself while something holds its GIL.
"""

import selectors
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from engine.driver.watchdog import Probe
from engine.protocol.pulse import Pulse

QUESTION = b"?"  # The answer is one byte too: a `Sign`.


def post_sentry(link: socket.socket) -> tuple[Pulse, subprocess.Popen[bytes]]:
    """Have the calling thread watched, for as long as the `Popen` is held and the link is open."""
    pulse = Pulse.create()
    pulse.claim()
    # Our own folder goes first, so that a user's engine.py can't hide this package.
    program = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); "
        "from cluster.ranks.sentry import main; main()"
    )
    with link:
        sentry = subprocess.Popen(
            [sys.executable, "-P", "-c", program, pulse.path, str(link.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[link.fileno()],
        )
    assert sentry.stdout is not None
    sentry.stdout.readline()  # Or the time that it takes to start would count as silence.
    return pulse, sentry


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The driver decides when to stop.
    path, descriptor = sys.argv[1:]
    pulse = Pulse(path)
    pulse.unlink()
    probe = Probe(pulse)
    link = socket.socket(fileno=int(descriptor))
    link.setblocking(True)
    selector = selectors.DefaultSelector()
    selector.register(link, selectors.EVENT_READ)
    selector.register(sys.stdin, selectors.EVENT_READ)  # It wakes only when the rank has ended.
    with suppress(OSError):
        print("posted", flush=True)
        while True:
            has_rank_ended = any(key.fileobj is not link for key, _ in selector.select())
            if has_rank_ended or not link.recv(len(QUESTION)):
                break
            link.sendall(bytes([probe.look()]))
