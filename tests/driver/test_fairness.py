"""What one request may cost the others: memory, turns, preemptions and the driver's time."""

import random
from itertools import pairwise

import pytest
from llguidance.numpy import fill_next_token_bitmask_par

from engine.driver import guidance
from engine.scheduling import hashes
from tests.driver.toy import EOS, add, check_choice, drain, held_by, request, start, turns_until


def test_cached_pages_keep_their_own_scores_and_not_their_requests_tables():
    driver, context = start(budget=200), [1, 2, 3, 4] * 10
    for ending in range(10):
        driver.add(request(ending, context + [ending] * 4, 0, prompt_logprobs=0))
        drain(driver)
    _, tables = held_by(driver)
    assert sum(map(len, tables)) == len(context) + 10 * 4


def test_an_urgent_prompt_is_computed_ahead_of_a_patient_one_that_has_begun():
    driver = start(budget=4)
    driver.add(request("patient", [1] * 60, 1, priority=1))
    driver.turn()
    driver.add(request("urgent", [2] * 3, 1))
    assert turns_until(driver, "urgent") == 2
    assert [delta.request_id for delta in drain(driver)] == ["patient"]
    assert driver.stats().preemptions == 0


def test_urgent_requests_whose_prefix_is_held_preempt_nobody_while_their_own_pages_fit():
    driver, prefix = start(budget=200, num_gpu_blocks_override=20), [1, 2, 3, 4] * 10
    driver.add(request("patient", [*prefix, 5], 12, priority=1, ignore_eos=True))
    driver.turn()
    for name in range(5):
        driver.add(request(name, [*prefix, name], 2))
    assert len(drain(driver)) == 6
    assert driver.stats().preemptions == 0


def test_nobody_is_preempted_for_a_request_that_would_still_not_fit():
    driver = start(budget=200, num_gpu_blocks_override=16)
    driver.add(request("first", [1] * 40, 8, ignore_eos=True))
    driver.add(request("patient", [2], 6, priority=1, ignore_eos=True))
    driver.turn()
    driver.add(request("second", [3] * 40, 1))
    assert [delta.request_id for delta in drain(driver)] == ["patient", "first", "second"]
    assert driver.stats().preemptions == 0


def test_a_preempted_output_is_hashed_once_however_long_it_waits(monkeypatch):
    made, chain_hashes = [], hashes.chain_hashes

    def counted(*arguments):
        made.extend(new := chain_hashes(*arguments))
        return new

    monkeypatch.setattr(hashes, "chain_hashes", counted)
    driver = start(num_gpu_blocks_override=16)
    for first in (1, 2):
        driver.add(request(first, [first], 60, ignore_eos=True))
    drain(driver)
    assert driver.stats().preemptions > 0
    assert len(made) == len(set(made)) == 2 * 15


@pytest.mark.parametrize("opening", ["", "[ab]"], ids=["at once", "later"])
def test_a_turn_takes_a_bounded_part_of_a_long_forced_text(opening, monkeypatch):
    masks, fill = [], fill_next_token_bitmask_par
    monkeypatch.setattr("engine.grammar.masks.UNAIDED_SECONDS", -1)
    monkeypatch.setattr(
        "engine.grammar.masks.fill_next_token_bitmask_par",
        lambda *a: (masks.extend(a[1]), fill(*a)),
    )
    driver = start(budget=200, has_text=True, max_length=400, num_gpu_blocks_override=2000)
    long = request("long", [1], 300, n=20, pattern=opening + "c" * 290)
    add(driver, long)
    driver.turn()
    driver.add(request("short", [2], 1))
    forced, deltas, others = [0], [], []
    while driver.busy:
        for delta in driver.turn():
            (deltas if delta.request_id == "long" else others).append((len(forced), delta))
        forced.append(driver.stats().forced_tokens)
    assert max(b - a for a, b in pairwise(forced[1:])) == 100
    assert [turn for turn, _ in others] == [2]
    # llguidance works out the whole rest of the text for each mask that it is asked for.
    assert len(masks) <= 2 * 20
    for _, delta in deltas:
        check_choice(long, delta.choice, [delta], 999)
    assert len(deltas) == 20


def test_choices_that_a_turn_has_no_time_for_wait_and_other_grammars_do_not(monkeypatch):
    monkeypatch.setattr(guidance, "PATIENCE_SECONDS", -1)
    driver = start(budget=200, has_text=True, num_gpu_blocks_override=400)
    many = request("many", [1], 1, n=3 * guidance.ROUND, pattern="[ab][ab]")
    add(driver, many)
    add(driver, request("one", [1], 1, pattern="[cd][cd]"))
    answered = [[delta.request_id for delta in driver.turn()] for _ in range(4)]
    assert [len(names) for names in answered] == [0, guidance.ROUND + 1, *[guidance.ROUND] * 2]
    assert "one" in answered[1]


def test_a_request_that_another_engine_accepted_is_refused_if_it_cannot_fit():
    driver = start(num_gpu_blocks_override=4)
    driver.add(request("a", [EOS] * 10, 7))
    assert [delta.error for delta in driver.turn()] == ["this engine holds 16 tokens at most"]


def test_nobody_is_preempted_for_pages_that_others_would_go_on_holding():
    driver, prefix = start(budget=200, num_gpu_blocks_override=24), [2] * 16
    driver.add(request("first", [1] * 40, 8, ignore_eos=True))
    for name in range(4):
        driver.add(request(name, [*prefix, name], 3, priority=1, ignore_eos=True))
    driver.turn()
    driver.add(request("second", [3] * 60, 1))
    assert drain(driver)[-1].request_id == "second"
    assert driver.stats().preemptions == 0


def test_a_sequence_that_found_no_room_is_not_looked_up_again_while_others_only_decode(monkeypatch):
    driver = start(budget=200, num_gpu_blocks_override=16)
    cache, look_ups = driver.scheduler.cache, []
    look_up = cache.look_up
    monkeypatch.setattr(cache, "look_up", lambda *given: (look_ups.append(1), look_up(*given))[1])
    driver.add(request("first", [1] * 20, 40, ignore_eos=True))
    driver.add(request("second", [2] * 60, 1))
    assert len(drain(driver)) == 2
    assert len(look_ups) <= 4


@pytest.mark.parametrize("windows", [[8, 8, None], [8]], ids=["some slide", "all slide"])
def test_a_shared_prefix_stays_usable_in_a_full_pool_after_the_window_has_left_it(windows):
    driver = start(windows=windows, max_length=200, num_gpu_blocks_override=40)
    draw = random.Random(0)
    prefix = draw.choices(range(EOS), k=80)
    for name in range(30):
        own = [name % EOS, name // EOS, *draw.choices(range(EOS), k=30)]
        driver.add(request(name, prefix + own, 30, ignore_eos=True))
    assert min(delta.cached_tokens for delta in drain(driver) if delta.request_id != "0") == 80
