"""Tenants of one priority share the engine fairly, and so do the calls of one tenant."""

import random
import threading
from collections import Counter

import pytest

from engine.driver import cursors
from tests.driver.toy import EOS, check_choice, drain, request, start, turns_until

# The senders of a crowd and of a newcomer.
RIVALS = {
    "tenants": ({"tenant": "a"}, {"tenant": "b"}),
    "tenants with a call each": ({"tenant": "a", "call": "x"}, {"tenant": "b", "call": "x"}),
    "calls": ({"call": "x"}, {"call": "y"}),
}
by_rivals = pytest.mark.parametrize(("crowd", "newcomer"), RIVALS.values(), ids=RIVALS)


def flood(driver, name, count, prompt_length, max_tokens, **options):
    """Requests named `name` and a number, that share no page."""
    draw = random.Random(name)
    made = []
    for number in range(count):
        prompt = draw.choices(range(EOS), k=prompt_length)
        made.append(request(f"{name}{number}", prompt, max_tokens, ignore_eos=True, **options))
        driver.add(made[-1])
    return made


def run(driver, turns):
    return [delta for _ in range(turns) for delta in driver.turn()]


def by_sender(deltas):
    return Counter(delta.request_id[0] for delta in deltas)


@by_rivals
@pytest.mark.parametrize(
    ("prompt_length", "max_tokens", "settings"),
    [
        (2, 60, {"budget": 64, "max_num_seqs": 8, "num_gpu_blocks_override": 400}),
        (20, 40, {"budget": 64, "num_gpu_blocks_override": 48}),
        (40, 1, {"budget": 16, "num_gpu_blocks_override": 400}),
        (1, 60, {"budget": 8, "num_gpu_blocks_override": 400}),
    ],
    ids=["slots", "pages", "prompt tokens", "output tokens"],
)
def test_a_short_request_does_not_wait_out_2000_prompts_whatever_is_scarce(
    crowd, newcomer, prompt_length, max_tokens, settings
):
    driver = start(**settings)
    flood(driver, "a", 2000, prompt_length, max_tokens, **crowd)
    run(driver, 10)
    driver.add(request("short", [1] * 4, 3, ignore_eos=True, **newcomer))
    assert turns_until(driver, "short") <= 7  # Alone it takes 4.


def test_a_short_request_does_not_wait_out_the_choices_of_one():
    driver = start(max_num_seqs=8, num_gpu_blocks_override=400)
    many = request("many", [1], 30, n=40, ignore_eos=True)
    driver.add(many)
    run(driver, 3)
    driver.add(request("short", [2], 3, ignore_eos=True))
    assert turns_until(driver, "short") == 4
    deltas = drain(driver)
    assert (len(deltas), driver.stats().preemptions) == (40, 1)
    for delta in deltas:
        check_choice(many, delta.choice, [delta], 999)


def test_a_short_request_does_not_wait_out_choices_that_never_fill_the_slots():
    driver = start(num_gpu_blocks_override=400)
    driver.add(request("many", [1] * 8, 1, n=400))
    run(driver, 3)
    driver.add(request("short", [2], 1))
    assert turns_until(driver, "short") <= 4


@by_rivals
def test_a_short_prompt_passes_a_long_one_that_has_begun(crowd, newcomer):
    driver = start(max_length=500, num_gpu_blocks_override=400)
    driver.add(request("long", [1] * 480, 1, **crowd))
    run(driver, 2)
    driver.add(request("short", [2] * 3, 1, **newcomer))
    assert turns_until(driver, "short") <= 3


@by_rivals
def test_a_long_prompt_gets_half_the_tokens_beside_endless_short_ones(crowd, newcomer):
    driver = start(max_length=400, num_gpu_blocks_override=400)
    flood(driver, "a", 2000, 4, 1, **crowd)
    run(driver, 2)
    driver.add(request("long", [1] * 16 * 20, 1, **newcomer))
    assert turns_until(driver, "long") <= 2 * 20 + 3


@by_rivals
def test_two_crowds_settle_on_half_the_slots_each_and_then_preempt_no_more(crowd, newcomer):
    driver = start(budget=64, max_num_seqs=16, num_gpu_blocks_override=4000)
    flood(driver, "a", 200, 2, 30, stream=True, **crowd)
    run(driver, 5)
    flood(driver, "b", 200, 2, 23, stream=True, **newcomer)
    run(driver, 3)
    preemptions = driver.stats().preemptions
    assert 6 <= preemptions <= 8
    run(driver, 30)
    tokens = by_sender(run(driver, 120))
    assert tokens["a"] == pytest.approx(tokens["b"], rel=0.05)
    assert driver.stats().preemptions == preemptions


@by_rivals
def test_two_crowds_get_equal_prompt_tokens_whatever_their_lengths(crowd, newcomer):
    driver = start(budget=64, num_gpu_blocks_override=4000)
    flood(driver, "a", 200, 50, 1, **crowd)
    flood(driver, "b", 2000, 10, 1, **newcomer)
    finished = by_sender(run(driver, 60))
    assert finished["a"] * 50 == pytest.approx(finished["b"] * 10, rel=0.15)


