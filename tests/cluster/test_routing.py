"""The choice of a replica, and the load that autoscaling goes by."""

import json
import random

import msgspec
import pytest

from cluster.replica.autoscaling import engine_load
from cluster.routing.picker import Candidate, Glance, PrefixPicker, Report
from engine.api.responses.history import expand
from engine.api.responses.store import Record
from engine.config import EngineConfig
from engine.protocol.messages import Stats
from tests.driver import toy


def replicas(*requests):
    return [Candidate(str(i), Report(requests=n, slots=32)) for i, n in enumerate(requests)]


def pick(picker, candidates, **body):
    choice = picker.pick(candidates, Glance.at(json.dumps(body).encode()).text)
    choice.sent.clear()
    return choice.id


def message(draw, length):
    return {"role": "user", "content": draw.randbytes(length // 2).hex()}


@pytest.mark.parametrize("system_length", [0, 300, 20_000])
def test_conversations_spread_evenly_and_each_stays_on_its_replica(system_length):
    draw, picker, candidates = random.Random(0), PrefixPicker(), replicas(0, 0, 0)
    system = message(draw, system_length)
    conversations = [[system, message(draw, 3000)] for _ in range(60)]
    homes = [pick(picker, candidates, messages=messages) for messages in conversations]
    assert all(17 <= homes.count(candidate.id) <= 24 for candidate in candidates)
    for _ in range(30):
        for index in draw.sample(range(60), 60):
            conversations[index].append(message(draw, draw.choice([10, 400])))
            assert pick(picker, candidates, messages=conversations[index]) == homes[index]


def test_each_protocols_conversations_keep_to_their_replicas():
    draw, picker = random.Random(0), PrefixPicker()
    for key in ("input", "messages"):
        turns = [message(draw, 1000)]
        assert pick(picker, replicas(1, 0), **{key: turns}) == "1"
        assert pick(picker, replicas(0, 1), **{key: [*turns, message(draw, 50)]}) == "1"
    for number, candidates in enumerate([replicas(1, 0), replicas(0, 1)]):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={number}"}]
        assert pick(picker, candidates, system=system, messages=turns) == "1"


def test_a_stored_conversation_keeps_to_the_replica_of_its_first_turn():
    def route(candidates, **body):
        data, items = expand(json.dumps(body).encode(), stored.get)
        stored["last"] = Record(items, msgspec.Raw(b'{"output": []}'))
        return picker.pick(candidates, Glance.at(data).text).id

    picker, stored = PrefixPicker(), {}
    assert route(replicas(1, 0), input="the sea " * 100) == "1"
    assert route(replicas(0, 1), input="And?", previous_response_id="last") == "1"


def test_an_overloaded_replica_loses_its_prefix_to_the_idlest():
    picker, prompt = PrefixPicker(), list(range(500))
    assert pick(picker, replicas(0, 1, 2), prompt=prompt) == "0"
    assert pick(picker, replicas(4, 1, 0), prompt=prompt) == "0"
    assert pick(picker, replicas(5, 1, 0), prompt=prompt) == "2"
    assert pick(picker, replicas(0, 0, 1), prompt=prompt) == "2"


def test_a_burst_is_spread_before_any_replica_has_reported_it():
    picker, candidates = PrefixPicker(), replicas(0, 0, 0)
    chosen = [picker.pick(candidates, b"same" * 100).id for _ in range(90)]
    assert all(chosen.count(candidate.id) >= 24 for candidate in candidates)


def test_another_salt_is_another_prefix():
    picker, prompt = PrefixPicker(), "text " * 100
    assert pick(picker, replicas(0, 1), prompt=prompt, cache_salt="a") == "0"
    assert pick(picker, replicas(1, 0), prompt=prompt, cache_salt="b") == "1"
    assert pick(picker, replicas(1, 0), prompt=prompt, cache_salt="a") == "0"


@pytest.mark.parametrize(
    "body", [b"", b"[1]", b'{"model": 1}', b'{"prompt": "cut', b'{"x":' + b"[" * 100_000]
)
def test_an_unreadable_body_names_no_model(body):
    assert (Glance.at(body).model, Glance.at(body).text) == (None, b"")


def test_load_is_the_tighter_of_slots_and_pages():
    config = EngineConfig(model="m", max_num_seqs=10, block_size=16)
    assert engine_load(Stats(pages=100, free_pages=100), config) == 0
    assert engine_load(Stats(running=10, waiting=5, pages=100, free_pages=90), config) == 1.5
    full = Stats(running=1, waiting=1, waiting_tokens=1920, pages=100, free_pages=20)
    assert engine_load(full, config) == 2


def test_slots_beyond_a_full_batch_delay_neither_scaling_nor_the_move_of_a_prefix():
    busy = Stats(running=256, pages=100, free_pages=90)
    assert engine_load(busy, EngineConfig(model="m")) == 1
    assert engine_load(busy, EngineConfig(model="m", max_num_seqs=1024)) == 0.25
    picker, prompt = PrefixPicker(), list(range(500))
    for requests, expected in [(0, "0"), (32, "0"), (33, "1")]:
        reports = Report(requests=requests, slots=1024), Report(slots=1024)
        candidates = [Candidate(str(index), report) for index, report in enumerate(reports)]
        assert pick(picker, candidates, prompt=prompt) == expected


@pytest.mark.parametrize(("windows", "load"), [([None], 1.0), ([5, None], 0.5625), ([5], 0.125)])
def test_waiting_prompts_count_for_the_pages_that_they_will_keep(windows, load):
    driver = toy.start(windows=windows, max_length=100)
    for name in range(4):
        driver.add(toy.request(name, [name] * 64, 1))
    assert engine_load(driver.stats(), EngineConfig(model="m", block_size=4)) == load
