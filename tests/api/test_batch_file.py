"""Batch files: bad lines, other encodings, pipes, and going on after a kill."""

import asyncio
import gzip
import json
import os
import signal
import subprocess
import sys
import threading

import pytest

from engine.api.batches import file as batch_file
from engine.api.batches import input as batch_input
from engine.api.batches import retries
from engine.api.batches.errors import BatchError
from engine.api.batches.file import BatchFile
from tests.servers import wait_until

# Answers with the request's own body, out of order; with a third argument, never answers "hang".
RUNNER = """
import asyncio, random, sys
from engine.api.batches.file import BatchFile

async def answer(url, body):
    await asyncio.sleep(1000 if b"hang" in body and sys.argv[3:] else random.random() / 100)
    return 200, body

with BatchFile(*sys.argv[1:3]) as job:
    asyncio.run(job.run(answer, concurrency=8, progress=False))
"""


def line(id, prompt="a", url="/v1/completions", **body):
    request = {"custom_id": id, "method": "POST", "url": url, "body": {"prompt": prompt, **body}}
    return json.dumps(request, ensure_ascii=False)


def rows_of(data):
    return [json.loads(row) for row in data.decode().splitlines()]


async def mirror(url, body):
    return 200, body


def run(folder, data, answer=mirror, **options):
    (folder / "in").write_bytes(data if isinstance(data, bytes) else "\n".join(data).encode())
    with BatchFile(folder / "in", folder / "out", **options) as job:
        asyncio.run(job.run(answer, progress=False))
    return rows_of((folder / "out").read_bytes())


