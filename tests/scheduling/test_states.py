"""Where the prefix cache hits for Qwen3.5's sizes, beside a dense model. Nothing is computed."""

import random

import numpy as np
import pytest

from benchmarks.shapes import save_shape
from benchmarks.workloads import Workloads
from engine import EngineConfig
from engine.driver.loop import Driver
from engine.frontend.model_info import ModelInfo
from engine.protocol.messages import SCORE
from engine.protocol.steps import StepResult
from engine.runtime.cache import block_bytes
from engine.runtime.memory import GIB, count_slots
from engine.scheduling import partings
from tests.driver.toy import EOS, drain, request

HYBRID = "qwen3.5-35b-a3b-fp8"
WORD = 20  # What the model always says.
THINK = [21, 22]


class Talker:
    """Workers that compute nothing."""

    def __init__(self, setup):
        self.blocks = setup.config.num_gpu_blocks_override
        self.slots = setup.config.max_num_seqs or 256
        self.results = []

    def send(self, step):
        samples = np.zeros((step.samples.sum(), 1), SCORE)
        samples["token"] = WORD
        scores = [np.zeros((each.count, 1 + each.k), SCORE) for each in step.scorings]
        self.results.append(StepResult(samples, scores))

    def collect(self):
        return self.results.pop(0)

    def check(self):
        pass


@pytest.fixture
def start(tmp_path):
    def start(shape, blocks=50_000, **settings):
        folder = save_shape(shape, tmp_path / shape)
        settings |= {"skip_tokenizer_init": True, "max_model_len": 32768}
        config = EngineConfig(model=folder, num_gpu_blocks_override=blocks, **settings)
        return Driver(ModelInfo.load(config, "cuda").driver_setup, Talker)

    return start


def text(length, seed):
    return random.Random(seed).choices(range(100, 30000), k=length)


def ask(driver, *prompts, max_tokens=1, **params):
    """The cached tokens of prompts that arrive together."""
    for name, prompt in enumerate(prompts):
        driver.add(request(name, prompt, max_tokens, **params))
    cached = {int(delta.request_id): delta.cached_tokens for delta in drain(driver)}
    return [cached[name] for name in range(len(prompts))]


@pytest.mark.parametrize("drops_thinking", [False, True])
def test_a_conversation_finds_nine_tenths_of_what_a_dense_model_does(start, drops_thinking):
    found = []
    for driver in start("1b"), start(HYBRID):
        history, cached = [], 0
        for turn in range(10):
            history += text(1000, turn)
            # Each prompt ends just past a page, inside what the template may drop.
            history += text((1 - len(history) - len(THINK)) % 16, turn)
            cached += ask(driver, history + THINK, max_tokens=1000)[0]
            history += ([] if drops_thinking else THINK) + [WORD] * 1000 + [EOS]
        assert len(history) > 20_000
        found.append(cached)
    dense, hybrid = found
    assert 0.99 * dense < hybrid <= dense


def test_a_repeated_prompt_computes_its_last_two_pages_at_most(start):
    driver = start(HYBRID)
    assert [ask(driver, text(1000, 0))[0] for _ in range(3)] == [0, 976, 976]


@pytest.mark.parametrize(("end", "expected"), [([EOS], [0, 496, 496]), ([], [0, 0, 496])])
def test_a_system_prompt_is_found_at_once_if_its_end_is_marked(start, end, expected):
    driver = start(HYBRID)
    prompts = [text(500, 0) + end + text(200, seed) for seed in range(1, 4)]
    assert [ask(driver, prompt)[0] for prompt in prompts] == expected


def test_a_second_question_about_a_long_text_finds_most_of_it(start):
    driver = start(HYBRID)
    prompts = [text(20_000, 0) + text(200, seed) for seed in range(1, 4)]
    assert [ask(driver, prompt)[0] for prompt in prompts] == [0, 16384, 20_000]


def test_the_choices_of_questions_compute_each_question_once_in_full_steps(start):
    prompts = [prompt for prompt, _ in Workloads(30000).choices()]
    driver = start(HYBRID)
    ask(driver, *prompts, prompt_logprobs=1)
    stats = driver.stats()
    assert stats.computed_tokens == 64 * (1032 + 3 * 24)
    assert stats.steps <= stats.computed_tokens // 8192 + 2


def test_in_a_full_pool_each_prompt_is_still_computed_once_for_its_choices(start):
    driver = start(HYBRID, blocks=2500)  # Some ten sequences.
    for name in range(12):
        driver.add(request(name, text(1025, name), 5 + 7 * name % 11, n=6))
    drain(driver)
    stats = driver.stats()
    assert stats.computed_tokens - stats.generated_tokens == 12 * 1024
    assert stats.free_pages == stats.pages


def test_an_urgent_request_does_not_wait_for_a_patient_ones_snapshot(start):
    driver = start(HYBRID)
    driver.add(request("patient", text(30_000, 0), 1, priority=1))
    driver.turn()
    driver.add(request("urgent", text(20_000, 0), 1))
    assert [delta.request_id for delta in drain(driver)] == ["urgent", "patient"]


def test_of_two_equal_snapshots_the_one_that_can_be_found_is_kept(start):
    driver = start(HYBRID, max_num_seqs=2)
    prompt = text(10_000, 0)
    driver.add(request("patient", prompt, 50, priority=1))
    driver.add(request("waiting", prompt, 1, priority=2))
    driver.turn()
    driver.add(request("urgent", prompt, 50))  # It won't await the patient one's snapshot.
    for _ in range(10):
        driver.turn()
    stats = driver.stats()
    assert (stats.running, stats.waiting) == (2, 1)
    pages = (2 * 10_000 - 8192) // 16  # The urgent one began at 8,192.
    assert (stats.pages - stats.free_pages - pages) // 201 == 3  # Their own states and a snapshot.


def test_one_step_hashes_only_so_much_of_the_prompts_that_wait(start, monkeypatch):
    monkeypatch.setattr(partings, "LOOK_AHEAD_PAGES", 2000)
    driver = start(HYBRID)
    for name in range(10):
        driver.add(request(name, text(16_001, name), 1))
    driver.turn()
    assert len(driver.scheduler.cache.states.partings._seen) == 1  # The other has begun.


@pytest.mark.parametrize(("gib", "slots"), [(10, 256), (30, 512), (60, 1024)])
def test_there_are_slots_for_as_many_states_as_fit(tmp_path, gib, slots):
    config = EngineConfig(model=save_shape(HYBRID, tmp_path), skip_tokenizer_init=True)
    setup = ModelInfo.load(config, "cuda").setup
    state_bytes = setup.cache_layout.state_pages * block_bytes(setup)
    assert state_bytes == pytest.approx(30 * 4 * (32 * 128 * 128 + 3 * 8192), rel=0.01)
    assert count_slots(setup, gib * GIB) == slots
