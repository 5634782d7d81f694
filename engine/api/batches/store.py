"""Uploaded files and batches, kept in a folder that several processes may share.

Format 1: `format` holds the number; `files/ID.json` and `batches/ID.json` hold OpenAI's objects,
each replaced atomically; `ID.SUFFIX` beside them holds content, a batch's models, work in progress
and locks.
"""

import os
import re
import secrets
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from engine.api.errors import ApiError
from engine.errors import StartupError

FORMAT = "1"

Record = dict[str, Any]


class Shelf:
    """The records of one kind."""

    def __init__(self, root: Path, name: str, id_prefix: str) -> None:
        self._root = root
        self._folder = root / name
        self._id_prefix = id_prefix
        self._id = re.compile(id_prefix + "[0-9a-f]{32}")

    def new_id(self) -> str:
        """Ids sort by age."""
        if not self._folder.exists():
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            write_whole(self._root / "format", [FORMAT.encode()])
            self._folder.mkdir(exist_ok=True)
        return f"{self._id_prefix}{time.time_ns():016x}{secrets.token_hex(8)}"

    def ids(self) -> list[str]:
        """Oldest first."""
        return sorted(path.stem for path in self._folder.glob(f"{self._id_prefix}*.json"))

    def path(self, id: str, suffix: str) -> Path:
        if not self._id.fullmatch(id):  # So an id from a client can name no other path.
            raise self._missing(id)
        return self._folder / f"{id}.{suffix}"

    def read(self, id: str) -> Record:
        try:
            return msgspec.json.decode(self.path(id, "json").read_bytes())
        except FileNotFoundError:
            raise self._missing(id) from None

    def write(self, record: Record) -> Record:
        write_whole(self.path(record["id"], "json"), [msgspec.json.encode(record)])
        return record

    def _missing(self, id: str) -> ApiError:
        return ApiError(404, f"{id!r:.80} is not among this server's {self._folder.name}")


class BatchStore:
    """Nothing is written before the first upload."""

    def __init__(self, folder: Path) -> None:
        folder = Path(folder).expanduser().absolute()
        mark = folder / "format"
        if folder.exists() and not folder.is_dir():
            raise StartupError(f"the batch folder {folder} is a file; choose another")
        if mark.exists() and (found := mark.read_text().strip()) != FORMAT:
            raise StartupError(
                f"{folder} holds batches in format {found:.20}, and this version reads format "
                f"{FORMAT}; upgrade Quire or choose another batch folder"
            )
        self.files = Shelf(folder, "files", "file-")
        self.batches = Shelf(folder, "batches", "batch_")

    def add_file(self, id: str, name: str, purpose: str, content: Iterable[bytes]) -> Record:
        size = write_whole(self.files.path(id, "content"), content)
        record = {"id": id, "object": "file", "filename": name, "purpose": purpose, "bytes": size}
        return self.files.write(record | {"created_at": int(time.time()), "status": "processed"})

    def delete_file(self, id: str) -> None:
        self.files.read(id)
        for suffix in ("json", "content"):
            self.files.path(id, suffix).unlink(missing_ok=True)


def write_whole(path: Path, parts: Iterable[bytes]) -> int:
    """After a crash, `path` has all of its old content or all of the new. Returns its size."""
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with open(draft, "wb") as file:
            size = sum(map(file.write, parts))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return size
