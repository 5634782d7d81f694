"""A request's stop strings, ready to be matched. All its choices share them."""

import functools
from collections.abc import Sequence

import tokenizers

from engine.text.spelling import Spelling, spelling_of

_STAND_INS = range(0xD800, 0xE000)  # Decoded text never holds a surrogate.


class Stops:
    """A stop matches the special tokens that it spells by stand-ins, since the text skips them."""

    def __init__(self, spelling: Spelling, stops: Sequence[str]) -> None:
        named = spelling.skipped_in(stops)
        self.stand_ins = {token: chr(code) for code, token in zip(_STAND_INS, named, strict=False)}
        self._removal = dict.fromkeys(map(ord, self.stand_ins.values()))
        self.given = {}  # Each stop as it was given, by its spelling with stand-ins.
        for stop in stops:
            written = stop
            for token, stand_in in self.stand_ins.items():
                written = written.replace(spelling.skipped[token], stand_in)
            self.given[written] = stop
        self.sorted = sorted({*stops, *self.given})

    def without_stand_ins(self, text: str) -> str:
        return text.translate(self._removal) if self.stand_ins else text


@functools.lru_cache(maxsize=8)
def stops_of(
    tokenizer: tokenizers.Tokenizer,
    skip_special_tokens: bool,
    kept: frozenset[int],
    stops: tuple[str, ...],
) -> Stops:
    """Thousands of choices may each have a megabyte of them."""
    return Stops(spelling_of(tokenizer, skip_special_tokens, kept), stops)
