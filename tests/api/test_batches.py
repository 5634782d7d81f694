"""/v1/files and /v1/batches, with the `openai` client."""

import asyncio
from contextlib import contextmanager

import openai
import pytest
from openai.types import Batch, FileObject

from engine.api.app import bare_app
from engine.api.batches.routes import batches_router
from engine.errors import StartupError
from tests.api.test_batch_file import line, mirror, rows_of
from tests.servers import Server, wait_until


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


async def hanging(url, body):
    if b"hang" in body:
        await asyncio.Event().wait()
    return 200, body


@pytest.fixture
def serving(engine_thread, tmp_path):
    @contextmanager
    def serve(answer, **models):
        app = bare_app()
        app.include_router(batches_router(tmp_path, answer, models.copy))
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

    async def recording(url, body):
        asked.append(body)
        return 200, body

    with serving(hanging) as client:
        batch = submit(client, [line("one"), line("two", "hang"), line("three")])
        wait_until(lambda: client.batches.retrieve(batch.id).request_counts.completed == 2)
        client.files.delete(batch.input_file_id)
    with serving(recording) as client:
        batch = reaching(client, batch, "completed")
        assert custom_ids(client, batch.output_file_id) == ["one", "two", "three"]
    assert asked == [b'{"prompt": "hang"}']


@pytest.mark.parametrize("others", [{"small": "B"}, {"large": "A"}])
def test_a_batch_waits_for_its_own_model_and_holds_up_no_other(serving, others):
    with serving(hanging, small="A") as client:
        batch = submit(client, [line("one"), line("two", "hang")])
        wait_until(lambda: client.batches.retrieve(batch.id).request_counts.completed == 1)
    with serving(mirror, **others) as client:
        reaching(client, submit(client, [line("three")]), "completed")
        waiting = reaching(client, batch, "in_progress")
        assert [error.code for error in waiting.errors.data] == ["model_unavailable"]
    with serving(mirror, small="A", added="C") as client:
        batch = reaching(client, batch, "completed")
        assert (custom_ids(client, batch.output_file_id), batch.errors) == (["one", "two"], None)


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


def test_the_queue_of_batches_is_bounded(serving, monkeypatch):
    monkeypatch.setattr("engine.api.batches.queue.MAX_UNFINISHED_BATCHES", 1)
    with serving(hanging) as client:
        submit(client, [line("one", "hang")])
        with pytest.raises(openai.RateLimitError, match="unfinished"):
            submit(client, [line("two")])


def test_a_folder_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "format").write_text("2")
    with pytest.raises(StartupError, match="format 2"):
        batches_router(tmp_path, mirror, dict)
