"""The GRPO example, as a user runs it, on the small real model."""

import re
import subprocess
import sys
from statistics import mean

import pytest

from tests.cluster.running import ROOT, environment, quire_serve

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def train(model, *words):
    """Checks that the reward rises. Returns the version that sampled each step's oldest token."""
    command = [sys.executable, ROOT / "examples" / "grpo.py", "--model", model, *words]
    output = subprocess.check_output(command, env=environment(QUIRE_ADMIN_KEY="boss"), text=True)
    print(output)
    steps = re.findall(r"reward (\S+), from version (\d+)", output)
    rewards = [float(reward) for reward, _ in steps]
    assert mean(rewards[-3:]) > mean(rewards[:2]) + 0.15
    return [int(version) for _, version in steps]


def test_the_reward_rises_in_one_process(real_model):
    assert train(real_model) == list(range(10))


def test_the_reward_rises_against_a_server_that_samples_ahead(real_model):
    flags = ["--standalone", "--admin-key", "boss", "--num-gpu-blocks-override", 256]
    with quire_serve(real_model, *flags) as server:
        versions = train(real_model, "--server", server.url)
    assert {step - version for step, version in enumerate(versions)} == {0, 1}
