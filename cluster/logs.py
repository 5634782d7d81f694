"""Quire's own log. Ray passes an actor's standard error on to the terminal that started it."""

import logging
import sys

logger = logging.getLogger("quire")


def show_logs() -> None:
    if not logger.handlers:
        # Serve diverts a replica's `sys.stderr` to a file.
        logger.addHandler(handler := logging.StreamHandler(sys.__stderr__))
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        logger.setLevel(logging.INFO)
        logger.propagate = False
