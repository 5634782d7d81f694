"""The host tier's policy, on the toy model, which finds every page that is stale or on its way."""

import pytest

from engine.protocol.commands import Pause, ResetPrefixCache, Resume, UpdateWeights
from engine.scheduling.copies import CopyQueue
from tests.driver.toy import check_choice, drain, request, start, turns_until

CONTEXT = [1, 2, 3, 4, 5] * 6
each_model = pytest.mark.parametrize(
    "model", [{}, {"windows": (None, 6)}, {"state_pages": 2}], ids=["full", "window", "state"]
)


def evicted(*, host_blocks=200, first=None, **settings):
    """A driver that has computed `CONTEXT`, and then more than its pool holds."""
    driver = start(num_gpu_blocks_override=32, host_blocks=host_blocks, **settings)
    driver.add(first or request("first", CONTEXT, 1))
    drain(driver)
    for name in range(6, 11):
        driver.add(request(name, [name] * 60, 1))
        drain(driver)
    return driver


def mid_load(*requests, **settings):
    """One sequence decodes, and the first of `requests` awaits copies that take their time."""
    driver = evicted(**settings)
    driver.add(request("decoding", [0], 40, ignore_eos=True, stream=True))
    for _ in range(8):
        driver.turn()
    driver._workers.copies.pace = lambda: 0
    for each in requests:
        driver.add(each)
    driver.turn()
    assert [each.request.id for each in driver.scheduler.fetches.parked] == [requests[0].id]
    return driver


def finish(driver, *requests):
    """Returns the tokens that each found in the cache."""
    driver._workers.copies.pace = lambda: 9
    deltas = drain(driver)
    found = []
    for each in requests:
        for choice in range(each.params.n):
            own = [d for d in deltas if (d.request_id, d.choice) == (each.id, choice)]
            check_choice(each, choice, own, after=99)
        found.append(next(d.cached_tokens for d in deltas if d.request_id == each.id))
    assert driver.stats().free_pages == driver.stats().pages
    return found


def again(driver, **options):
    driver.add(asked := request("again", CONTEXT, 3, **options))
    return finish(driver, asked)[0]


@each_model
def test_an_evicted_context_is_found_as_if_it_had_stayed(model):
    roomy = start(**model)
    roomy.add(request("first", CONTEXT, 1))
    drain(roomy)
    driver = evicted(**model)
    assert again(driver) == again(roomy) == driver.stats().host_cached_tokens > 0
    assert again(evicted(host_blocks=0, **model)) == 0


def test_prompt_scores_come_back_with_their_pages():
    driver = evicted(first=request("first", CONTEXT, 1, prompt_logprobs=0))
    assert again(driver, prompt_logprobs=0) == 24


@pytest.mark.parametrize("other", [{"salt": "x"}, {"tenant": "x"}], ids=str)
def test_another_scope_finds_nothing(other):
    assert again(evicted(), **other) == 0


@pytest.mark.parametrize(
    "command", [ResetPrefixCache(), UpdateWeights({"a": 1}), Pause("keep", clear_cache=True)]
)
def test_what_empties_the_pool_empties_the_tier(command):
    driver = evicted()
    assert driver.stats().host_used_pages > 0
    driver.control(command)
    driver.control(Resume())
    assert driver.stats().host_used_pages == 0
    assert again(driver) == 0


def test_a_tier_smaller_than_the_pool_adds_to_it():
    def remembered(host_blocks):
        driver = start(budget=4, num_gpu_blocks_override=32, host_blocks=host_blocks)
        for name in range(11):
            driver.add(request(name, [name] * 16, 1))
            drain(driver)
        driver.add(request("again", [0] * 17, 1))
        return drain(driver)[0].cached_tokens

    assert (remembered(0), remembered(16)) == (0, 16)


