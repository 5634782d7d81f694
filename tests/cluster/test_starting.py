"""`quire serve` on a Ray of its own, when parts of that Ray fail to start or stop."""

import re
import ssl
from contextlib import suppress

import httpx
import psutil
import pytest

from tests.certificates import make_certificate
from tests.cluster.running import QUIRE, Running, eventually, quire

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
SMALL = ["--port", 0, "--device", "cpu", "--num-gpu-blocks-override", 64]


def kill_first(running, title):
    """As Ray does to a process that misses its deadline."""
    for process in eventually(lambda: running.processes(title)):
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.fault
def test_a_start_is_tried_again_and_the_end_of_ray_gets_one_line(checkpoints, tmp_path):
    certfile, keyfile = make_certificate(tmp_path)
    flags = ["--ssl-certfile", certfile, "--ssl-keyfile", keyfile, "--batch-dir", tmp_path / "b"]
    with Running([*QUIRE, "serve", checkpoints[0], *SMALL, *flags]) as running:
        kill_first(running, "ray::HAProxyManager")
        url = running.printed(r"Serving .* at (https://\S+)\n")[1]
        assert "Trying again" in running.output
        trust = ssl.create_default_context(cafile=certfile)
        assert httpx.get(f"{url}/health", verify=trust, timeout=60).status_code == 200

        kill_first(running, "gcs/gcs_server")
        assert running.process.wait(60) == 1
        assert "Traceback" not in running.output
        assert running.output.splitlines()[-1].startswith("quire: Ray has stopped")
        eventually(lambda: not running.processes())


def test_a_ray_that_never_starts_gets_three_tries_and_one_line(checkpoints):
    result = quire("serve", checkpoints[0], *SMALL, RAY_TMPDIR="/dev/null")
    assert result.returncode == 1
    pattern = r"\d\d:.*\n(\d\d:.*Trying again.*\n){2}quire: .*Not a directory.*\n"
    assert re.fullmatch(pattern, result.stderr), result.stderr
