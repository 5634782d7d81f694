"""What the child of a front end without Ray runs: the driver and its one worker."""

import logging
import pickle
import signal
import sys
from functools import partial

from engine.driver.process import serve_driver
from engine.protocol.pulse import Pulse


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The front end decides when to stop.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("quire").setLevel(logging.INFO)
    job = pickle.load(sys.stdin.buffer)
    pulse = Pulse(job.pulse)
    pulse.claim()
    from engine.runtime.watched_worker import WatchedWorker  # The front end waits for the claim.

    serve_driver(job, partial(WatchedWorker, pulse=pulse))
