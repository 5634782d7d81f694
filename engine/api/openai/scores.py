"""Writes the engine's flat scores in the three shapes that clients read."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from engine.outputs import Logprob
from engine.protocol.messages import Scores
from engine.text.spelling import split_text
from engine.text.tokenizer import Tokenizer

LOWEST = -9999.0  # JSON has no minus infinity.
_ROWS_AT_ONCE = 1024
_CONTINUATION_BYTES = range(0x80, 0xC0)  # Of UTF-8.


class _Candidate(msgspec.Struct, gc=False):
    token: str
    logprob: float
    bytes: list[int]


class _Position(_Candidate, gc=False):
    top_logprobs: list[_Candidate]


class Echo(NamedTuple):
    """A prompt's text. A tokenizer may change what a user wrote, so that comes with its offsets."""

    data: bytes  # In UTF-8. As a string, one emoji would give each character four bytes.
    starts: Sequence[int] | None = None

    @property
    def text(self) -> str:
        return self.data.decode()

    @property
    def size(self) -> int:
        """In JSON."""
        return len(msgspec.json.encode(self.text)) if self.data else 0


class Offsets:
    """Where each token of one choice starts in its text, in characters."""

    def __init__(self, tokenizer: Tokenizer | None, skip_special_tokens: bool) -> None:
        self._spell = tokenizer.token_bytes if tokenizer else lambda _: b""
        self._skipped = tokenizer.special_ids if tokenizer and skip_special_tokens else frozenset()
        self._length = 0
        self._partial = b""

    def of_output(self, tokens: Sequence[int]) -> list[int]:
        return [self._advance(b"" if id in self._skipped else self._spell(id)) for id in tokens]

    def of_prompt(self, tokens: Sequence[int], echo: Echo) -> list[int]:
        starts = echo.starts
        length = len(echo.text)
        if starts is None:
            spelt = [self._advance(self._spell(id)) for id in tokens]
            # Decoding may have dropped a space before the text.
            dropped = max(0, self._length + bool(self._partial) - length)
            starts = [max(0, start - dropped) for start in spelt]
        self._length = length
        self._partial = b""
        return list(starts)

    def _advance(self, data: bytes) -> int:
        # Bytes left waiting are a broken character of their own, unless `data` continues them.
        is_broken = bool(self._partial and data) and data[0] not in _CONTINUATION_BYTES
        start = self._length + is_broken
        text, self._partial = split_text(self._partial + data)
        self._length += len(text)
        return start


class ScoreWriter:
    """Names tokens by their text, or as `token_id:N`."""

    def __init__(self, tokenizer: Tokenizer | None, as_ids: bool) -> None:
        self._texts = tokenizer.token_texts if tokenizer else []
        self._spell = tokenizer.token_bytes if tokenizer else lambda _: b""
        self.name = self._id if as_ids or tokenizer is None else self._text

    def completion(self, scores: Scores | None, k: int) -> dict[str, list[Any]]:
        """Each position's k best and its actual token. The better value keeps a shared name."""
        names = []
        own = []
        tops = []
        for ids, values in _rows(scores, k, "token", "logprob"):
            name = self.name(ids[0])
            top: dict[str, float] = {}
            for place in range(1, len(ids)):
                top.setdefault(self.name(ids[place]), values[place])
            top.setdefault(name, values[0])
            names.append(name)
            own.append(values[0])
            tops.append(top)
        return {"tokens": names, "token_logprobs": own, "top_logprobs": tops}

    def chat(self, scores: Scores | None, k: int) -> dict[str, Any]:
        content = []
        for ids, values in _rows(scores, k, "token", "logprob"):
            own, *best = [
                _Candidate(self.name(id), value, list(self._spell(id)))
                for id, value in zip(ids, values, strict=True)
            ]
            content.append(_encoded(_Position(own.token, own.logprob, own.bytes, best)))
        return {"content": content, "refusal": None}

    def prompt(self, scores: Scores | None, k: int) -> list[msgspec.Raw | None]:
        """vLLM's `prompt_logprobs`."""
        entries: list[msgspec.Raw | None] = [None]
        for row in _rows(scores, k, "token", "logprob", "rank"):
            entry = {
                id: Logprob(value, rank, self.name(id))
                for id, value, rank in zip(*row, strict=True)
            }
            entries.append(_encoded(entry))
        return entries

    def _text(self, id: int) -> str:
        return self._texts[id] if id < len(self._texts) else ""

    def _id(self, id: int) -> str:
        return f"token_id:{id}"


def _rows(scores: Scores | None, k: int, *fields: str) -> Iterator[tuple[list[Any], ...]]:
    """For each position, the 1 + k values of each field. Few are objects at a time."""
    if scores is None:
        return
    table = scores.table[:, : 1 + k]
    for start in range(0, len(table), _ROWS_AT_ONCE):
        rows = table[start : start + _ROWS_AT_ONCE]
        part = {field: rows[field] for field in fields}
        part["logprob"] = np.maximum(part["logprob"], LOWEST)
        yield from zip(*[column.tolist() for column in part.values()], strict=True)


def _encoded(position: Any) -> msgspec.Raw:
    """Its JSON is far smaller than its objects."""
    return msgspec.Raw(msgspec.json.encode(position))
