"""A short run of `benchmarks.soak` with faults. It shows a fast leak; a slow one needs longer."""

import json
import sys

import pytest

from benchmarks.faults import FAULTS
from tests.cluster.running import Running

pytestmark = [pytest.mark.slow, pytest.mark.fault, pytest.mark.timeout(900)]


def test_mixed_traffic_under_faults_is_answered_and_leaves_no_page_or_memory_taken(checkpoints):
    flags = ["--faults", "--calm-seconds", 10, "--minutes", 4, "--pool-pages", 8192]
    command = [sys.executable, "-m", "benchmarks.soak", checkpoints[0], *flags, "--device", "cpu"]
    with Running(command) as soak:
        assert soak.process.wait() == 0, soak.output
        result = json.loads(soak.printed(r"(?ms)^\{.*^\}")[0])
    assert result["outcomes"].keys() >= {*FAULTS, "answered", "refused", "batches"}
    assert result["moves"] > 0
