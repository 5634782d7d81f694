"""On real Ray, a request that kills its rank fails alone, and the updated weights stay."""

import psutil
import pytest

from cluster.ranks.workers import RayWorkers, launch_workers
from cluster.ray_support.embedded import embedded_ray
from engine import EngineConfig, SamplingParams
from engine.driver.loop import Driver
from engine.frontend.intake import Intake
from engine.frontend.model_info import ModelInfo
from engine.protocol.commands import UpdateWeights
from tests.driver.toy import drain

pytestmark = [pytest.mark.slow, pytest.mark.fault, pytest.mark.timeout(600)]
POISON = [9, 9, 9]


def kill_the_rank():
    for child in psutil.Process().children(recursive=True):
        if child.status() != psutil.STATUS_ZOMBIE and child.name().startswith("ray::Rank"):
            child.kill()


def test_a_request_that_kills_its_rank_fails_alone(checkpoints, monkeypatch):
    send, control = RayWorkers.send, RayWorkers.control
    kills_at_updates = iter([False, True])  # The second is the first replay.

    def send_and_crash(workers, step):
        if any(admission.tokens.tolist() == POISON for admission in step.admissions):
            kill_the_rank()
        send(workers, step)

    def control_and_crash(workers, command):
        if next(kills_at_updates, False):
            kill_the_rank()
        return control(workers, command)

    monkeypatch.setattr(RayWorkers, "send", send_and_crash)
    monkeypatch.setattr(RayWorkers, "control", control_and_crash)
    config = EngineConfig(model=checkpoints[0], device="cpu", num_gpu_blocks_override=128)
    info = ModelInfo.load(config, "cpu")
    intake = Intake(info, longest_sequence=100)
    params = SamplingParams(max_tokens=40, ignore_eos=True)
    others = [intake.request([5, number], params) for number in range(20)]
    bad = intake.request(POISON, params)

    def outcomes(driver, latecomers):
        for request in others:
            driver.add(request)
        deltas = [delta for _ in range(5) for delta in driver.turn()]
        for request in latecomers:
            driver.add(request)
        deltas += drain(driver)
        return {delta.request_id: delta.error_kind or delta.token_ids for delta in deltas}

    with embedded_ray(2):
        driver = Driver(info.driver_setup, launch_workers)
        try:
            driver.control(UpdateWeights(checkpoints[1]))
            undisturbed = outcomes(driver, [])
            assert outcomes(driver, [bad]) == undisturbed | {bad.id: "CrashError"}
            assert driver.stats().worker_restarts == 5
        finally:
            driver.close()
