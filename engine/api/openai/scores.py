"""Writes the engine's flat scores in the three shapes that clients read."""

from codecs import utf_8_decode
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from engine.outputs import Logprob
from engine.protocol.messages import Scores
from engine.text.tokenizer import Tokenizer

LOWEST = -9999.0  # JSON has no minus infinity.


class _Candidate(msgspec.Struct, gc=False):
    token: str
    logprob: float
    bytes: list[int]


class _Position(_Candidate, gc=False):
    top_logprobs: list[_Candidate]


class Echo(NamedTuple):
    """A prompt's text. A tokenizer may change what a user wrote, so that comes with its offsets."""

    text: str
    starts: list[int] | None = None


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
        if starts is None:
            spelt = [self._advance(self._spell(id)) for id in tokens]
            # Decoding may have dropped a space before the text.
            dropped = max(0, self._length + bool(self._partial) - len(echo.text))
            starts = [max(0, start - dropped) for start in spelt]
        self._length = len(echo.text)
        self._partial = b""
        return starts

    def _advance(self, data: bytes) -> int:
        # Bytes left waiting are a broken character of their own, unless `data` continues them.
        is_broken = bool(self._partial and data) and data[0] & 0xC0 != 0x80
        start = self._length + is_broken
        data = self._partial + data
        text, used = utf_8_decode(data, "replace", False)
        self._length += len(text)
        self._partial = data[used:]
        return start


class ScoreWriter:
    """Names tokens by their text, or as `token_id:N`."""

    def __init__(self, tokenizer: Tokenizer | None, as_ids: bool) -> None:
        self._texts = tokenizer.token_texts if tokenizer else []
        self._spell = tokenizer.token_bytes if tokenizer else lambda _: b""
        self.name = self._id if as_ids or tokenizer is None else self._text

    def completion(self, scores: Scores | None, k: int) -> dict[str, list[Any]]:
        """Each position's k best and its actual token. The better value keeps a shared name."""
        tokens, values = _columns(scores, k)
        names = [self.name(row[0]) for row in tokens]
        tops = []
        for name, row, row_values in zip(names, tokens, values, strict=True):
            top: dict[str, float] = {}
            for place in range(1, len(row)):
                top.setdefault(self.name(row[place]), row_values[place])
            top.setdefault(name, row_values[0])
            tops.append(top)
        return {"tokens": names, "token_logprobs": [row[0] for row in values], "top_logprobs": tops}

    def chat(self, scores: Scores | None, k: int) -> dict[str, Any]:
        content = []
        for row, row_values in zip(*_columns(scores, k), strict=True):
            own, *best = [
                _Candidate(self.name(id), value, list(self._spell(id)))
                for id, value in zip(row, row_values, strict=True)
            ]
            content.append(_Position(own.token, own.logprob, own.bytes, best))
        return {"content": content, "refusal": None}

    def prompt(self, scores: Scores | None, k: int) -> list[msgspec.Raw | None]:
        """vLLM's `prompt_logprobs`. Each position is encoded at once, which keeps it small."""
        entries: list[msgspec.Raw | None] = [None]
        ranks = scores.table["rank"][:, : 1 + k].tolist() if scores else []
        for row in zip(*_columns(scores, k), ranks, strict=True):
            entry = {
                id: Logprob(value, rank, self.name(id))
                for id, value, rank in zip(*row, strict=True)
            }
            entries.append(msgspec.Raw(msgspec.json.encode(entry)))
        return entries

    def _text(self, id: int) -> str:
        return self._texts[id] if id < len(self._texts) else ""

    def _id(self, id: int) -> str:
        return f"token_id:{id}"


def _columns(scores: Scores | None, k: int) -> tuple[list[list[int]], list[list[float]]]:
    """Tokens and values, each [positions, 1 + k]."""
    if scores is None:
        return [], []
    table = scores.table[:, : 1 + k]
    return table["token"].tolist(), np.maximum(table["logprob"], LOWEST).tolist()
