"""What the child of a front end without Ray runs: the driver and its one worker."""

import logging
import pickle
import signal
import sys

from engine.driver.process import serve_driver


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The front end decides when to stop.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("quire").setLevel(logging.INFO)
    job = pickle.load(sys.stdin.buffer)
    from engine.runtime.worker import Worker  # The front end waits until the job is read.

    serve_driver(job, Worker)
