"""Runs `quire serve` for a benchmark, and weighs its processes."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.shapes import SHAPES, save_shape


@contextmanager
def serving(model: str, flags: Sequence[str]) -> Iterator[str]:
    """Run `quire serve` on a free port, and give its URL."""
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "log"), "w+") as log:
        if model in SHAPES:
            model = str(save_shape(model, Path(scratch, model)))
        folder = Path(model)
        if folder.is_dir() and not [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
            flags = ["--load-format", "dummy", *flags]
        if folder.is_dir() and not list(folder.glob("tokenizer*")) and "--tokenizer" not in flags:
            flags = ["--skip-tokenizer-init", *flags]
        command = [sys.executable, "-m", "cluster", "serve", model, "--port", "0"]
        command += ["--batch-dir", scratch, *flags]
        server = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            while not (ready := re.search(r"Serving .* at (\S+)\n", Path(log.name).read_text())):
                if server.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.1)
            yield ready[1]
        finally:
            server.terminate()
            server.wait()


def server_bytes() -> int:
    """The resident memory of all that `serving` started."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += child.memory_info().rss
    return total
