"""/v1/files and /v1/batches, with the `openai` client."""

import asyncio
import json
from contextlib import contextmanager
from types import SimpleNamespace

import openai
import pytest
from fastapi import Depends, Request
from openai.types import Batch, FileObject

from engine.api.app import bare_app
from engine.api.batches.routes import batches_router
from engine.config import EngineConfig
from engine.errors import StartupError
from engine.models.checkpoint.source import pinned_name
from tests.api.test_batch_file import line, rows_of
from tests.servers import Server, wait_until

NAMES = {"ann's": "ann", "bob's": "../bob"}


def find_tenant(request: Request):
    if name := NAMES.get(request.headers["authorization"].removeprefix("Bearer ")):
        request.state.tenant = SimpleNamespace(name=name)


def submit(client, lines):
    file = client.files.create(file=("in.jsonl", "\n".join(lines).encode()), purpose="batch")
    return client.batches.create(
        input_file_id=file.id,
        endpoint="/v1/completions",
        completion_window="24h",
        metadata={"a": "b"},
    )


def reaching(client, batch, status):
    wait_until(lambda: client.batches.retrieve(batch.id).status == status)
    return Batch.model_validate(client.batches.retrieve(batch.id).to_dict())


def custom_ids(client, file_id):
    return [row["custom_id"] for row in rows_of(client.files.content(file_id).read())]


def counts(client, batch):
    return client.batches.retrieve(batch.id).request_counts


def error_codes(client, batch):
    errors = client.batches.retrieve(batch.id).errors
    return [error.code for error in errors.data] if errors else []


async def mirror(url, body, tenant):
    return 200, body


async def hanging(url, body, tenant):
    if b"hang" in body:
        await asyncio.Event().wait()
    return 200, body


@pytest.fixture
def serving(engine_thread, tmp_path):
    @contextmanager
    def serve(answer, models=None, concurrency=512):
        served = {"small": "A"} if models is None else models
        app = bare_app()
        router = batches_router(tmp_path, answer, served.copy, concurrency)
        app.include_router(router, dependencies=[Depends(find_tenant)])
        with engine_thread.serve_app(app) as url:
            yield Server(url).openai

    return serve


def test_a_batch_runs_on_the_engine_and_splits_its_results(server):
    client = server.openai
    lines = [line("one"), line("bad", n=0), line("chat", url="/v1/chat/completions"), line("two")]
    batch = reaching(client, submit(client, lines), "completed")
    assert batch.request_counts.to_dict() == {"total": 4, "completed": 2, "failed": 2}
    assert batch.metadata == {"a": "b"}
    assert custom_ids(client, batch.output_file_id) == ["one", "two"]
    assert custom_ids(client, batch.error_file_id) == ["bad", "chat"]
    assert batch.id in [listed.id for listed in client.batches.list()]
    with pytest.raises(openai.BadRequestError, match="completed"):
        client.batches.cancel(batch.id)


def test_files_are_kept_listed_in_pages_and_deleted(serving):
    with serving(mirror) as client:
        files = [client.files.create(file=(f"../{n}", b"x" * n), purpose="batch") for n in range(5)]
        assert [FileObject.model_validate(file.to_dict()).bytes for file in files] == [
            0,
            1,
            2,
            3,
            4,
        ]
        assert list(client.files.list(limit=2, order="asc")) == files
        assert list(client.files.list(limit=2)) == files[::-1]
        assert list(client.files.list(purpose="batch_output")) == []
        assert client.files.content(files[3].id).read() == b"xxx"
        assert client.files.delete(files[3].id).deleted
        for id in (files[3].id, "format"):
            with pytest.raises(openai.NotFoundError):
                client.files.content(id)
        with pytest.raises(openai.BadRequestError, match="purpose"):
            client.files.create(file=b"x", purpose="fine-tune")
        error = reaching(client, submit(client, []), "failed").errors.data[0]
        assert error.message == "the input file holds no requests"


def test_a_batch_survives_a_restart_and_the_deletion_of_its_file(serving):
    asked = []

    async def recording(url, body, tenant):
        asked.append(json.loads(body)["prompt"])
        return 200, body

    with serving(hanging) as client:
        batch = submit(client, [line("one"), line("two", "hang"), line("three")])
        wait_until(lambda: client.batches.retrieve(batch.id).request_counts.completed == 2)
        client.files.delete(batch.input_file_id)
    with serving(recording) as client:
        batch = reaching(client, batch, "completed")
        assert custom_ids(client, batch.output_file_id) == ["one", "two", "three"]
    assert asked == ["hang"]


