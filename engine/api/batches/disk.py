"""Writes files that a crash can't tear, and tells a full disk from other failures."""

import errno
import os
import secrets
import sqlite3
from collections.abc import Iterable
from pathlib import Path

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# SQLite reports a quota or a limit on a file's size as a failed write.
_NO_ROOM_IN_SQLITE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)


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


def is_disk_full(error: BaseException) -> bool:
    if isinstance(error, sqlite3.OperationalError):
        return error.sqlite_errorcode in _NO_ROOM_IN_SQLITE
    return isinstance(error, OSError) and error.errno in _NO_ROOM
