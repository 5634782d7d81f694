"""Tokenizes a long text in overlapping windows, since tokenizing takes 250 bytes for each token.

A cut changes only the tokens near it. So two windows are joined in the middle of their overlap, and
only if both have the same tokens there. Where they don't, the first window is made longer.
"""

from bisect import bisect_left
from collections.abc import Iterator

import tokenizers

from engine.errors import RequestError

WINDOW = 32768  # Characters, as is the next.
MARGIN = 512  # An overlap has three: what a cut may have changed, the seam, and the same again.
MAX_WINDOW_BYTES = 4 * 2**20


class _Window:
    def __init__(self, backend: tokenizers.Tokenizer, text: str, start: int, size: int) -> None:
        self.start = start
        self.end = start + size
        part = text[start : self.end]
        if len(part.encode()) > MAX_WINDOW_BYTES:
            run = (MAX_WINDOW_BYTES // 2) >> 20  # The window has just been doubled.
            raise RequestError(
                f"the text has a run of spaces or digits of more than {run} MiB", "prompt"
            )
        (self._encoding,) = backend.encode_batch([part], add_special_tokens=False)
        self.ids: list[int] = self._encoding.ids

    def index_at(self, position: int) -> int:
        """Of the first token that starts there or later."""
        return bisect_left(range(len(self.ids)), position, key=self._start_of)

    def boundary_before(self, position: int) -> int:
        index = self.index_at(position)
        return self._start_of(index - 1) if index else self.start

    def tokens_between(self, start: int, end: int) -> list[tuple[int, int]]:
        indexes = range(self.index_at(start), self.index_at(end))
        return [(self.ids[index], self._start_of(index)) for index in indexes]

    def _start_of(self, index: int) -> int:
        span = self._encoding.token_to_chars(index)
        assert span is not None  # Only an added special token has none.
        return self.start + span[0]


def encode_in_windows(backend: tokenizers.Tokenizer, text: str) -> Iterator[list[int]]:
    """The ids of the whole text, a part at a time, without added special tokens."""
    window = _Window(backend, text, start=0, size=WINDOW)
    first = 0  # The window's tokens before this one came from the last window.
    while window.end < len(text):
        seam = window.end - 2 * MARGIN
        following = _Window(backend, text, window.boundary_before(seam - MARGIN), WINDOW)
        if _agree(window, following, text, seam):
            yield window.ids[first : window.index_at(seam)]
            first = following.index_at(seam)
            window = following
        else:
            window = _Window(backend, text, window.start, size=2 * (window.end - window.start))
    yield window.ids[first:]


def _agree(window: _Window, following: _Window, text: str, seam: int) -> bool:
    end = seam + MARGIN
    # How a run of whitespace or digits is split can depend on its end, however far away that is.
    part = text[seam:end]
    if part.isspace() or part.isnumeric() or following.end <= window.end:
        return False
    tokens = window.tokens_between(seam, end)
    return bool(tokens) and tokens == following.tokens_between(seam, end)