@pytest.mark.parametrize("others", [{"small": "B"}, {"large": "A"}])
def test_a_batch_waits_for_its_own_model_and_holds_up_no_other(serving, others):
    with serving(hanging) as client:
        batch = submit(client, [line("one"), line("two", "hang")])
        wait_until(lambda: client.batches.retrieve(batch.id).request_counts.completed == 1)
    with serving(mirror, others) as client:
        reaching(client, submit(client, [line("three")]), "completed")
        waiting = reaching(client, batch, "in_progress")
        assert [error.code for error in waiting.errors.data] == ["model_unavailable"]
    with serving(mirror, {"small": "A", "added": "C"}) as client:
        batch = reaching(client, batch, "completed")
        assert (custom_ids(client, batch.output_file_id), batch.errors) == (["one", "two"], None)


def test_a_batch_waits_for_the_commit_that_it_began_with(serving):
    def served(revision):
        return {"small": pinned_name(EngineConfig(model="org/small", revision=revision))}

    old, new = "a" * 40, "b" * 40
    with serving(hanging, served(f"@{old}")) as client:
        batch = submit(client, [line("one"), line("two", "hang")])
        wait_until(lambda: client.batches.retrieve(batch.id).request_counts.completed == 1)
    with serving(mirror, served(f"@{new}")) as client:
        wait_until(lambda: client.batches.retrieve(batch.id).errors)
        assert old in client.batches.retrieve(batch.id).errors.data[0].message
    with serving(mirror, served(f"{old}@{old}")) as client:
        reaching(client, batch, "completed")


def test_a_batch_that_was_stored_with_no_commit_takes_any(serving):
    with serving(hanging, {"small": "org/small"}) as client:
        batch = submit(client, [line("two", "hang")])
    with serving(mirror, {"small": "org/small@" + "a" * 40}) as client:
        reaching(client, batch, "completed")


def test_a_batch_needs_only_the_models_that_its_lines_name(serving):
    with serving(hanging, {"small": "A", "unrelated": "B"}) as client:
        batch = submit(client, [line("one", "hang", model="small"), line("nameless")])
        wait_until(lambda: counts(client, batch).failed == 1)
    with serving(mirror) as client:
        batch = reaching(client, batch, "completed")
        assert custom_ids(client, batch.output_file_id) == ["one"]


@pytest.mark.parametrize("fields", [{}, {"model": None}, {"model": "added"}])
def test_a_model_that_changes_in_mid_run_answers_no_line(serving, fields):
    models = {"small": "A"}
    name = fields.get("model") or "small"
    changes = ["B"]

    async def changing(url, body, tenant):
        request = json.loads(body)
        models["added"] = models.get("added", "A")
        if request["prompt"] == "change" and changes:
            models[name] = changes.pop()
        return 200, json.dumps([request["model"], models[request["model"]]]).encode()

    with serving(changing, models, concurrency=1) as client:
        lines = [line(prompt, prompt, **fields) for prompt in ("before", "change", "after")]
        batch = submit(client, [line("first"), *lines, line("typo", model="smal")])
        wait_until(lambda: error_codes(client, batch) == ["model_unavailable"])
        assert counts(client, batch).completed == 2
        models[name] = "A"
        batch = reaching(client, batch, "completed")
        rows = rows_of(client.files.content(batch.output_file_id).read())
        assert [row["response"]["body"] for row in rows[1:]] == [[name, "A"]] * 3
        assert custom_ids(client, batch.error_file_id) == ["typo"]


def test_a_batch_that_waits_for_its_model_is_free_for_a_server_that_has_it(serving):
    with serving(hanging) as client:
        batch = submit(client, [line("one", "hang")])
        other = submit(client, [line("two")])
    with serving(mirror, {"small": "B"}) as client:
        wait_until(lambda: error_codes(client, other) == ["model_unavailable"])
        client.batches.cancel(other.id)
        reaching(client, other, "cancelled")
        with serving(mirror):
            assert reaching(client, batch, "completed").request_counts.completed == 1


