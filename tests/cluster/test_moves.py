"""Requests that move between replicas, over real links to a real engine, without Ray."""

import asyncio
import json
import re
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from cluster.link import wire
from cluster.link.client import Link
from cluster.link.jobs import Job, Prompt
from cluster.link.server import LinkServer
from cluster.link.wire import LinkEndpoint, LostError
from cluster.replica.answers import Answers
from cluster.routing.bans import Bans, GivenUpError
from cluster.routing.mover import Move
from cluster.routing.picker import Report
from engine import SamplingParams
from engine.api.call import Call
from engine.api.errors import ApiError, as_api_error
from engine.api.responses.memory import ResponseMemory
from engine.api.responses.store import ResponseStore, Retention
from engine.api.service import Service
from engine.api.tenants import NO_KEYS, Keys, Tenant
from engine.errors import CrashError, EngineError, IncompleteWeightsError
from engine.frontend.pacing import Pacer
from engine.protocol.commands import UpdateWeights
from tests.cluster.mixed import assert_same, joined, mixed_bodies, route_of
from tests.servers import EngineThread


@pytest.fixture(scope="module")
def thread(checkpoints):
    with EngineThread(checkpoints[0]) as thread:
        yield thread


@asynccontextmanager
async def linked(answer, **changes):
    """A link to a server that runs `answer`. `changes` alter what the caller knows of it."""

    async def locate():
        return replace(server.endpoint, **changes)

    server = LinkServer(answer)
    await server.start("127.0.0.1")
    pacer = Pacer()
    pacing = asyncio.create_task(pacer.run())
    link = Link(locate, pacer, on_up=lambda: None)
    try:
        yield link
    finally:
        link.retire()
        pacing.cancel()
        await server.close()


async def until_up(link):
    async with asyncio.timeout(60):
        while not link.is_up:
            await asyncio.sleep(0.01)


class Replicas:
    """A model whose replica is lost after each of `cuts` further pieces, and then replaced."""

    def __init__(self, answer, cuts, on_loss=None):
        self.bans = Bans()
        self.dead = []  # Links to offer after a loss, before the live one.
        self._answer = answer
        self._cuts = list(cuts)
        self._on_loss = on_loss

    async def run(self, work):
        """The move, its pieces and its result."""

        async def keep(more):
            pieces.extend(more)

        pieces = []
        async with linked(self._answer_until_cut) as self._link:
            move = Move(self, work, b"")
            return move, pieces, await move.run(keep)

    async def acquire(self, text, lineage, is_accepted):
        if is_accepted and self.dead:
            return SimpleNamespace(link=self.dead.pop(), report=Report())
        if is_accepted and self._on_loss:
            await self._on_loss()
        await until_up(self._link)
        return SimpleNamespace(link=self._link, report=Report())

    async def _answer_until_cut(self, job, emit):
        left = self._cuts.pop(0) if self._cuts else -1

        def emit_until_cut(piece):
            nonlocal left
            if left == 0:
                raise asyncio.CancelledError
            left -= 1
            emit(piece)

        try:
            return await self._answer(job, emit_until_cut)
        except asyncio.CancelledError:
            emit.func.__self__.close()
            raise


def answerer(thread):
    return Answers(Service(thread.engine), NO_KEYS).answer


def call_of(body):
    return Call(route_of(body), json.dumps(body).encode(), "id")


def stream(thread, body, cuts=(), on_loss=None):
    replicas = Replicas(answerer(thread), cuts, on_loss)
    move, pieces, (last, _) = thread.run(replicas.run(call_of(body)))
    assert move.count == len(cuts)
    return b"".join([events for events, _ in pieces] + [last]).decode()


@pytest.mark.parametrize("body", mixed_bodies(10, length=120), ids=lambda body: body["seed"])
def test_a_moved_stream_says_what_an_undisturbed_one_says(thread, body):
    wanted = joined(stream(thread, body))
    assert wanted["completion_tokens"] >= 60
    for cuts in ([1], [2], [4, 3]):  # The first piece only opens the stream.
        assert_same(joined(stream(thread, body, cuts)), wanted)


NOTE = {"type": "object", "properties": {"word": {"type": "string", "pattern": "^[a-k]{90}$"}}}
NOTE["required"] = ["word"]
OTHER_PROTOCOLS = [
    ("/v1/responses", {"input": "Hi", "max_output_tokens": 90, "ignore_eos": True}),
    ("/v1/responses", {"input": "Hi", "max_output_tokens": 90, "tool_choice": "required",
                       "tools": [{"type": "function", "name": "note", "parameters": NOTE}]}),
    ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 90,
                      "tool_choice": {"type": "any"},
                      "tools": [{"name": "note", "input_schema": NOTE}]}),
]  # fmt: skip


