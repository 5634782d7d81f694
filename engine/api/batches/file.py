"""Answers a file of requests into a file of results, and goes on after a kill.

A row's id holds the input's identity and the request's place in it, so the output alone says what
is done and whose it is.
"""

import asyncio
import fcntl
import os
import shutil
import sqlite3
import sys
import uuid
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, Self

import msgspec
from tqdm import tqdm

from engine.api.batches.input import BatchInput, Line
from engine.api.errors import RETRY_STATUSES

Answer = Callable[[str, bytes], Awaitable[tuple[int, bytes]]]  # (url, body) to (status, body).

URLS = ("/v1/chat/completions", "/v1/completions")
_RETRY_SECONDS = (0.25, 0.5, 1, 2, 4, 8, 15, 30)


class BatchError(RuntimeError):
    """The run can't start or go on. What was written stays, and can be resumed."""


class UnavailableError(BatchError):
    """Nothing has answered for about a minute."""


class Row(msgspec.Struct):
    """What is read back from a result."""

    id: str
    error: dict[str, Any] | None


class BatchFile:
    """One job, as a context manager. Opening it checks both files and needs no engine.

    "-" is standard input or output. `model` joins the input's identity, so that one output never
    mixes two models' results.
    """

    def __init__(
        self,
        source: str | Path,
        target: str | Path,
        *,
        model: str | None = None,
        urls: Collection[str] = URLS,
    ) -> None:
        self.completed = self.failed = 0
        self._target = Path(target)
        # /dev/stdout may lead to a regular file, which is still not ours to resume or replace.
        is_stream = str(target).startswith(("/dev/std", "/dev/fd/", "/proc/")) or str(target) == "-"
        self._is_regular = not is_stream and (self._target.is_file() or not self._target.exists())
        self._size = 0
        with ExitStack() as stack:
            with _explained(f"can't read {source}"), _open(source, "rb") as file:
                self._input = BatchInput(file, urls, model or "")
            stack.callback(self._input.close)
            self.total = self._input.total
            if not self.total:
                raise BatchError(f"{source} holds no requests")
            self._id_prefix = f"batch_req_{self._input.identity}_"
            with _explained(f"can't write {target}"):
                self._output = _open(target, "a+b" if self._is_regular else "ab")
                stack.callback(self._close_output)
                if self._is_regular:
                    self._resume()
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._stack, _explained(f"can't write {self._target}"):
            if self._is_regular:
                os.fsync(self._output.fileno())
                # In a folder that takes no new file, the rows stay in the order they finished.
                with suppress(PermissionError):
                    self._sort()

    @property
    def remaining(self) -> int:
        return self.total - self.completed - self.failed

    async def run(self, answer: Answer, *, concurrency: int = 512, progress: bool = True) -> None:
        """Answers the remaining requests, writing each result as it comes."""
        lines = self._input.unanswered()

        async def work(bar: tqdm) -> None:
            for line in lines:
                self._write(line, *await _answered(answer, line))
                bar.set_postfix_str(f"{self.failed} failed", refresh=False)
                bar.update()
                await asyncio.sleep(0)  # Refusals never wait, and mustn't hog the event loop.

        done = self.total - self.remaining
        with tqdm(total=self.total, initial=done, unit="request", disable=not progress) as bar:
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(min(max(1, concurrency), self.remaining)):
                        group.create_task(work(bar))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    def _write(self, line: Line, status: int | None, body: bytes) -> None:
        response = error = None
        if status is not None:
            id = uuid.uuid4().hex
            response = {"status_code": status, "request_id": id, "body": msgspec.Raw(body)}
        if status != 200:
            code, message = _cause(status, body) if status else ("invalid_line", line.fault)
            error = {"code": code, "message": f"line {line.number}: {message}", "line": line.number}
        row = {"id": f"{self._id_prefix}{line.place}", "custom_id": line.custom_id}
        data = msgspec.json.encode(row | {"response": response, "error": error})
        # Readers that split on every Unicode line break must still find one row a line.
        for mark in "\x85\u2028\u2029":
            data = data.replace(mark.encode(), b"\\u%04x" % ord(mark))
        with _explained(f"can't write {self._target}"):
            self._output.write(data + b"\n")
            self._output.flush()
            self._count(line.place, len(data) + 1, error is not None)

    def _count(self, place: int, size: int, has_failed: bool) -> bool:
        is_new = self._input.mark(place, self._size)
        self._size += size
        self.failed += has_failed
        self.completed += not has_failed
        return is_new

    def _resume(self) -> None:
        try:
            fcntl.flock(self._output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BatchError(f"another run is writing {self._target}") from None
        opening = b'{"id":"' + self._id_prefix.encode()
        self._output.seek(0)
        while head := self._output.readline(len(opening)):
            data = head + self._output.readline() if head == opening else head
            if opening.startswith(head) and not data.endswith(b"\n"):
                self._output.truncate(self._size)  # A kill cut this row.
                return
            with suppress(ValueError):
                row = msgspec.json.decode(data, type=Row)
                place = int(row.id.removeprefix(self._id_prefix))
                if head == opening and self._count(place, len(data), row.error is not None):
                    continue
            raise BatchError(
                f"{self._target} holds something other than this input's results with this model; "
                "remove it, or choose another output"
            )

    def _sort(self) -> None:
        """Puts a finished output in the order of the input, to be read side by side."""
        if self.remaining or all(a < b for a, b in pairwise(self._input.result_starts())):
            return
        target = self._target.resolve()
        draft = target.with_name(f".{target.name}.sorting")
        try:
            with open(draft, "wb") as file:
                shutil.copymode(target, draft)
                for start in self._input.result_starts():
                    self._output.seek(start)
                    file.write(self._output.readline())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def _close_output(self) -> None:
        with suppress(OSError):  # Every row is flushed, so this would only repeat a failed write.
            self._output.close()


async def _answered(answer: Answer, line: Line) -> tuple[int | None, bytes]:
    if line.fault:
        return None, b""
    for pause in (0, *_RETRY_SECONDS):
        if pause:
            await asyncio.sleep(pause)
        try:
            status, body = await answer(line.url, line.body)
        except Exception as error:  # A replica that died, which says nothing about the request.
            cause = repr(error)
            continue
        if status not in RETRY_STATUSES:
            return status, body
        cause = _cause(status, body)[1]
    raise UnavailableError(
        f"line {line.number} got no answer ({cause:.200}); run the same command to go on"
    )


def _cause(status: int, body: bytes) -> tuple[str, str]:
    """The code and the message of an error body."""
    try:
        error = msgspec.json.decode(body)["error"]
        return error["code"] or error["type"], error["message"]
    except (ValueError, LookupError, TypeError):
        return "server_error", f"status {status}"


def _open(path: str | Path, mode: str) -> BinaryIO:
    if str(path) == "-":
        path = os.dup((sys.stdin if mode == "rb" else sys.stdout).fileno())  # type: ignore[assignment]
    file: Any = open(path, mode)  # noqa: SIM115
    return file


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, sqlite3.Error) as error:
        raise BatchError(f"{what}: {getattr(error, 'strerror', None) or error}") from None