def test_a_cancel_keeps_the_results_so_far_whichever_server_gets_it(serving):
    with serving(hanging) as first:
        batch = submit(first, [line("one"), line("two", "hang")])
        queued = submit(first, [line("three")])
        wait_until(lambda: first.batches.retrieve(batch.id).request_counts.completed == 1)
        first.batches.cancel(queued.id)
        assert reaching(first, queued, "cancelled").output_file_id is None
        with serving(mirror) as second:
            assert second.batches.cancel(batch.id).status in ("cancelling", "cancelled")
            batch = reaching(second, batch, "cancelled")
            assert custom_ids(second, batch.output_file_id) == ["one"]


def test_each_key_has_its_own_files_and_batches(serving):
    async def naming(url, body, tenant):
        return 200, json.dumps(tenant).encode()

    with serving(naming) as default:
        clients = {
            "default": default,
            "ann": default.with_options(api_key="ann's"),
            "../bob": default.with_options(api_key="bob's"),
        }
        batches = {name: submit(client, [line("one")]) for name, client in clients.items()}
        for name, client in clients.items():
            own = reaching(client, batches[name], "completed")
            (row,) = rows_of(client.files.content(own.output_file_id).read())
            assert row["response"]["body"] == name
            files = {own.input_file_id, own.output_file_id}
            assert {file.id for file in client.files.list()} == files
            assert [batch.id for batch in client.batches.list()] == [own.id]
            for other in (other for other in clients.values() if other is not client):
                for ask in (other.files.retrieve, other.files.content, other.files.delete):
                    with pytest.raises(openai.NotFoundError):
                        ask(own.input_file_id)
                for ask in (other.batches.retrieve, other.batches.cancel):
                    with pytest.raises(openai.NotFoundError):
                        ask(own.id)
                with pytest.raises(openai.NotFoundError):
                    other.batches.create(
                        input_file_id=own.input_file_id,
                        endpoint="/v1/completions",
                        completion_window="24h",
                    )


def test_each_key_has_its_own_turn_and_its_own_bounded_queue(serving, monkeypatch):
    monkeypatch.setattr("engine.api.batches.queue.MAX_UNFINISHED_BATCHES", 2)
    with serving(hanging) as default:
        ann = default.with_options(api_key="ann's")
        first = submit(ann, [line("one", "hang")])
        second = submit(ann, [line("two")])
        with pytest.raises(openai.RateLimitError, match="unfinished"):
            submit(ann, [line("three")])
        reaching(ann, first, "in_progress")
        reaching(default, submit(default, [line("four")]), "completed")
        assert ann.batches.retrieve(second.id).status == "validating"
    with serving(mirror) as default:
        reaching(default.with_options(api_key="ann's"), second, "completed")


def test_a_drain_of_any_length_fails_no_line_and_running_ones_are_written(serving, monkeypatch):
    monkeypatch.setattr("engine.api.batches.retries._RETRY_SECONDS", (0,))
    monkeypatch.setattr("engine.api.batches.retries._PATIENT_SECONDS", (0.01,))
    refused = []
    started = []

    async def draining(url, body, tenant):
        if started:
            refused.append(body)
            return 503, b""
        started.append(body)
        await asyncio.to_thread(wait_until, lambda: len(refused) > 30)
        return 200, b'"before"'

    with serving(draining, concurrency=2) as client:
        batch = submit(client, [line(str(number)) for number in range(5)])
        wait_until(lambda: counts(client, batch).completed)
    with serving(mirror) as client:
        batch = reaching(client, batch, "completed")
        rows = rows_of(client.files.content(batch.output_file_id).read())
    assert [row["custom_id"] for row in rows] == list("01234")
    assert [row["response"]["body"] == "before" for row in rows] == [True] + [False] * 4


def test_no_line_fails_while_the_server_knows_no_model(serving):
    models = {"small": "A"}

    async def stopping(url, body, tenant):
        models.clear()
        return 503, b""

    with serving(stopping, models) as client:
        batch = submit(client, [line("one"), line("two", model="added")])
        wait_until(lambda: not models)
    with serving(mirror, {"small": "A", "added": "B"}) as client:
        batch = reaching(client, batch, "completed")
        assert custom_ids(client, batch.output_file_id) == ["one", "two"]


def test_a_folder_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "format").write_text("2")
    with pytest.raises(StartupError, match="format 2"):
        batches_router(tmp_path, mirror, dict)