@pytest.mark.parametrize(("url", "body"), OTHER_PROTOCOLS)
def test_a_moved_stream_of_another_protocol_keeps_its_events_numbers_and_ids(thread, url, body):
    def events(cuts):
        data = json.dumps(body | {"stream": True, "seed": 1}).encode()
        move, pieces, (last, _) = thread.run(
            Replicas(answerer(thread), cuts).run(Call(url, data, ""))
        )
        assert move.count == len(cuts)
        text = b"".join([events for events, _ in pieces] + [last]).decode()
        for name in ("[0-9a-f]{32}", r'"call_\w{24}"', r'"created_at":\d+'):
            assert len(set(re.findall(name, text))) <= 1
            text = re.sub(name, "", text)
        return re.sub(r'"\w*(input|cached)_tokens":\d+', "", text)

    wanted = events([])
    assert wanted.count("event: ") > 40
    for cuts in ([1], [4, 3]):
        assert events(cuts) == wanted


def test_a_key_that_only_the_replica_knows_guards_the_stored_response(thread, tmp_path):
    async def on_replica(call):
        replica = Answers(Service(thread.engine), Keys.of({"a": Tenant("ann"), "b": Tenant("bob")}))
        _, _, (body, call.tally) = await Replicas(replica.answer, []).run(call)
        return body

    def ask(key, **body):
        data = json.dumps({"input": "Hi", "max_output_tokens": 1} | body).encode()
        return json.loads(
            thread.run(gateway.run(Call("/v1/responses", data, "", credentials=(key,))))
        )

    gateway = ResponseMemory(ResponseStore(tmp_path, Retention()), on_replica)
    id = ask(b"a")["id"]
    assert ask(b"a", previous_response_id=id)["previous_response_id"] == id
    with pytest.raises(ApiError, match="not stored for this key"):
        ask(b"b", previous_response_id=id)


def test_an_unseeded_stream_keeps_its_length_and_its_grammar(thread):
    body = mixed_bodies(6, length=120)[5] | {"seed": None, "guided_regex": "[a-f]{99}!"}
    said = joined(stream(thread, body, [5]))
    assert [said[choice, "text"][99:] for choice in (0, 1)] == ["!", "!"]


def test_a_python_clients_stream_moves_too(thread):
    def tokens(cuts):
        params = SamplingParams(n=2, seed=1, max_tokens=200, ignore_eos=True)
        replicas = Replicas(answerer(thread), cuts)
        move, pieces, _ = thread.run(replicas.run(Prompt("Hello", params, stream=True)))
        assert move.count == len(cuts)
        assert [piece.finished for piece in pieces] == [False] * (len(pieces) - 1) + [True]
        assert len({piece.request_id for piece in pieces}) == 1
        outputs = [output for piece in pieces for output in piece.outputs]
        return [[t for o in outputs if o.index == index for t in o.token_ids] for index in (0, 1)]

    assert tokens([2, 1]) == tokens([])


@pytest.mark.parametrize("cuts", [[3, 1], [3, 3, 3]], ids=["no progress", "too many"])
def test_a_request_that_loses_replica_after_replica_is_given_up(thread, cuts):
    with pytest.raises(EngineError, match=f"{len(cuts)} replicas were lost"):
        stream(thread, mixed_bodies(1, length=400)[0], cuts)


def test_a_request_that_is_given_up_twice_reaches_no_third_pair_of_replicas(thread):
    replicas = Replicas(answerer(thread), cuts=[0] * 6)
    for error in (GivenUpError, GivenUpError, CrashError):
        with pytest.raises(error):
            thread.run(replicas.run(call_of(mixed_bodies(1, length=10)[0])))


def test_replicas_that_fell_silent_with_the_lost_one_are_not_held_against_a_request(
    thread, monkeypatch
):
    async def silent(reader, writer):
        writer.write(b"replica")
        await reader.read()

    async def main():
        async def locate():
            return LinkEndpoint(
                "127.0.0.1", server.sockets[0].getsockname()[1], b"caller", b"replica"
            )

        async def on_loss():
            assert not replicas.dead

        replicas = Replicas(answerer(thread), [3], on_loss)
        async with await asyncio.start_server(silent, "127.0.0.1", 0) as server:
            replicas.dead = [link] = [Link(locate, Pacer(), on_up=lambda: None)]
            await until_up(link)
            try:
                return await replicas.run(call_of(mixed_bodies(1, length=40)[0]))
            finally:
                link.retire()

    monkeypatch.setattr(wire, "BEAT_S", 0.3)
    move, _, (last, _) = thread.run(main())
    assert (move.count, last.endswith(b"[DONE]\n\n")) == (1, True)


