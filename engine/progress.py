"""Shows how far a slow part of start-up has come."""

import sys
import time
from typing import Any

from tqdm import tqdm

QUIET_SECONDS = 2.0  # Work that ends sooner shows nothing.
LINE_SECONDS = 5.0


class Progress(tqdm):
    """A bar on a terminal. Anywhere else, as in a Ray actor or a log, a line now and then."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._due = time.monotonic() + QUIET_SECONDS
        self._draws = sys.stderr.isatty()
        self._label = options.get("desc")
        super().__init__(*arguments, **options | {"leave": False, "miniters": 1})

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if time.monotonic() < self._due:
            return False
        if self._draws:
            return super().display(msg, pos)
        if msg is None and self.total:
            self._due = time.monotonic() + LINE_SECONDS
            size = f" of {self.format_sizeof(self.total, 'B')}" if self.unit == "B" else ""
            print(f"{self._label}: {self.n / self.total:.0%}{size}", file=sys.stderr, flush=True)
        return False


class Download(Progress):
    """For the Hub's client, which makes several bars. Only that of the bytes on disk is shown."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        is_hidden = options.get("unit") != "B" or options.get("desc") == "Downloading bytes"
        super().__init__(*arguments, **options | {"desc": "Downloading", "disable": is_hidden})

    def set_description(self, desc: str | None = None, refresh: bool | None = True) -> None:
        """The client says that it is done in this way, and never closes the bar."""
        self.close()
