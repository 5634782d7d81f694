"""What a loss of the workers costs: whom it blames, how many restarts, and which weights."""

import itertools
import random
from collections import defaultdict

import pytest

from engine.driver.recovery import ATTEMPTS
from engine.errors import CrashError, RequestError, StartupError, WeightsChangedError
from engine.protocol.commands import Receipt, UpdateWeights
from engine.protocol.steps import WorkersLost
from tests.driver.toy import ToyWorker, add, check_choice, drain, held_by, request, start

POISON = [9, 9]
ROOMY = {"budget": 400, "num_gpu_blocks_override": 4000}


def poisoned(length=0):
    """Crashes the step that computes so many tokens of a sequence that begins with `POISON`."""
    return lambda contexts: any(each[:2] == POISON and len(each) >= length for each in contexts)


def crashing_at(*collects):
    count = itertools.count(1)
    return lambda: next(count) in collects


def streams(driver, count, max_tokens=40):
    made = [
        request(name, [name % 9, name // 9 % 9], max_tokens, ignore_eos=True, stream=True)
        for name in range(count)
    ]
    for each in made:
        driver.add(each)
    return made


def failures(requests, deltas):
    """The kind of error by request, having checked that all others are as if undisturbed."""
    failed = {delta.request_id: delta.error_kind for delta in deltas if delta.error}
    by_choice = defaultdict(list)
    for delta in deltas:
        by_choice[delta.request_id, delta.choice].append(delta)
    for each in requests:
        for choice in range(0 if each.id in failed else each.params.n):
            check_choice(each, choice, by_choice[each.id, choice], 999)
    return failed


def test_a_request_that_crashes_on_arrival_fails_alone_after_four_restarts():
    driver = start(poison=poisoned(), **ROOMY)
    others = streams(driver, 100)
    deltas = [delta for _ in range(5) for delta in driver.turn()]
    driver.add(request("bad", POISON, 9, n=3))
    deltas += drain(driver)
    assert failures(others, deltas) == {"bad": "CrashError"}
    assert driver.stats().worker_restarts == 4
    with pytest.raises(CrashError, match="crashed the workers twice while it ran alone"):
        next(delta for delta in deltas if delta.error).raise_error()


@pytest.mark.parametrize("place", [0, 37, 100])
def test_a_request_that_crashes_late_is_found_by_halving(place):
    driver = start(poison=poisoned(length=20), **ROOMY)
    requests = [request(name, [name % 9], 40, ignore_eos=True) for name in range(100)]
    requests.insert(place, request("bad", POISON, 40, ignore_eos=True))
    for each in requests:
        driver.add(each)
    assert failures(requests, drain(driver)) == {"bad": "CrashError"}
    assert driver.stats().worker_restarts <= 2 + 7 + 1  # To begin, to halve 101, and to be sure.


def test_the_search_holds_up_a_newcomer_for_a_few_tokens_of_each_group():
    driver = start(poison=poisoned(), max_length=600, **ROOMY)
    streams(driver, 7, max_tokens=500)
    driver.turn()
    driver.add(request("bad", POISON, 9))
    while driver.stats().worker_restarts < 2:
        driver.turn()
    driver.add(request("new", [1], 1))
    names = [delta.request_id for _ in range(70) for delta in driver.turn()]
    assert names.index("bad") < names.index("new")


@pytest.mark.parametrize("count", [1, 2, 30])
def test_losses_that_come_once_blame_nobody(count):
    driver = start(crash_at=crashing_at(3, 30, 80), max_length=200, **ROOMY)
    requests = streams(driver, count, max_tokens=150)
    assert failures(requests, drain(driver)) == {}
    assert driver.stats().worker_restarts == 3


def test_after_one_loss_all_go_on_together():
    driver = start(crash_at=crashing_at(3), **ROOMY)
    streams(driver, 30)
    while not driver.stats().worker_restarts:
        driver.turn()
    driver.turn()
    assert len(driver.turn()) == 30


def test_a_loss_at_any_point_of_a_search_blames_no_other():
    for collect in range(1, 80, 3):
        driver = start(crash_at=crashing_at(collect), poison=poisoned(), **ROOMY)
        others = streams(driver, 4)
        deltas = driver.turn()
        driver.add(request("bad", POISON, 9))
        assert failures(others, deltas + drain(driver)) == {"bad": "CrashError"}


def test_requests_that_crash_only_together_all_finish():
    driver = start(poison=lambda contexts: len(contexts) > 3, **ROOMY)
    requests = streams(driver, 8)
    assert failures(requests, drain(driver)) == {}


def test_a_request_that_crashes_only_now_and_then_is_found():
    steps = itertools.count(1)
    is_present = poisoned()
    driver = start(
        poison=lambda contexts: is_present(contexts) and next(steps) % 40 == 0,
        max_length=600,
        **ROOMY,
    )
    others = streams(driver, 3, max_tokens=500)
    driver.add(request("bad", POISON, 500, ignore_eos=True))
    assert failures(others, drain(driver)) == {"bad": "CrashError"}


@pytest.mark.parametrize("seed", range(60))
def test_in_any_mix_exactly_the_requests_that_crash_fail(seed):
    draw = random.Random(seed)
    driver = start(
        draw.choice([3, 16, 200]),
        poison=poisoned(length=draw.choice([2, 12])),
        has_text=True,
        num_gpu_blocks_override=draw.choice([16, 200]),
        max_num_seqs=draw.choice([2, 8, 32]),
        prompt_lookup=draw.random() < 0.4,
    )
    bad = set(map(str, draw.sample(range(16), 3)))
    requests, deltas = [], []
    for name in map(str, range(16)):
        is_bad = name in bad
        prompt = POISON * is_bad + draw.choices(range(9), k=draw.randint(2, 12))
        settings = {
            "n": draw.choice([1, 1, 3]),
            "stream": draw.random() < 0.5,
            "priority": draw.choice([0, 0, 1]),
            "tenant": draw.choice("ab"),
            "pattern": None if is_bad else draw.choice([None, "[ab]ccc[a-k][a-k]"]),
            "prompt_logprobs": draw.choice([None, 0]),
        }
        requests.append(request(name, prompt, 30, ignore_eos=True, **settings))
        add(driver, requests[-1])
        for _ in range(draw.choice([0, 1, 9])):
            deltas += driver.turn()
    assert failures(requests, deltas + drain(driver)) == dict.fromkeys(bad, "CrashError")
    assert held_by(driver)[0] == []
    driver.close()


def test_aborting_the_suspect_on_trial_lets_the_others_go_on():
    driver = start(poison=poisoned())
    driver.add(request("bad", POISON, 9))
    while not driver.stats().worker_restarts:
        driver.turn()
    others = streams(driver, 3)
    driver.abort("bad")
    assert failures(others, drain(driver)) == {}


def updated_driver(mishaps):
    """Its workers are lost at the first step, and each later set meets the next mishap."""
    launched = []

    class Unlucky(ToyWorker):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.mishap = next(mishaps, None) if launched else None
            if isinstance(self.mishap, StartupError):
                raise self.mishap
            launched.append(self)

        def control(self, command):
            if self.mishap and self.updates:
                if isinstance(self.mishap, RequestError):
                    return Receipt([], str(self.mishap))
                raise self.mishap
            return super().control(command)

    driver = start(crash_at=crashing_at(1), worker=Unlucky)
    driver.control(UpdateWeights("folder"))
    driver.control(UpdateWeights({"a": 1}))
    return driver, launched


@pytest.mark.parametrize("mishap", [WorkersLost("killed"), StartupError("killed as it loaded")])
def test_a_second_loss_while_new_workers_get_their_weights_is_survived(mishap):
    driver, launched = updated_driver(iter([mishap] * (ATTEMPTS - 1)))
    requests = streams(driver, 1)
    deltas = drain(driver)
    assert failures(requests, deltas) == {}
    assert {delta.weights_version for delta in deltas} == {2}
    assert [workers.updates for workers in launched if not workers.is_closed] == [
        ["folder", {"a": 1}]
    ]
    assert driver.stats().worker_restarts == ATTEMPTS


@pytest.mark.parametrize("mishap", [WorkersLost("the cause"), RequestError("the cause")])
def test_a_driver_whose_weights_never_load_again_ends_with_the_cause(mishap):
    driver, launched = updated_driver(itertools.repeat(mishap))
    streams(driver, 1)
    with pytest.raises(StartupError, match="the cause"):
        drain(driver)
    assert all(workers.is_closed for workers in launched)


@pytest.mark.parametrize("pattern", [None, "[a-k]" * 9], ids=["free", "grammar"])
def test_a_resumed_request_keeps_its_weights_version_or_fails(pattern):
    first, same, other = (start(has_text=True) for _ in range(3))
    for driver, version in ((first, 7), (same, 7), (other, 8)):
        driver.control(UpdateWeights("folder", version))
    whole = request("a", [1], 9, stream=True, ignore_eos=True, pattern=pattern)
    add(first, whole)
    begun = drain(first)[:3]
    for driver in (same, other):
        add(driver, whole.after(begun))
    rest = drain(same)
    assert failures([whole], begun + rest) == {}
    assert {delta.weights_version for delta in rest} == {7}
    (refusal,) = other.turn()
    with pytest.raises(WeightsChangedError, match=r"version 7.*version 8"):
        refusal.raise_error()
