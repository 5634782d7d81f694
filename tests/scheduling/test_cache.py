"""The scheduler at a real model's size, with no model behind it."""

import numpy as np

from benchmarks.shapes import save_shape
from engine import EngineConfig
from engine.frontend.model_info import ModelInfo
from engine.protocol.messages import SCORE
from engine.protocol.steps import StepResult
from engine.scheduling.cache import Cache
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Slots
from tests.driver.toy import request

LENGTH = 32_000


def test_gemma3_27b_holds_four_long_sequences_where_one_would_fit_with_every_page_kept(tmp_path):
    config = EngineConfig(model=save_shape("gemma3-27b", tmp_path), skip_tokenizer_init=True)
    setup = ModelInfo.load(config, "cuda").setup
    layout = setup.cache_layout
    whole_sequence = LENGTH * 62 * 2 * 16 * 128
    blocks = whole_sequence // layout.block_elements
    scheduler = Scheduler(Cache(layout, blocks, 8), Slots(8, LENGTH), token_budget=8192)
    for name in range(4):
        scheduler.add(request(name, [name] * (LENGTH - 100), 100), weights_version=0)
    while plan := scheduler.plan({}):
        samples = np.zeros((plan.step.samples.sum(), 1), SCORE)
        list(scheduler.commit(plan, StepResult(samples, [])))
    assert scheduler.slots.known[scheduler.slots.order].tolist() == [LENGTH] * 4
    assert scheduler.preemptions == 0
