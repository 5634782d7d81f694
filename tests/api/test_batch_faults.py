"""Batches on servers that are processes of their own, which die or run out of disk."""

import resource
import signal
import subprocess
import sys
from contextlib import contextmanager

import openai
import pytest

from tests.api.test_batch_file import line
from tests.api.test_batches import counts, custom_ids, error_codes, reaching, submit
from tests.servers import Server, wait_until

# Answers with 1 KB. With a second argument, it never answers "hang".
SERVER = """
import asyncio, sys, uvicorn
from engine.api.app import bare_app
from engine.api.batches.routes import batches_router
from engine.api.standalone import bind

async def answer(url, body, tenant):
    await asyncio.sleep(1000 if b"hang" in body and sys.argv[2:] else 0)
    return 200, b'"%b"' % (b"a" * 1000)

app = bare_app()
app.include_router(batches_router(sys.argv[1], answer, {"small": "A"}.copy, 8))
listener = bind("127.0.0.1", 0)
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(app, log_config=None)).run([listener])
"""
IDS = [str(number) for number in range(100)]


@contextmanager
def serving(*arguments):
    command = [sys.executable, "-c", SERVER, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            yield process, Server(f"http://127.0.0.1:{int(process.stdout.readline())}").openai
        finally:
            process.kill()


def limit_files(process, size=resource.RLIM_INFINITY):
    """To the process, the disk is full once a file has this size."""
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_a_batch_outlasts_a_full_disk_and_can_be_cancelled_on_one(tmp_path):
    with serving(tmp_path) as (process, client):
        limit_files(process, 20_000)
        cancelled, kept = [submit(client, map(line, IDS)) for _ in range(2)]
        wait_until(lambda: error_codes(client, cancelled) == ["disk_full"])

        limit_files(process, 0)
        with pytest.raises(openai.InternalServerError, match="disk is full") as refusal:
            submit(client, [line("one")])
        assert refusal.value.status_code == 503
        assert client.batches.cancel(cancelled.id).status == "cancelling"
        wait_until(lambda: error_codes(client, kept) == ["disk_full"])

        limit_files(process, 30_000)
        cancelled = reaching(client, cancelled, "cancelled")
        written = custom_ids(client, cancelled.output_file_id)
        assert 10 < len(written) == len(set(written)) == cancelled.request_counts.completed
        wait_until(lambda: counts(client, kept).completed > 20)

        limit_files(process)
        kept = reaching(client, kept, "completed")
        assert (custom_ids(client, kept.output_file_id), kept.errors) == (IDS, None)


def test_the_living_server_takes_over_the_batches_of_a_dead_one(tmp_path):
    with serving(tmp_path) as (other, living), serving(tmp_path, "hang") as (process, dying):
        living.batches.list()  # It has started, and found an empty folder.
        other.send_signal(signal.SIGSTOP)  # Or it might get to the batch first.
        batch = submit(dying, [line(id, "hang" if id == "7" else "a") for id in IDS])
        wait_until(lambda: counts(dying, batch).completed == 99)
        other.send_signal(signal.SIGCONT)
        reaching(living, submit(living, [line("later")]), "completed")
        assert counts(living, batch).completed == 99  # Its own server still has it.
        process.kill()
        batch = reaching(living, batch, "completed")
        assert custom_ids(living, batch.output_file_id) == IDS