def test_a_context_is_copied_out_only_once():
    driver = evicted()
    again(driver)
    saved = []
    follow = driver._workers.copies.follow

    def note_saves(copies):
        saved.extend(page for copy in copies.new if copy.to_host for page in copy.pages)
        follow(copies)

    for _ in range(2):
        for name in range(6, 11):
            driver.add(request(name, [name] * 60, 1))
            drain(driver)
        assert again(driver) == 28
        driver._workers.copies.follow = note_saves
    assert saved == []


def test_saves_share_a_copy_unless_it_would_write_a_page_twice():
    queue = CopyQueue(pages=4, host_pages=2, longest_save=4)
    for page in range(4):
        queue.save([page], [page % 2])
    assert [copy.pages for copy in queue.take().new] == [[0, 1], [2, 3]]


def test_an_answers_snapshots_are_not_saved_while_it_goes_on(monkeypatch):
    monkeypatch.setattr("engine.scheduling.states.STRIDE", 4)
    driver = start(num_gpu_blocks_override=24, host_blocks=200, state_pages=2)
    driver.add(request("a", [1], 60, ignore_eos=True))
    drain(driver)
    assert driver.stats().host_used_pages == 0


@each_model
def test_others_decode_while_a_context_is_loaded(model):
    asked = request("again", CONTEXT, 3)
    driver = mid_load(asked, **model)
    stalls = driver._workers.copies.stalls
    names = [delta.request_id for _ in range(4) for delta in driver.turn()]
    assert names == ["decoding"] * 4
    assert driver._workers.copies.stalls == stalls
    driver._workers.copies.pace = lambda: 9
    assert turns_until(driver, "again") < 9  # Long before the other ends.
    assert driver._workers.copies.stalls == stalls


def test_choices_share_the_load_and_the_rest_of_their_prompt():
    asked = request("again", CONTEXT + [7] * 7, 1, n=3)
    driver = mid_load(asked)
    driver.abort("decoding")
    before = driver.stats().computed_tokens
    finish(driver, asked)
    stats = driver.stats()
    assert (stats.host_cached_tokens, stats.computed_tokens - before) == (28, 8 + 3)


@each_model
def test_a_load_outlives_the_abort_of_its_request(model):
    driver = mid_load(request("gone", CONTEXT, 3), **model)
    driver.abort("gone")
    loaded = driver.stats().host_cached_tokens
    driver.add(asked := request("again", CONTEXT, 3))
    driver.turn()
    assert finish(driver, asked) == [loaded]
    assert driver.stats().host_cached_tokens == loaded


@each_model
def test_an_urgent_request_takes_the_pages_of_one_that_is_being_loaded(model):
    patient = request("patient", CONTEXT, 3, priority=1)
    driver = mid_load(patient, max_num_seqs=2, **model)
    driver.add(urgent := request("urgent", [0, 1] * 30, 3))
    driver.turn()
    assert driver.stats().preemptions == 1
    finish(driver, patient, urgent)


@each_model
@pytest.mark.parametrize(
    "command",
    [ResetPrefixCache(), ResetPrefixCache(running_too=True), Pause("keep", clear_cache=False)],
)
def test_a_command_may_come_during_a_load(model, command):
    driver = mid_load(asked := request("again", CONTEXT, 3), **model)
    driver.control(command)
    driver.control(Resume())
    finish(driver, asked)


@each_model
def test_the_tier_goes_with_a_lost_rank_and_is_filled_anew(model):
    crashes = []
    asked = request("again", CONTEXT, 3)
    driver = mid_load(asked, crash_at=lambda: crashes and crashes.pop(), **model)
    crashes.append(True)
    for _ in range(4):
        driver.turn()
        assert not driver.scheduler.fetches.parked  # No rank would report the copies that are lost.
    finish(driver, asked)
    loaded = driver.stats().host_cached_tokens
    for name in range(6, 11):
        driver.add(request(name, [name] * 60, 1))
        drain(driver)
    assert again(driver) == driver.stats().host_cached_tokens - loaded > 0
    assert driver.stats().worker_restarts == 1
