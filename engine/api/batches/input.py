"""Reads a batch file, however it was saved, into a table on disk that holds one row a request."""

import hashlib
import io
import json
import re
import sqlite3
import threading
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from typing import Any, BinaryIO, NamedTuple

import msgspec

from engine.api.limits import MAX_BODY_BYTES
from engine.api.unreadable import cause_of

_CUSTOM_ID = re.compile(rb'"custom_id"\s*:\s*("(?:[^"\\]|\\.){0,1024}")')
_PADDING = " \t\r\n\ufeff\x1a\0"  # Joined files have a BOM inside; DOS tools end one with ^Z.
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zX", b"BZh", b"PAR1")
_BYTES_AT_ONCE = 2**20
_LINES_AT_ONCE = 256


class InputLine(NamedTuple):
    """One request. With a `fault` it can't be run, and `url` and `body` are empty."""

    place: int  # Among the requests, from 1.
    number: int  # In the file, where blank lines count.
    custom_id: str | None
    url: str
    body: bytes
    fault: str | None


class _Envelope(msgspec.Struct):
    custom_id: str
    url: str
    body: msgspec.Raw
    method: str = "POST"


class BatchInput:
    """The requests, and where the result of each stands in the output.

    The table is a temporary SQLite file, so memory doesn't grow with the input, a pipe is read only
    once, and a later edit of the file changes nothing.
    """

    def __init__(
        self, file: BinaryIO, urls: Collection[str], salt: str, abandoned: threading.Event | None
    ) -> None:
        """Raises ValueError if the file is no text at all, or once `abandoned` is set."""
        self._table = sqlite3.connect("", check_same_thread=False)
        self._table.execute(
            "CREATE TABLE lines (place INTEGER PRIMARY KEY, number, custom_id, url, body, fault)"
        )
        self._table.execute("CREATE UNIQUE INDEX ids ON lines (custom_id) WHERE fault IS NULL")
        self._table.execute("CREATE TABLE results (place INTEGER PRIMARY KEY, start)")
        digest = hashlib.sha256(salt.encode() + b"\n")
        self.total = 0
        for self.total, (number, data) in enumerate(_lines(file), 1):
            if abandoned and abandoned.is_set():
                raise ValueError("the run was stopped")
            digest.update(data + b"\n")
            self._add(_parse(self.total, number, data, urls))
        self.identity = digest.hexdigest()[:24]  # The same for every way of saving the file.

    def unanswered(self, after: int) -> list[InputLine]:
        """The next few requests without a result, past the place `after`."""
        query = (
            "SELECT * FROM lines WHERE place > ? AND place NOT IN (SELECT place FROM results) "
            "ORDER BY place LIMIT ?"
        )
        lines = []
        size = 0
        with closing(self._table.execute(query, (after, _LINES_AT_ONCE))) as found:
            for line in map(InputLine._make, found):
                lines.append(line)
                size += len(line.body)
                if size >= _BYTES_AT_ONCE:
                    break
        return lines

    def mark(self, place: int, start: int) -> bool:
        """Records a result's offset. False if there is no such request, or it has a result."""
        query = "INSERT OR IGNORE INTO results VALUES (?, ?)"
        return 0 < place <= self.total and bool(self._table.execute(query, (place, start)).rowcount)

    def result_starts(self) -> Iterator[int]:
        """The results' offsets, in the order of the requests."""
        return (row[0] for row in self._table.execute("SELECT start FROM results ORDER BY place"))

    def close(self) -> None:
        self._table.close()

    def _add(self, line: InputLine) -> None:
        try:
            self._table.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?)", line)
        except sqlite3.IntegrityError:
            query = "SELECT number FROM lines WHERE custom_id = ? AND fault IS NULL"
            (first,) = self._table.execute(query, (line.custom_id,)).fetchone()
            self._add(line._replace(url="", body=b"", fault=f"line {first} has the same custom_id"))


def _lines(file: Any) -> Iterator[tuple[int, bytes]]:
    """Numbered lines in UTF-8, without the blank ones. Of an overlong line, only its start."""
    head = file.read(4)
    if head.startswith(_ARCHIVES):
        raise ValueError("it is compressed or binary; unpack it to JSON lines first")
    encoding = json.detect_encoding(head)
    # Either way, a line with bad bytes stays invalid UTF-8, and fails alone.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    text = io.TextIOWrapper(io.BufferedReader(_Rejoined(head, file)), encoding, errors, "\n")
    number = 0
    while line := text.readline(MAX_BODY_BYTES + 1):
        number += 1
        rest = line
        while len(rest) > MAX_BODY_BYTES and not rest.endswith("\n"):
            rest = text.readline(MAX_BODY_BYTES + 1)
        if content := line if len(line) > MAX_BODY_BYTES else line.strip(_PADDING):
            yield number, content.encode(errors=errors)


class _Rejoined(io.RawIOBase):
    """A file with the bytes already read put back, since a pipe can't seek."""

    def __init__(self, head: bytes, file: Any) -> None:
        self._head = io.BytesIO(head)
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or self._file.readinto(buffer)


def _parse(place: int, number: int, data: bytes, urls: Collection[str]) -> InputLine:
    try:
        if len(data) > MAX_BODY_BYTES:
            raise ValueError(f"it is larger than {MAX_BODY_BYTES >> 20} MiB")
        envelope = msgspec.json.decode(data.decode(), type=_Envelope)
        if envelope.method.upper() != "POST":
            raise ValueError(f"method must be POST; got {envelope.method!r:.40}")
        if envelope.url not in urls:
            raise ValueError(f"url must be {' or '.join(urls)}; got {envelope.url!r:.80}")
        return InputLine(
            place, number, envelope.custom_id, envelope.url, bytes(envelope.body), None
        )
    except UnicodeError:
        fault = "it is not valid UTF-8; save the file as UTF-8"
    except RecursionError:
        fault = "its JSON is nested too deeply"
    except msgspec.ValidationError as error:
        fault = f"it must be an object with custom_id, url and body ({error})"
    except msgspec.DecodeError as error:
        fault = f"it is not one whole JSON object ({cause_of(error, data)})"
        if b"}\r{" in data:
            fault += "; only a newline ends a line, not a carriage return"
    except ValueError as error:
        fault = str(error)
    custom_id = None
    if match := _CUSTOM_ID.search(data):
        with suppress(ValueError):
            custom_id = msgspec.json.decode(match[1])
    return InputLine(place, number, custom_id, "", b"", fault)
