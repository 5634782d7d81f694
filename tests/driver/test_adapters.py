"""The driver's adapters, on the toy model: seats, turns at them, the shelf and lost ranks."""

import random
from collections import defaultdict
from dataclasses import replace

import pytest

from engine.errors import UnknownAdapterError, WeightsChangedError
from engine.protocol.adapters import NO_ADAPTER, Adapter, AdapterCard
from engine.protocol.commands import DropAdapter, HoldAdapter, LoadAdapter, UnloadAdapter
from engine.protocol.steps import Step
from tests.driver import toy
from tests.driver.toy import EOS, check_choice, drain, held_by, turns_until


class Worker(toy.ToyWorker):
    """An adapter's "weights" are its digest, and a prompt's first token says which it came for."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.held = {}

    def control(self, command):
        if isinstance(command, HoldAdapter):
            assert command.number not in self.held
            self.held[command.number] = command.weights
        elif isinstance(command, DropAdapter):
            del self.held[command.number]
        return super().control(command)

    def send(self, step):
        super().send(step)
        if isinstance(step, Step):
            config = self.setup.config
            numbers = [NO_ADAPTER] * len(step.slots) if step.adapters is None else step.adapters
            assert len(set(numbers) - {NO_ADAPTER}) <= config.max_loras
            assert len(self.held) <= (config.max_cpu_loras or 16)
            for slot, number in zip(step.slots.tolist(), numbers, strict=True):
                assert self.rows[slot].tokens[0] == (self.held[number] if number else 0)


def start(*arguments, names="abc", **settings):
    driver = toy.start(*arguments, worker=Worker, enable_lora=True, **settings)
    for mark, name in enumerate(names, start=1):
        load(driver, name, mark)
    return driver


def load(driver, name, mark):
    driver.control(LoadAdapter(Adapter(AdapterCard(name=name, digest=str(mark)), mark), True))


def request(id, name, max_tokens=6, mark=None, rest=(5, 6), **options):
    mark = mark or (" abc".index(name) if name else 0)
    made = toy.request(id, [mark, *rest], max_tokens, ignore_eos=True, **options)
    return replace(made, adapter=name)


@pytest.mark.parametrize("seed", range(120))
def test_any_mix_of_loads_aborts_and_crashes_runs_each_request_under_its_adapter(seed):
    draw = random.Random(seed)
    crashes = draw.choice([0, 0, 0.02])
    seats = draw.choice([1, 2])
    state_pages = draw.choice([0, 0, 2])
    driver = start(
        draw.choice([3, 16, 200]),
        crash_at=lambda: draw.random() < crashes,
        state_pages=state_pages,
        num_gpu_blocks_override=draw.choice([12, 100]) + state_pages,
        max_num_seqs=draw.choice([1, 3, 8]),
        max_loras=seats,
        max_cpu_loras=draw.choice([seats, None]),
        host_blocks=draw.choice([0, 0, 40]),
    )
    marks = {None: 0, "a": 1, "b": 2, "c": 3}
    stem = draw.choices(range(EOS), k=20)
    requests, deltas = {}, []
    for id in map(str, range(24)):
        name = draw.choice(list(marks))
        if name and draw.random() < 0.2:
            if draw.random() < 0.5:
                driver.control(UnloadAdapter(name))
            marks[name] = draw.randint(1, 9)
            load(driver, name, marks[name])
        requests[id] = request(
            id,
            name,
            draw.choice([1, 5, 16]),
            marks[name],
            stem[: draw.randint(1, 20)],
            n=draw.choice([1, 1, 3]),
            priority=draw.choice([0, 0, 0, 1, 2]),
            tenant=draw.choice("xxy"),
            call=draw.choice([None, "call"]),
        )
        driver.add(requests[id])
        for _ in range(draw.choice([0, 0, 1, 4])):
            deltas += driver.turn()
        if draw.random() < 0.15:
            driver.abort(requests.pop(draw.choice(list(requests))).id)
    deltas += drain(driver)
    crashed = {delta.request_id for delta in deltas if delta.error_kind == "CrashError"}
    by_choice = defaultdict(list)
    for delta in deltas:
        by_choice[delta.request_id, delta.choice].append(delta)
    for id in requests.keys() - crashed:
        for choice in range(requests[id].params.n):
            check_choice(requests[id], choice, by_choice[id, choice], after=99)
    driver.turn()
    assert held_by(driver)[0] == []
    assert len(driver._workers.held) <= 3


def test_those_without_a_seat_let_others_pass():
    driver = start(200, max_loras=1)
    for id in range(30):
        driver.add(request(id, ["a", "b", None][id % 3], call="one"))
    driver.turn()
    assert driver.stats().running == 20
    drain(driver)
    assert driver.stats().steps < 2 * (6 + 2)


@pytest.mark.parametrize("tenant", ["the same", "another"])
def test_steady_requests_for_the_seated_adapters_starve_no_other(tenant):
    driver = start(200, max_loras=2)
    ended = []
    for turn in range(30):
        for name in "ab":
            driver.add(request(f"{name}{turn}", name, tenant="the same"))
        if turn == 10:
            driver.add(request("late", "c", tenant=tenant))
        ended += [delta.request_id for delta in driver.turn()]
    assert ended.index("b12") < ended.index("late")  # Only one adapter had to give way.


def test_a_long_queue_gives_its_seat_up_after_a_batch():
    driver = start(200, max_loras=1, max_num_seqs=4)
    for id in range(100):
        driver.add(request(id, "a", call="big"))
    driver.turn()
    driver.add(request("late", "b", tenant="another"))
    assert turns_until(driver, "late") < 5 * 8


def test_a_more_urgent_request_takes_the_seat_at_once():
    driver = start(200, max_loras=1)
    driver.add(request("patient", "a", 50, priority=1))
    driver.turn()
    driver.add(request("urgent", "b", 1))
    assert turns_until(driver, "urgent") <= 3


def test_a_request_resumes_only_under_the_same_adapter_weights():
    began = request("r", "a", stream=True)
    first, same, other, none = start(), start(), start(), start(names="")
    load(other, "a", 7)
    first.add(began)
    rest = began.after(first.turn() + first.turn())
    assert rest.outputs[0]
    for driver in same, other, none:
        driver.add(rest)
    assert drain(same)[-1].finish_reason == "length"
    for driver, error in (other, WeightsChangedError), (none, UnknownAdapterError):
        with pytest.raises(error, match="'a'"):
            driver.turn()[0].raise_error()
