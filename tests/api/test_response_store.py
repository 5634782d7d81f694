"""Stored responses: following, reading and deleting them, and the store's bounds."""

import json
import os
import time

import openai
import pytest

from engine.api.responses.store import Retention
from engine.api.tenants import Keys, Tenant
from tests.api.test_responses import SCORED, WEATHER, ask, post
from tests.reciter import ANSWER
from tests.servers import NAME, Server, named_events, wait_until

KEYS = Keys.of({"a": Tenant("ann"), "b": Tenant("bob")})


def status_of(server, id):
    return server.http.get(f"/v1/responses/{id}").status_code


def test_a_response_follows_another_as_if_it_had_been_sent_whole(agent_server):
    client = agent_server.openai.responses
    first = client.create(model=NAME, input="Hi", instructions="Not inherited.", tools=[WEATHER])
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Sun"}
    with client.stream(
        model=NAME, input=[result], previous_response_id=first.id, tools=[WEATHER]
    ) as events:
        second = events.get_final_response()
    assert (second.output_text, second.previous_response_id) == (ANSWER, first.id)
    client.delete(first.id)  # The second holds all that it needs.
    third = client.create(model=NAME, input="And?", previous_response_id=second.id)
    outputs = [[item.to_dict() for item in each.output] for each in (first, second)]
    whole = [{"role": "user", "content": "Hi"}, *outputs[0], result, *outputs[1]]
    whole.append({"role": "user", "content": "And?"})
    assert third.usage.input_tokens == client.input_tokens.count(input=whole).input_tokens
    counted = client.input_tokens.count(input="And?", previous_response_id=second.id)
    assert counted.input_tokens == third.usage.input_tokens


def test_a_reference_stands_for_a_stored_item(agent_server):
    output = ask(agent_server, **SCORED)["output"]
    references = [{"type": "item_reference", "id": item["id"]} for item in output]
    forms = output, references, [{"id": item["id"]} for item in output]
    assert len({ask(agent_server, input=items)["usage"]["input_tokens"] for items in forms}) == 1


def test_an_item_with_a_number_for_its_id_keeps_its_history_and_is_stored(agent_server):
    previous = ask(agent_server)["id"]
    plain, numbered = (
        ask(
            agent_server,
            input=[{"role": "user", "content": "And?"} | more],
            previous_response_id=previous,
        )
        for more in ({}, {"id": 5})
    )
    assert numbered["usage"]["input_tokens"] == plain["usage"]["input_tokens"]
    assert status_of(agent_server, numbered["id"]) == 200


def test_retrieve_gives_what_was_sent_until_it_is_deleted(agent_server):
    streamed = named_events(post(agent_server, stream=True).text)[-1]["response"]
    for sent in (ask(agent_server, metadata={"run": "7"}), streamed):
        assert agent_server.http.get(f"/v1/responses/{sent['id']}").json() == sent
        agent_server.openai.responses.delete(sent["id"])
        with pytest.raises(openai.NotFoundError):
            agent_server.openai.responses.retrieve(sent["id"])
        error = post(agent_server, previous_response_id=sent["id"]).json()["error"]
        assert error["code"] == "previous_response_not_found"


def test_another_key_finds_nothing_and_another_server_on_the_folder_all(agent_thread, tmp_path):
    with (
        agent_thread.serve(keys=KEYS, api_key="a", batch_dir=tmp_path) as ann,
        agent_thread.serve(keys=KEYS, api_key="a", batch_dir=tmp_path) as elsewhere,
    ):
        bob = Server(ann.url, api_key="b")
        response = ask(ann)
        id = response["id"]
        reference = {"type": "item_reference", "id": response["output"][0]["id"]}
        assert status_of(bob, id) == bob.http.delete(f"/v1/responses/{id}").status_code == 404
        for body in ({"previous_response_id": id}, {"previous_response_id": f"../ann/{id}"}):
            assert post(bob, **body).status_code == 400
        assert post(bob, input=[reference]).status_code == 400
        assert (
            status_of(elsewhere, id) == post(elsewhere, previous_response_id=id).status_code == 200
        )


def test_nothing_is_written_if_the_client_or_the_server_says_so(agent_thread, tmp_path):
    for body, retention in [({"store": False}, Retention()), ({}, Retention(size=0))]:
        with agent_thread.serve(batch_dir=tmp_path, retention=retention) as server:
            response = ask(server, **body)
            assert (response["store"], status_of(server, response["id"])) == (False, 404)
            assert post(server, previous_response_id=response["id"]).status_code == 400
    assert list(tmp_path.iterdir()) == []


def test_a_full_store_drops_the_oldest_of_the_key_that_holds_most(agent_thread, tmp_path):
    size = 40 * 1024
    settings = {"keys": KEYS, "batch_dir": tmp_path, "retention": Retention(size)}
    with agent_thread.serve(api_key="a", **settings) as ann:
        bob = Server(ann.url, api_key="b")
        oldest = ask(bob)["id"]
        ids = [ask(ann, input="x" * 2000)["id"] for _ in range(25)]
        assert status_of(bob, oldest) == 200
        kept = [status_of(ann, id) == 200 for id in ids]
    assert (kept, kept[0], kept[-1]) == (sorted(kept), False, True)
    assert sum(file.stat().st_size for file in tmp_path.rglob("resp_*")) <= size


def test_an_old_response_is_gone_and_leaves_the_disk(agent_thread, tmp_path):
    settings = {"batch_dir": tmp_path, "retention": Retention(seconds=3600)}
    with agent_thread.serve(**settings) as server:
        old, new = ask(server)["id"], ask(server)["id"]
        (file,) = tmp_path.rglob(old)
        os.utime(file, (time.time() - 3601,) * 2)
        assert (status_of(server, old), status_of(server, new)) == (404, 200)
    with agent_thread.serve(**settings) as server:
        wait_until(lambda: not file.exists())
        assert status_of(server, new) == 200


def test_a_response_that_cannot_be_stored_does_not_look_complete(agent_thread, tmp_path):
    (tmp_path / "responses").write_text("in the way")
    with agent_thread.serve(batch_dir=tmp_path) as server:
        assert post(server).json()["error"]["code"] == "store_failed"
        events = named_events(post(server, stream=True).text)
        assert (events[-1]["type"], events[-1]["sequence_number"]) == ("error", len(events) - 1)
        with pytest.raises(openai.APIError, match="store of responses failed"):
            list(server.openai.responses.create(model=NAME, input="Hi", stream=True))
        assert ask(server, store=False)["status"] == "completed"


def test_a_batch_answers_responses_and_can_follow_one(agent_server):
    client = agent_server.openai
    first = ask(agent_server)
    body = {"input": "And?", "previous_response_id": first["id"]}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/responses", "body": body}
    file = client.files.create(file=json.dumps(line).encode(), purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/responses", completion_window="24h"
    )
    output = wait_until(lambda: client.batches.retrieve(batch.id).output_file_id)
    response = client.files.content(output).json()["response"]["body"]
    assert response["usage"]["input_tokens"] == ask(agent_server, **body)["usage"]["input_tokens"]
    assert client.responses.retrieve(response["id"]).output_text == ANSWER
