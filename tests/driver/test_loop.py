"""The driver and scheduler under seeded mixes of arrivals, aborts, preemptions and crashes.

The worker here is a toy model whose every token and score is a hash of the whole context, read back
through the page table. One wrong, stale or unwritten KV entry changes all that follows it.
"""

import random
import zlib
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest

from engine import EngineConfig, SamplingParams
from engine.driver.loop import Driver, DriverSetup
from engine.protocol.messages import SCORE, Request
from engine.protocol.steps import StepResult, WorkerSetup, WorkersLost
from engine.scheduling.sequence import Sequence

VOCAB, EOS = 12, 11


def next_token(context, long_rope, key):
    """Mostly a copy of what came three before, so that some drafts hold."""
    draw = zlib.crc32(repr((context, long_rope, key)).encode())
    return context[-3] if len(context) > 2 and draw % 4 else draw // 4 % VOCAB


def score(context, long_rope):
    return -(zlib.crc32(repr((context, long_rope)).encode()) % 1000)


class ToyWorker:
    def __init__(self, setup, crash_at):
        self.setup, self.crash_at = setup, crash_at
        self.pages = setup.config.num_gpu_blocks_override
        self.slots, self.cache, self.results = {}, {}, deque()
        self.updates = []
        self.update_weights = self.updates.append

    def send(self, step):
        assert step.counts.sum() <= self.setup.token_budget
        assert step.samples.sum() <= self.setup.max_samples
        for entry in step.admissions:
            tokens, pages = dict(enumerate(entry.tokens.tolist())), dict(enumerate(entry.pages))
            self.slots[entry.slot] = SimpleNamespace(tokens=tokens, pages=pages, entry=entry)
        for slot, index, page in step.new_pages:
            self.slots[slot].pages[index] = page
        for slot, position, token in step.new_tokens:
            self.slots[slot].tokens[position] = token
        rows = [self.slots[slot] for slot in step.slots.tolist()]
        ends = (step.starts + step.counts).tolist()
        for row, start, end in zip(rows, step.starts.tolist(), ends, strict=True):
            for at in range(start, end):
                self.cache[self.place(row, at)] = row.tokens[at], at, row.entry.long_rope
        prompt_scores = [
            self.table([self.scored(rows[each.row], each.start + 1 + n) for n in range(each.count)])
            for each in step.scorings
        ]
        samples = []
        for row, end, count in zip(rows, ends, step.samples.tolist(), strict=True):
            for at in range(end - count + 1, end + 1):
                row.tokens[at] = next_token(
                    self.context(row, at), row.entry.long_rope, row.entry.key
                )
                samples.append(self.scored(row, at))
        self.results.append(StepResult(self.table(samples), prompt_scores))

    def place(self, row, at):
        size = self.setup.config.block_size
        return row.pages[at // size], at % size

    def context(self, row, length):
        entries = [self.cache[self.place(row, at)] for at in range(length)]
        assert [entry[1:] for entry in entries] == [(n, row.entry.long_rope) for n in range(length)]
        return [entry[0] for entry in entries]

    def scored(self, row, at):
        return (
            row.tokens[at],
            score([*self.context(row, at), row.tokens[at]], row.entry.long_rope),
            1,
        )

    def table(self, entries):
        return np.array(entries, SCORE).reshape(-1, 1)

    def collect(self):
        if self.crash_at():
            raise WorkersLost("a test's crash")
        return self.results.popleft()

    def check(self):
        pass

    def close(self):
        pass


def start(budget=16, after=None, crash_at=lambda: False, **settings):
    config = EngineConfig(
        model="toy", **{"num_gpu_blocks_override": 64, "block_size": 4} | settings
    )
    setup = WorkerSetup(
        config=config, spec=SimpleNamespace(long_rope_after=after, vocab_size=VOCAB), device="cpu",
        dtype="float32", max_model_len=64, token_budget=budget, sampled_vocab=VOCAB,
    )  # fmt: skip
    return Driver(DriverSetup(setup, None, frozenset([EOS])), lambda s: ToyWorker(s, crash_at))


def request(name, prompt, max_tokens, *, stream=False, priority=0, salt=None, **params):
    params = SamplingParams(max_tokens=max_tokens, **params)
    return Request(
        id=str(name), prompt=prompt, params=params, max_tokens=max_tokens, seed=1, stream=stream,
        stop_ids=frozenset(() if params.ignore_eos else [EOS]), priority=priority, cache_salt=salt,
    )  # fmt: skip


def drain(driver):
    deltas = []
    for _ in range(20000):
        if not driver.busy:
            return deltas
        deltas += driver.turn()
    raise AssertionError("the driver never finished")


def check_choice(request, choice, deltas, after):
    key, tokens, scores = Sequence(request, choice, None, None, None).key, list(request.prompt), []
    while len(scores) < request.max_tokens and not (scores and tokens[-1] in request.stop_ids):
        long_rope = len(tokens) > after
        tokens.append(next_token(tokens, long_rope, key))
        scores.append(score(tokens, long_rope))
    assert [token for delta in deltas for token in delta.token_ids] == tokens[len(request.prompt) :]
    reason = "stop" if scores and tokens[-1] in request.stop_ids else "length"
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + [reason]
    if request.params.logprobs is not None:
        assert [x for delta in deltas for x in delta.scores.table["logprob"][:, 0]] == scores
    prompt_scores = [delta.prompt_scores for delta in deltas if delta.prompt_scores]
    assert len(prompt_scores) == (request.params.prompt_logprobs is not None and choice == 0)
    for sent in prompt_scores:
        prompt = request.prompt
        expected = [score(prompt[:end], len(prompt) > after) for end in range(2, len(prompt) + 1)]
        assert sent.table["logprob"][:, 0].tolist() == expected


@pytest.mark.parametrize("seed", range(150))
def test_any_mix_gives_each_sequence_its_own_output_and_leaks_no_page(seed):
    draw = random.Random(seed)
    after, size = draw.choice([None, 9, 16]), draw.choice([1, 4])
    crashes = draw.choice([0, 0, 0.01])
    driver = start(
        draw.choice([1, 3, 16, 200]),
        after,
        lambda: draw.random() < crashes,
        block_size=size,
        num_gpu_blocks_override=draw.choice([48, 64, 400]) // size,
        prompt_lookup=draw.random() < 0.4,
        max_num_seqs=draw.choice([1, 3, 8]),
        enable_prefix_caching=draw.random() < 0.8,
    )
    stems = [draw.choices(range(EOS), k=20) for _ in range(2)]
    requests, ended, deltas = {}, set(), []
    for name in map(str, range(14)):
        prompt = draw.choice(stems)[: draw.randint(1, 20)] + [draw.randrange(EOS)] * draw.randint(
            0, 4
        )
        requests[name] = request(
            name,
            prompt,
            draw.choice([0, 1, 5, 24]),
            n=draw.choice([1, 1, 3]),
            stream=draw.random() < 0.5,
            priority=draw.choice([0, 0, 1]),
            ignore_eos=draw.random() < 0.7,
            logprobs=draw.choice([None, 0]),
            prompt_logprobs=draw.choice([None, 0]),
        )
        driver.add(requests[name])
        for _ in range(draw.choice([0, 0, 1, 9])):
            deltas += driver.turn()
        if draw.random() < 0.2:
            driver.abort(victim := draw.choice(list(requests)))
            ended.add(victim)
    by_choice = defaultdict(list)
    for delta in deltas + drain(driver):
        by_choice[delta.request_id, delta.choice].append(delta)
        if delta.error:
            assert "crashed twice" in delta.error
            ended.add(delta.request_id)
    for name in requests.keys() - ended:
        for choice in range(requests[name].params.n):
            check_choice(requests[name], choice, by_choice[name, choice], after or 99)
    stats = driver.stats()
    assert (stats.free_pages, stats.waiting_tokens) == (stats.pages, 0)


@pytest.mark.parametrize("caching", [True, False])
def test_choices_compute_all_but_the_last_page_of_their_prompt_once(caching):
    driver = start(enable_prefix_caching=caching)
    driver.add(request("a", [1, 2, 3] * 11, 1, n=5))
    drain(driver)
    assert driver.stats().computed_tokens == 32 + 5


def test_scoring_requests_that_arrive_together_compute_their_context_once():
    driver = start(budget=200)
    for ending in range(4):
        driver.add(request(ending, [1, 2] * 20 + [ending] * 2, 0, prompt_logprobs=0))
    drain(driver)
    stats = driver.stats()
    assert (stats.steps, stats.computed_tokens) == (1, 42 + 3 * (4 + 2))


def test_a_salt_keeps_prefixes_apart():
    driver, cached = start(), []
    for name, salt in enumerate(["a", "b", None, "a"]):
        driver.add(request(name, list(range(9)), 1, salt=salt))
        cached += [delta.cached_tokens for delta in drain(driver)]
    assert cached == [0, 0, 0, 8]


def test_an_urgent_request_takes_the_slot_of_a_patient_one():
    driver = start(max_num_seqs=1)
    driver.add(request("patient", [1], 30, priority=1, ignore_eos=True))
    driver.turn()
    driver.add(request("urgent", [2], 3))
    assert [delta.request_id for delta in drain(driver)] == ["urgent", "patient"]


def test_a_request_fails_at_its_second_crash_and_a_waiting_one_goes_on():
    collects = iter([False, True, False, True])
    driver = start(max_num_seqs=1, crash_at=lambda: next(collects, False))
    for name in "ab":
        driver.add(request(name, [1], 9, ignore_eos=True))
    assert [(d.request_id, bool(d.error)) for d in drain(driver)] == [("a", True), ("b", False)]
    assert driver.stats().worker_restarts == 2


def test_prompt_lookup_takes_fewer_steps_on_repetitive_output():
    steps = []
    for lookup in (False, True):
        driver = start(prompt_lookup=lookup)
        driver.add(request("a", [1, 2, 3] * 3, 50, ignore_eos=True))
        drain(driver)
        steps.append(driver.stats().steps)
    assert steps[0] == 50
    assert steps[1] < 45


def test_prompt_lookup_seldom_makes_the_device_wait_for_matches_that_lead_nowhere(monkeypatch):
    # Every fourth token is new, and the three between are always the same.
    monkeypatch.setitem(globals(), "VOCAB", 100)
    monkeypatch.setitem(globals(), "next_token", lambda seen, *_: len(seen) % 4 or 20 + len(seen))
    driver, waits = start(prompt_lookup=True), []
    send = driver._workers.send
    driver._workers.send = lambda step: (waits.append(not driver._workers.results), send(step))
    driver.add(request("a", [20], 60, ignore_eos=True))
    drain(driver)
    assert 1 < sum(waits) <= 4


def test_replacement_workers_get_the_last_checkpoint_and_one_merged_set_of_tensors():
    collects = iter([True])
    driver = start(crash_at=lambda: next(collects, False))
    for weights in ({"old": 0}, "folder", {"a": 1, "b": 1}, {"a": 2}):
        driver.update_weights(weights, None)
    driver.add(request("a", [1], 3))
    assert drain(driver)[0].weights_version == 4
    assert driver._workers.updates == ["folder", {"a": 2, "b": 1}]