@by_rivals
def test_a_flood_of_long_prompts_does_not_keep_another_caller_out_of_free_slots(crowd, newcomer):
    driver = start(budget=64, num_gpu_blocks_override=4000)
    flood(driver, "a", 200, 60, 1, **crowd)
    flood(driver, "b", 24, 2, 50, stream=True, **newcomer)
    run(driver, 8)
    assert by_sender(run(driver, 1))["b"] == 24


def test_a_tenant_that_holds_most_slots_gets_a_free_one_beside_a_flood_that_needs_none():
    driver = start(budget=32, max_num_seqs=16, num_gpu_blocks_override=4000)
    flood(driver, "a", 10, 1, 60, tenant="a")
    flood(driver, "b", 200, 40, 1, tenant="b")
    run(driver, 5)
    driver.add(request("short", [1], 1, tenant="a"))
    assert turns_until(driver, "short") <= 4


def test_a_new_call_of_the_tenant_that_holds_most_takes_its_room_from_that_tenant():
    driver = start(budget=32, max_num_seqs=16, num_gpu_blocks_override=4000)
    flood(driver, "a", 100, 1, 60, tenant="a", call="x")
    flood(driver, "b", 200, 30, 1, tenant="b")
    run(driver, 12)
    driver.add(request("short", [1], 1, tenant="a"))
    assert turns_until(driver, "short") <= 4


def test_a_tenant_gains_nothing_by_splitting_its_work_into_calls():
    driver = start(budget=64, max_num_seqs=16, num_gpu_blocks_override=4000)
    flood(driver, "a", 200, 2, 30, stream=True, tenant="a")
    flood(driver, "b", 200, 2, 30, stream=True, tenant="b", call="x")
    flood(driver, "c", 200, 2, 30, stream=True, tenant="b", call="y")
    run(driver, 35)
    tokens = by_sender(run(driver, 90))
    assert [tokens["a"], tokens["b"]] == pytest.approx([2 * tokens["c"], tokens["c"]], rel=0.1)


@pytest.mark.parametrize("seed", range(30))
def test_in_any_crowd_a_short_request_of_a_new_sender_is_answered_at_once(seed):
    draw = random.Random(seed)
    driver = start(
        draw.choice([32, 64]),
        windows=draw.choice([[None], [5, None]]),
        max_num_seqs=draw.choice([8, 16]),
        num_gpu_blocks_override=draw.choice([100, 2000]),
    )
    for name in "abc":
        sizes = draw.choice([1, 9, 30]), draw.choice([1, 30])
        flood(driver, name, 60, *sizes, n=draw.choice([1, 5]), tenant=draw.choice("ab"), call=name)
        run(driver, draw.randrange(12))
    driver.add(request("short", [1], 1, tenant=draw.choice("az")))
    assert turns_until(driver, "short") <= 8


@by_rivals
def test_a_grammar_is_not_compiled_behind_all_those_of_a_crowd(crowd, newcomer, monkeypatch):
    monkeypatch.setattr(cursors, "THREADS", 1)
    driver = start(has_text=True)
    all_are_in, compiled = threading.Event(), []
    make = driver._cursors._make

    def make_later(request):
        all_are_in.wait()
        compiled.append(request.id)
        return make(request)

    monkeypatch.setattr(driver._cursors, "_make", make_later)
    flood(driver, "a", 50, 1, 1, pattern="[ab]", **crowd)
    driver.add(request("short", [1], 1, pattern="[cd]", **newcomer))
    driver.abort("a1")
    all_are_in.set()
    assert len(drain(driver)) == 50
    assert compiled.index("short") <= 2
    assert "a1" not in compiled


def test_priority_comes_before_fairness():
    driver = start(max_num_seqs=4)
    flood(driver, "a", 12, 2, 5, tenant="a")
    driver.add(request("patient", [1], 1, tenant="b", priority=1))
    names = [delta.request_id for delta in drain(driver)]
    assert names[-1] == "patient"


@pytest.mark.parametrize("call", [None, "x"], ids=["a call each", "one call"])
def test_one_senders_requests_run_in_their_order_and_preempt_nobody(call):
    driver = start(max_num_seqs=4)
    requests = flood(driver, "a", 40, 9, 5, call=call)
    assert [delta.request_id for delta in drain(driver)] == [each.id for each in requests]
    assert driver.stats().preemptions == 0


def test_tenants_never_find_each_others_pages_even_with_one_salt():
    driver, cached = start(), []
    senders = [("a", None), ("b", None), ("b", "a"), ("a", "a"), ("a", None), ("b", "a")]
    for name, (tenant, salt) in enumerate(senders):
        driver.add(request(name, list(range(9)), 1, tenant=tenant, salt=salt))
        cached += [delta.cached_tokens for delta in drain(driver)]
    assert cached == [0, 0, 0, 0, 8, 8]
