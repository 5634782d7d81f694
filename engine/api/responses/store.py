"""Stored responses, in a folder that several processes may share.

Format 1: `TENANT/ID` is a `Record` as JSON, and the file's time is its age. Each holds its whole
conversation, so none depends on another that may be gone.
"""

import heapq
import os
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from engine.api.batches.disk import write_whole
from engine.api.responses.ids import RESPONSE_ID
from engine.arithmetic import round_up

FORMAT = 1
_BLOCK_BYTES = 4096  # The least that a file takes on most disks.
_SLACK = 16  # A sweep frees this part of the store, and comes when as much has been written.


@dataclass(frozen=True)
class Retention:
    """The bounds of the store. With a size of 0 there is none."""

    size: int = 2**30
    seconds: float = 7 * 24 * 3600


class Record(msgspec.Struct):
    input: list[msgspec.Raw]  # The items that the response answered.
    response: msgspec.Raw
    key: str | None = None  # A digest of the key that may read it, where its folder doesn't tell.
    format: int = FORMAT


class _File(NamedTuple):
    time: float
    size: int
    path: str


class ResponseStore:
    """Thread-safe. Every method blocks on the disk, and may raise OSError."""

    def __init__(self, batch_dir: Path, retention: Retention) -> None:
        self.retention = retention
        self._batch_dir = Path(batch_dir).expanduser().absolute()
        self._root = self._batch_dir / "responses"
        self._written = 0  # Since the last sweep.
        self._sweeping = threading.Lock()

    def read(self, tenant: str, id: str) -> Record | None:
        if not RESPONSE_ID.fullmatch(id):  # So an id from a client can name no other path.
            return None
        with suppress(FileNotFoundError, msgspec.DecodeError):
            path = self._folder(tenant) / id
            if path.stat().st_mtime >= time.time() - self.retention.seconds:
                record = msgspec.json.decode(path.read_bytes(), type=Record)
                return record if record.format == FORMAT else None
        return None

    def write(self, tenant: str, id: str, record: Record) -> None:
        data = msgspec.json.encode(record)
        if len(data) > self.retention.size // 2:
            raise OSError(0, "it would take over half of response_store_mb")
        for folder in (self._batch_dir, self._root, self._folder(tenant)):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        self._written += round_up(write_whole(folder / id, [data]), _BLOCK_BYTES)
        if self._written > self.retention.size // _SLACK:
            self.sweep()

    def delete(self, tenant: str, id: str) -> None:
        (self._folder(tenant) / id).unlink(missing_ok=True)

    def sweep(self) -> None:
        """Removes old ones. Then the tenant that holds most loses its oldest, until all fit."""
        if not self._sweeping.acquire(blocking=False):
            return
        try:
            self._written = 0
            files = {folder: self._fresh_files(folder) for folder in self._root.glob("*/")}
            sizes = Counter({name: sum(file.size for file in own) for name, own in files.items()})
            while sizes.total() > self.retention.size - self.retention.size // _SLACK:
                ((largest, _),) = sizes.most_common(1)
                oldest = heapq.heappop(files[largest])
                sizes[largest] -= oldest.size
                Path(oldest.path).unlink(missing_ok=True)
        finally:
            self._sweeping.release()

    def _fresh_files(self, folder: Path) -> list[_File]:
        """As a heap. The others are removed."""
        files = []
        earliest = time.time() - self.retention.seconds
        with os.scandir(folder) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # Another process sweeps too.
                    about = entry.stat()
                    if about.st_mtime < earliest:
                        os.unlink(entry.path)
                    else:
                        size = round_up(about.st_size, _BLOCK_BYTES)
                        files.append(_File(about.st_mtime, size, entry.path))
        heapq.heapify(files)
        return files

    def _folder(self, tenant: str) -> Path:
        return self._root / quote(tenant, safe="").replace(".", "%2E")
