"""Uploaded files and batches, kept in a folder that several processes may share.

Format 1: `format` holds the number; `files/ID.json` and `batches/ID.json` hold OpenAI's objects,
each replaced atomically; `ID.SUFFIX` beside them holds content, a batch's models, work in progress
and locks. Those are the default tenant's. Any other has the same two folders in `tenants/NAME`.
"""

import os
import re
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import msgspec

from engine.api.batches.disk import write_whole
from engine.api.errors import ApiError
from engine.errors import StartupError
from engine.protocol.messages import DEFAULT_TENANT

FORMAT = "1"
ENDED = ("completed", "failed", "cancelled")

Record = dict[str, Any]


class Unfinished(NamedTuple):
    """A batch that still has its input."""

    tenant: str
    id: str
    is_cancelled: bool


class Records:
    """The records of one kind."""

    def __init__(self, root: Path, folder: Path, id_prefix: str) -> None:
        self._root = root
        self._folder = folder
        self._id_prefix = id_prefix
        self._id = re.compile(id_prefix + "[0-9a-f]{32}")

    def new_id(self) -> str:
        """Ids sort by age."""
        if not self._folder.exists():
            self._root.mkdir(0o700, parents=True, exist_ok=True)
            write_whole(self._root / "format", [FORMAT.encode()])
            self._folder.mkdir(parents=True, exist_ok=True)
        return f"{self._id_prefix}{time.time_ns():016x}{secrets.token_hex(8)}"

    def ids(self, suffix: str = "json") -> list[str]:
        """Oldest first. With a `suffix`, those that have such a file beside their record."""
        try:
            names = set(os.listdir(self._folder))
        except FileNotFoundError:
            return []
        ending = f".{suffix}"
        ids = [name.removesuffix(ending) for name in names if name.endswith(ending)]
        return sorted(id for id in ids if self._id.fullmatch(id) and f"{id}.json" in names)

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
    """One tenant's files and batches."""

    def __init__(self, root: Path, tenant: str) -> None:
        folder = root
        if tenant != DEFAULT_TENANT:
            folder = root / "tenants" / quote(tenant, safe="").replace(".", "%2E")
        self.files = Records(root, folder / "files", "file-")
        self.batches = Records(root, folder / "batches", "batch_")

    def add_file(self, id: str, name: str, purpose: str, content: Iterable[bytes]) -> Record:
        size = write_whole(self.files.path(id, "content"), content)
        record = {"id": id, "object": "file", "filename": name, "purpose": purpose, "bytes": size}
        return self.files.write(record | {"created_at": int(time.time()), "status": "processed"})

    def delete_file(self, id: str) -> None:
        self.files.read(id)
        for suffix in ("json", "content"):
            self.files.path(id, suffix).unlink(missing_ok=True)


class BatchFolder:
    """Every tenant's store. Nothing is written before the first upload."""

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
        self._root = folder

    def store(self, tenant: str) -> BatchStore:
        return BatchStore(self._root, tenant)

    def unfinished(self) -> list[Unfinished]:
        """Whichever process made them. Each tenant's are in order of age."""
        tenants = [DEFAULT_TENANT]
        with suppress(FileNotFoundError), os.scandir(self._root / "tenants") as entries:
            tenants += [unquote(entry.name) for entry in entries if entry.is_dir()]
        found = []
        for tenant in tenants:
            batches = self.store(tenant).batches
            for id in batches.ids("input"):
                found.append(Unfinished(tenant, id, batches.path(id, "cancel").exists()))
        return found
