"""Pauses, aborts and updates at any turn, on the toy model, which finds every stale page."""

import random
from dataclasses import replace

import pytest

from engine.errors import AbortedError, IncompleteWeightsError, RequestError
from engine.protocol.commands import (
    AbortRequests,
    Bucket,
    FinishUpdate,
    Pause,
    Resume,
    StartUpdate,
    UpdateWeights,
)
from engine.protocol.messages import Pooling
from tests.driver.toy import add, check_choice, drain, held_by, request, spell, start

MODELS = [
    {},
    {"windows": (None, 6)},
    {"state_pages": 2},
    {"prompt_lookup": True},
    {"num_gpu_blocks_override": 16},
]


def mixed_requests(rng):
    stem = [rng.randrange(11) for _ in range(20)]
    kinds = [{"logprobs": 0, "prompt_logprobs": 0}, {"n": 2}, {"pattern": "ab[a-k]cde[a-k][a-k]"}]
    requests = [
        request(name, stem[: rng.randrange(1, 21)], 20, stream=rng.random() < 0.5, **kind)
        for name, kind in enumerate(kinds * 2)
    ]
    return [replace(each, label=each.id) for each in requests]


def of_choice(deltas, request, choice):
    return [delta for delta in deltas if (delta.request_id, delta.choice) == (request.id, choice)]


def send(driver, *buckets):
    for command in (StartUpdate(), *map(Bucket, buckets), FinishUpdate()):
        version = driver.control(command)
    return version


@pytest.mark.parametrize("model", MODELS, ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_kept_requests_lose_nothing_and_are_stamped_as_they_were_sampled(model, seed):
    rng = random.Random(seed)
    driver = start(has_text=True, **model)
    requests = mixed_requests(rng)
    requests.append(replace(request("pooled", list(range(11)) * 3, 0), pooling=Pooling(start=1)))
    for each in requests:
        add(driver, each)
    deltas, sampled = [], []
    while driver.busy:
        deltas += [delta for _ in range(rng.randrange(1, 6)) for delta in driver.turn()]
        driver.control(Pause("keep", clear_cache=len(sampled) < 4 and rng.random() < 0.5))
        steps = driver.stats().steps
        deltas += driver.turn()
        assert (driver.busy, driver.stats().steps) == (False, steps)
        sampled.append(driver.stats().generated_tokens)
        if len(sampled) < 8:
            assert send(driver, {"a": 1}) == len(sampled)
        driver.control(Resume())
    for each in requests:
        for choice in each.choices:
            check_choice(each, choice, of_choice(deltas, each, choice), after=10**6)
    (pooled,) = of_choice(deltas, requests[-1], 0)  # It samples a token, which is dropped.
    versions = [version for delta in deltas for version in delta.token_versions]
    versions.append(pooled.weights_version)
    for version, count in enumerate(sampled[:7]):
        assert sum(each <= version for each in versions) == count
    assert held_by(driver)[0] == []


@pytest.mark.parametrize("model", MODELS, ids=str)
@pytest.mark.parametrize("turns", [0, 1, 2, 5, 9])
def test_an_aborted_request_ends_with_the_start_of_its_output(model, turns):
    requests = mixed_requests(random.Random(turns))
    undisturbed, driver = start(has_text=True, **model), start(has_text=True, **model)
    for each in requests:
        add(undisturbed, each)
        add(driver, each)
    whole = drain(undisturbed)
    deltas = [delta for _ in range(turns) for delta in driver.turn()]
    driver.control(AbortRequests(frozenset("012")))
    deltas += driver.turn() + drain(driver)
    reasons = set()
    for each in requests:
        for choice in each.choices:
            ours, theirs = (of_choice(both, each, choice) for both in (deltas, whole))
            tokens = [token for delta in ours for token in delta.token_ids]
            assert tokens == [token for delta in theirs for token in delta.token_ids][: len(tokens)]
            assert "".join(delta.text for delta in ours) == spell(tokens)
            if each.params.logprobs is not None:
                assert sum(len(delta.scores.table) for delta in ours) == len(tokens)
            (reason,) = [delta.finish_reason for delta in ours if delta.finish_reason]
            reasons.add((each.id in "012", reason == "abort"))
    assert (True, True) in reasons
    assert (False, True) not in reasons
    assert (driver.stats().free_pages, held_by(driver)[0]) == (driver.stats().pages, [])


def test_a_prompt_that_is_half_scored_starts_over_under_new_weights():
    driver = start()
    driver.add(request("a", list(range(11)) * 4, 0, prompt_logprobs=0))
    driver.turn()
    driver.control(Pause("keep", clear_cache=False))
    before = driver.stats().computed_tokens
    send(driver, {"a": 1})
    driver.control(Resume())
    drain(driver)
    assert (before, driver.stats().computed_tokens - before) == (16, 44)


def test_requests_that_waited_through_an_update_share_pages_with_later_ones():
    driver = start()
    driver.control(Pause())
    driver.add(request("a", list(range(9)), 1))
    send(driver, {"a": 1})
    driver.control(Resume())
    drain(driver)
    driver.add(request("b", list(range(9)), 1))
    assert drain(driver)[0].cached_tokens == 8


def test_an_aborted_embedding_fails_and_has_no_half_of_a_sum():
    driver = start()
    driver.add(replace(request("a", list(range(11)) * 4, 0), pooling=Pooling(start=0)))
    driver.turn()
    driver.control(Pause("abort"))
    (failure,) = driver.turn()
    with pytest.raises(AbortedError):
        failure.raise_error()


def test_ranks_that_replace_those_a_trainer_sent_to_serve_only_after_its_next_update():
    crashes = iter([True])
    driver = start(crash_at=lambda: next(crashes, False))
    send(driver, {"a": 1, "b": 1, "c": 1})
    driver.control(UpdateWeights({"c": 2}))
    driver.add(request("lost", [1], 3))
    (failure,) = drain(driver)
    with pytest.raises(IncompleteWeightsError, match=r"a rank was replaced.*all 2 weights"):
        failure.raise_error()
    assert driver._workers.updates == [{"c": 2}]
    assert send(driver, {"a": 3}, {"b": 3}) == 3
    driver.add(request("served", [1], 3, ignore_eos=True))
    assert drain(driver)[0].token_versions == [3] * 3


def test_a_paused_engine_holds_its_requests_until_a_new_trainer_has_mended_the_weights():
    driver = start()
    driver.add(request("a", [1], 9, ignore_eos=True))
    driver.turn()
    for command in (Pause("keep"), StartUpdate(), Bucket({"a": 1}), StartUpdate()):
        driver.control(command)
    with pytest.raises(RequestError, match="this update lacks a"):
        driver.control(FinishUpdate())
    assert (driver.turn(), send(driver, {"a": 2})) == ([], 1)
    driver.control(Resume())
    assert drain(driver)[0].token_versions == [0] + [1] * 8