def test_bad_lines_get_their_own_rows_and_the_rest_run(engine_thread, server, tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    lines = [
        line("good", temperature=0),
        line("long", [5] * 9000),
        line("cut")[:-9],
        line("streamed", stream=True),
        "",
        line("good"),
        line("elsewhere", url="/v1/moderations"),
        "[1]",
        line("other", model="other"),
        json.dumps({"custom_id": "chat", "url": "/v1/chat/completions", "body": chat}),
    ]
    (tmp_path / "in").write_text("\n".join(lines))
    with BatchFile(tmp_path / "in", tmp_path / "out") as job:
        engine_thread.run(job.run(server.service.answer, progress=False))
    assert (job.total, job.completed, job.failed) == (9, 2, 7)
    first, *bad, last = rows_of((tmp_path / "out").read_bytes())
    assert first["response"]["body"]["choices"] == server.ask(prompt="a", temperature=0)["choices"]
    assert (last["response"]["body"]["object"], last["error"]) == ("chat.completion", None)
    expected = [
        ("long", 2, 400, "8192"),
        ("cut", 3, None, "JSON"),
        ("streamed", 4, 400, "streamed"),
        ("good", 6, None, "line 1 has the same custom_id"),
        ("elsewhere", 7, None, "/v1/moderations"),
        (None, 8, None, "object"),
        ("other", 9, 404, "other"),
    ]
    for row, (id, number, status, words) in zip(bad, expected, strict=True):
        assert (row["custom_id"], row["error"]["line"]) == (id, number)
        assert (row["response"] and row["response"]["status_code"]) == status
        assert words in row["error"]["message"]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\n \n\n"])
def test_however_a_file_is_saved_it_is_the_same_input(tmp_path, encoding, ending):
    prompts = ["café 🙂", "one\u2028two\x85", "three"]
    lines = [line(str(place), prompt) for place, prompt in enumerate(prompts)]
    clean = run(tmp_path, lines)
    (tmp_path / "out").unlink()
    rows = run(tmp_path, (ending.join(lines) + ending).encode(encoding))
    assert [row["response"]["body"]["prompt"] for row in rows] == prompts
    assert [row["id"] for row in rows] == [row["id"] for row in clean]


def test_a_line_of_bad_bytes_too_long_or_too_deep_fails_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(batch_input, "MAX_BODY_BYTES", 2**20)
    deep = line("deep").replace('"a"', "[" * 100_000)
    lines = [line("latin", "é"), line("long", "a" * 3 * 2**20), deep, line("good")]
    rows = run(tmp_path, "\n".join(lines).encode("latin-1"))
    assert [row["custom_id"] for row in rows] == ["latin", "long", "deep", "good"]
    for row, words in zip(rows, ["UTF-8", "1 MiB", "deep"], strict=False):
        assert words in row["error"]["message"]
    assert rows[-1]["error"] is None


def test_a_killed_run_goes_on_and_ends_in_the_order_of_the_input(tmp_path):
    source, target = tmp_path / "in", tmp_path / "out"
    source.write_text("\n".join(line(str(n), "hang" if n % 20 == 0 else "a") for n in range(100)))
    command = [sys.executable, "-c", RUNNER, source, target]
    with subprocess.Popen([*command, "hang"]) as process:
        try:
            wait_until(lambda: target.exists() and target.read_bytes().count(b"\n") == 95)
            with pytest.raises(BatchError, match="another run"):
                BatchFile(source, target)
        finally:
            process.send_signal(signal.SIGKILL)
    before = target.read_bytes().splitlines()
    subprocess.run(command, check=True)
    assert [row["custom_id"] for row in rows_of(target.read_bytes())] == list(map(str, range(100)))
    assert set(before) <= set(target.read_bytes().splitlines())


def test_an_output_cut_at_any_byte_resumes_with_only_the_missing_rows(tmp_path):
    lines, asked = [line("one"), line("two")], []

    async def counting(url, body):
        asked.append(body)
        return 200, body

    run(tmp_path, lines)
    whole = (tmp_path / "out").read_bytes()
    for size in [*range(0, len(whole), 7), len(whole) - 1, len(whole)]:
        (tmp_path / "out").write_bytes(whole[:size])
        asked.clear()
        assert [row["custom_id"] for row in run(tmp_path, lines, counting)] == ["one", "two"]
        assert len(asked) == 2 - whole[:size].count(b"\n")


def test_nothing_else_is_overwritten_or_resumed(tmp_path):
    run(tmp_path, [line("one")])
    results = (tmp_path / "out").read_bytes()
    cases = [
        (results, [line("one", "edited")], {}),
        (results, [line("one")], {"model": "another"}),
        (results * 2, [line("one")], {}),
        (results + b"my notes", [line("one")], {}),
        (b"my notes", [line("one")], {}),
    ]
    for content, lines, options in cases:
        (tmp_path / "out").write_bytes(content)
        with pytest.raises(BatchError, match="choose another output"):
            run(tmp_path, lines, **options)
        assert (tmp_path / "out").read_bytes() == content
    with pytest.raises(BatchError, match="choose another output"):
        BatchFile(tmp_path / "in", tmp_path / "in")


@pytest.mark.parametrize(
    ("data", "target", "words"),
    [
        (None, "out", "No such file"),
        (b"\n\n", "out", "no requests"),
        (gzip.compress(b"{}", mtime=0), "out", "compressed"),
        (b"{}", "missing/out", "can't write"),
        (b"{}", ".", "directory"),
    ],
)
def test_a_mistake_in_the_files_is_one_line(tmp_path, data, target, words):
    if data is not None:
        (tmp_path / "in").write_bytes(data)
    with pytest.raises(BatchError, match=words):
        BatchFile(tmp_path / "in", tmp_path / target)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("names", [("-", "-"), ("/dev/stdin", "/dev/stdout")])
def test_pipes_are_read_and_written(names):
    data = line("one").encode("utf-16")
    done = subprocess.run([sys.executable, "-c", RUNNER, *names], input=data, capture_output=True)
    assert [row["custom_id"] for row in rows_of(done.stdout)] == ["one"]


def test_a_device_is_simply_written_to(tmp_path):
    (tmp_path / "in").write_text(line("one"))
    with BatchFile(tmp_path / "in", os.devnull) as job:
        asyncio.run(job.run(mirror, progress=False))
    assert job.completed == 1


def test_an_outage_is_retried_and_never_written_as_a_result(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "_RETRY_SECONDS", (0, 0))
    outcomes = [(503, b""), ConnectionError(), (429, b""), (503, b""), (200, b"{}")]

    async def flaky(url, body):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    with pytest.raises(BatchError, match="line 1 got no answer"):
        run(tmp_path, [line("one")], flaky)
    assert (tmp_path / "out").read_bytes() == b""
    assert run(tmp_path, [line("one")], flaky)[0]["error"] is None


def test_a_patient_run_pauses_between_tries_and_never_gives_up(tmp_path, monkeypatch):
    pauses = []
    sleep = asyncio.sleep

    async def hurried(seconds):
        if threading.current_thread() is not ours:  # The servers of other tests sleep too.
            return await sleep(seconds)
        pauses.append(seconds)
        await sleep(0)

    ours = threading.current_thread()

    async def draining(url, body):
        return (503, b"") if len(pauses) < 1000 else (200, body)

    monkeypatch.setattr(asyncio, "sleep", hurried)
    (tmp_path / "in").write_text(line("one"))
    with BatchFile(tmp_path / "in", tmp_path / "out") as job:
        asyncio.run(job.run(draining, progress=False, patient=True))
    assert (job.completed, job.failed) == (1, 0)
    assert min(pauses[10:]) >= 1


def test_the_event_loop_gets_a_turn_between_lines_and_while_the_output_is_stuck(tmp_path):
    (tmp_path / "in").write_text("\n".join(line(str(n), "a" * 2000) for n in range(200)))
    reader, writer = os.pipe()  # It holds far fewer rows than these.
    begun = []

    async def counting(url, body):
        begun.append(body)
        return 200, body

    async def main(job, pipe):
        running = asyncio.create_task(job.run(counting, progress=False))
        most = 0
        while (before := len(begun)) < 200:
            await asyncio.sleep(0)
            most = max(most, len(begun) - before)
        assert job.remaining
        for _ in range(200):
            await asyncio.to_thread(pipe.readline)
        await running
        return most

    with (
        open(reader, "rb") as pipe,
        open(writer, "wb"),
        BatchFile(tmp_path / "in", f"/dev/fd/{writer}") as job,
    ):
        assert asyncio.run(main(job, pipe)) == 1


def test_large_lines_take_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(batch_file, "_RUNNING_BYTES", 3000)
    running = []
    counts = []

    async def counting(url, body):
        running.append(body)
        await asyncio.sleep(0.01)
        counts.append(len(running))
        return 200, running.pop()

    assert len(run(tmp_path, [line(str(n), "a" * 1000) for n in range(9)], counting)) == 9
    assert max(counts) <= 3


def test_batch_lines_wait_behind_interactive_requests(odd_server, tmp_path):
    service, seen = odd_server.service, []

    async def nothing(requests):
        seen.extend(requests)
        return
        yield

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(service.engine, "generate", nothing)
        odd_server.post(prompt="a", priority=2**31 - 1)
        run(tmp_path, [line("one", priority=-(2**31))], service.answer)
    assert seen[0].priority < seen[1].priority