def test_a_request_that_comes_back_at_once_gets_no_delta_of_its_last_attempt(thread):
    """The driver is a step ahead of an abort."""

    async def tokens(deltas_an_attempt):
        deltas = []
        while rest := request.after(deltas) if deltas else request:
            async with aclosing(thread.engine.generate([rest])) as bunches:
                goal = len(deltas) + deltas_an_attempt
                async for bunch in bunches:
                    deltas += bunch
                    if len(deltas) >= goal:
                        break
        return [token for delta in deltas for token in delta.token_ids]

    params = SamplingParams(seed=1, max_tokens=60, ignore_eos=True)
    request = thread.engine.intake.request([5, 6, 7], params, stream=True)
    assert thread.run(tokens(3)) == thread.run(tokens(60))


def test_a_stream_does_not_go_on_with_other_weights(checkpoints):
    async def update():
        await thread.engine.control(UpdateWeights(checkpoints[1], 1))

    with EngineThread(checkpoints[0]) as thread, pytest.raises(ApiError, match="weights"):
        stream(thread, mixed_bodies(1, length=400)[0], [3], on_loss=update)


@pytest.mark.parametrize("as_sent", [as_api_error, lambda error: error], ids=["http", "python"])
def test_a_stream_leaves_a_replica_that_has_lost_a_trainers_weights(thread, as_sent):
    async def answer(job, emit):
        def emit_twice(piece):
            if len(emitted) == 2:
                raise asyncio.CancelledError
            emitted.append(emit(piece))

        emitted = []
        try:
            return await answerer(thread)(job, emit if job.moves else emit_twice)
        except asyncio.CancelledError:
            raise as_sent(IncompleteWeightsError("a rank was replaced")) from None

    (body,) = mixed_bodies(1, length=120)
    replicas = Replicas(answer, cuts=())
    replicas.ready = [SimpleNamespace(report=Report())]
    _, pieces, (last, _) = thread.run(replicas.run(call_of(body)))
    moved = b"".join([events for events, _ in pieces] + [last]).decode()
    assert_same(joined(moved), joined(stream(thread, body)))

    replicas.ready = [SimpleNamespace(report=Report(weights_owed=1))]
    with pytest.raises((ApiError, IncompleteWeightsError), match="a rank was replaced"):
        thread.run(replicas.run(call_of(body)))


def test_a_stream_that_was_kept_through_an_update_needs_the_lineage_of_that_update():
    async def call(job, take):
        if not job.journal:
            await take([(b"token", b"entry")])
            member.report = Report(lineage="updated")
            raise LostError

    async def acquire(text, lineage, is_accepted):
        asked.append(lineage)
        return member

    asked = []
    member = SimpleNamespace(link=SimpleNamespace(call=call), report=Report(lineage="first"))
    move = Move(SimpleNamespace(bans=Bans(), acquire=acquire), call_of({"prompt": "Hi"}), b"")
    asyncio.run(move.run(lambda parts: asyncio.sleep(0)))
    assert asked == [None, "updated"]


def test_a_request_that_crashed_workers_reaches_no_other_replica():
    async def crash(job, emit):
        asked.append(job.work.content)
        raise CrashError("it crashed the workers")

    asked = []
    replicas = Replicas(crash, cuts=[])
    for prompt in ("poison", "poison", "other"):
        with pytest.raises(CrashError):
            asyncio.run(replicas.run(Prompt(prompt, None)))
    assert asked == ["poison", "other"]


@pytest.mark.parametrize("wrong", ["callers_password", "replicas_password"])
def test_a_link_needs_both_passwords(wrong):
    async def answer(job, emit):
        return "answered"

    async def ask(**changes):
        async with linked(answer, **changes) as link:
            await (asyncio.sleep(0.5) if changes else until_up(link))
            return await link.call(Job(Prompt("", None), [], 0), take=None)

    assert asyncio.run(ask()) == "answered"
    with pytest.raises(LostError):
        asyncio.run(ask(**{wrong: bytes(32)}))
