"""The driver and scheduler under seeded mixes of arrivals, aborts, preemptions and crashes."""

import random
from collections import defaultdict
from dataclasses import replace

import pytest

from engine.driver import guidance
from engine.protocol.commands import ResetPrefixCache, UpdateWeights
from engine.protocol.messages import Pooling
from engine.scheduling import partings, states, tier
from tests.driver import toy
from tests.driver.toy import EOS, add, check_choice, drain, held_by, request, start

# Each layer's window. The fourth makes three groups, and the last two have no full layer.
WINDOWS = [[None], [None], [5, None], [3, 3, None], [1, None, 7], [6], [2, 9]]
PATTERNS = [None, None, None, "ab[cd][a-k]efgh[ij]kkk", "[a-k][ab]ccccccccc[a-k][a-k]", "abc"]


@pytest.mark.parametrize(
    ("seed", "state_pages", "has_tier", "drafts"),
    [(seed, 0, False, 0) for seed in range(400)]
    + [(seed, 1 + seed % 3, False, 0) for seed in range(400, 700)]
    + [(seed, seed % 2 * (1 + seed % 3), True, 0) for seed in range(700, 850)]
    + [(seed, seed % 2 * (1 + seed % 3), seed % 5 == 0, 1 + seed % 7) for seed in range(850, 1000)],
)
def test_any_mix_gives_each_sequence_its_own_output_and_leaks_no_page(
    seed, state_pages, has_tier, drafts, monkeypatch
):
    monkeypatch.setattr(states, "STRIDE", 5)
    monkeypatch.setattr(partings, "UNSURE_TAIL", 2)
    monkeypatch.setattr(partings, "INTERVAL", 12)
    monkeypatch.setattr(partings, "LOOK_AHEAD", 3)
    monkeypatch.setattr(tier, "SAVES_IN_MARGIN", 1)
    draw = random.Random(seed)
    after, size = draw.choice([None, 9, 16]), draw.choice([1, 4])
    crashes, windows = draw.choice([0, 0, 0.01]), draw.choice(WINDOWS)
    # Where every layer slides, the pool may be shorter than a sequence.
    pools = [48, 64, 400] if None in windows else [12, 24, 400]
    host_blocks = 0
    if has_tier:  # It may be smaller than the pool, or than a sequence.
        pools = pools[:2]
        host_blocks = draw.choice([8, 40, 400, 400]) // size + state_pages
    if draw.random() < 0.3:  # No turn has time for all masks, or room for all forced text.
        for name, value in {"ROUND": 1, "PATIENCE_SECONDS": -1, "LEAST_ALLOWANCE": 2}.items():
            monkeypatch.setattr(guidance, name, value)
    driver = start(
        draw.choice([1, 3, 16, 200]),
        after,
        lambda: draw.random() < crashes,
        windows=windows,
        state_pages=state_pages,
        has_text=True,
        block_size=size,
        num_gpu_blocks_override=draw.choice(pools) // size + state_pages,
        prompt_lookup=draw.random() < 0.4 and not drafts,
        speculative_config=toy.drafting(drafts) if drafts else None,
        max_num_seqs=draw.choice([1, 3, 8]),
        enable_prefix_caching=draw.random() < 0.8 or has_tier,
        host_blocks=host_blocks,
    )
    stems = [draw.choices(range(EOS), k=20) for _ in range(5 if has_tier else 2)]
    requests, ended, deltas = {}, set(), []
    for name in map(str, range(14)):
        prompt = draw.choice(stems)[: draw.randint(1, 20)]
        prompt += [draw.randrange(EOS)] * draw.randint(0, 4)
        requests[name] = request(
            name,
            prompt,
            draw.choice([0, 1, 5, 24]),
            n=draw.choice([1, 1, 3]),
            stream=draw.random() < 0.5,
            priority=draw.choice([0, 0, 1, 2, -1]),
            tenant=draw.choice("aab"),
            call=draw.choice([None, "x", "y"]),
            pattern=draw.choice(PATTERNS),
            ignore_eos=draw.random() < 0.7,
            logprobs=draw.choice([None, 0]),
            prompt_logprobs=draw.choice([None, 0]),
        )
        if requests[name].max_tokens == 0 and requests[name].params.n == 1:
            pooling = Pooling(start=(seed + int(name)) % len(prompt))
            requests[name] = replace(requests[name], pooling=pooling)
        add(driver, requests[name])
        for _ in range(draw.choice([0, 0, 1, 9])):
            deltas += driver.turn()
        if has_tier and draw.random() < 0.05:
            driver.control(ResetPrefixCache())
        if draw.random() < 0.5:
            driver.abort(victim := draw.choice(list(requests)))
            deltas += driver.turn()
            own = [delta for delta in deltas if delta.request_id == victim]
            if victim in ended or any(delta.error for delta in own) or draw.random() < 0.4:
                ended.add(victim)
            elif rest := requests[victim].after(own):
                add(driver, rest)
    by_choice = defaultdict(list)
    for delta in deltas + drain(driver):
        by_choice[delta.request_id, delta.choice].append(delta)
        if delta.error:
            assert delta.error_kind == "CrashError"
            ended.add(delta.request_id)
    for name in requests.keys() - ended:
        for choice in range(requests[name].params.n):
            check_choice(requests[name], choice, by_choice[name, choice], after or 99)
            tokens = [token for delta in by_choice[name, choice] for token in delta.token_ids]
            assert "".join(delta.text for delta in by_choice[name, choice]) == toy.spell(tokens)
    stats = driver.stats()
    assert (stats.free_pages, stats.waiting_tokens) == (stats.pages, 0)
    leftovers, score_tables = held_by(driver)
    assert leftovers == []
    assert {len(table) for table in score_tables} <= {size}
    assert len(score_tables) <= (stats.pages + stats.host_pages) * len(windows)
    driver.close()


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
    monkeypatch.setattr(toy, "VOCAB", 100)
    monkeypatch.setattr(toy, "next_token", lambda seen, *_: len(seen) % 4 or 20 + len(seen))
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
        driver.control(UpdateWeights(weights))
    driver.add(request("a", [1], 3))
    assert drain(driver)[0].weights_version == 4
    assert driver._workers.updates == ["folder", {"a": 2, "b": 1}]
