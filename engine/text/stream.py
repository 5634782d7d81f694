"""Turns one sequence's tokens into text, releasing no half character and no part of a stop."""

from bisect import bisect_left
from collections.abc import Sequence

import tokenizers

from engine.params import SamplingParams
from engine.text.spelling import spelling_of, split_text
from engine.text.stops import stops_of

_LONGEST_CHARACTER = 4  # Bytes, in UTF-8.


class TextStream:
    """The text of one sequence. It is the same however the tokens are grouped into calls."""

    def __init__(
        self,
        tokenizer: tokenizers.Tokenizer,
        prompt: list[int],
        params: SamplingParams,
        *,
        verbatim: bool = False,
        kept: frozenset[int] = frozenset(),
    ) -> None:
        """With `verbatim`, a first token keeps its leading space, as a grammar counts on.

        `kept` are special tokens that are never skipped.
        """
        self.stop: str | None = None  # The stop string that ended the text.
        self._tokenizer = tokenizer
        self._spelling = spelling_of(tokenizer, params.skip_special_tokens, kept)
        self._stops = stops_of(tokenizer, params.skip_special_tokens, kept, params.stop_strings)
        self._keep_stop = params.include_stop_str_in_output
        self._tokens_before_stops = params.min_tokens
        self._opens_text = not (verbatim or any(map(self._spelling.__getitem__, reversed(prompt))))
        self._partial = b""  # The start of a character.
        self._held = ""  # The longest end of the text that begins a stop string.

    def push(self, token: int) -> str:
        """Adds a token and returns the text that is safe to release. Push none after a stop."""
        data = self._partial + (self._opening(token) if self._opens_text else self._spelling[token])
        text, self._partial = split_text(data)
        if not self._stops.sorted:
            return text
        released = self._release(text + self._stops.stand_ins.get(token, ""))
        return self._stops.without_stand_ins(released)

    def finish(self, tokens: Sequence[int] = ()) -> str:
        """Adds `tokens` without looking for stops, and returns all text not yet released."""
        if self.stop is not None:
            return ""
        held = self._stops.without_stand_ins(self._held)
        text = held + self._spell(tokens).decode(errors="replace")
        self._partial = b""
        self._held = ""
        return text

    def replay(self, tokens: Sequence[int]) -> None:
        """Begin where another stream stood after `tokens`, having released all that it had."""
        # Tokens that may begin a stop go one by one.
        split = len(tokens)
        wanted = _LONGEST_CHARACTER * max(map(len, self._stops.sorted), default=0)
        while split and wanted > 0:
            split -= 1
            wanted -= len(self._spelling[tokens[split]]) + (tokens[split] in self._stops.stand_ins)
        _, self._partial = split_text(self._spell(tokens[:split]))
        remaining = self._tokens_before_stops - len(tokens)
        self._tokens_before_stops = len(tokens)  # No stop ended the other stream.
        for token in tokens[split:]:
            self.push(token)
        self._tokens_before_stops = remaining

    def _spell(self, tokens: Sequence[int]) -> bytes:
        data = self._partial
        start = 0
        while self._opens_text and start < len(tokens):
            data += self._opening(tokens[start])
            start += 1
        return data + b"".join(map(self._spelling.__getitem__, tokens[start:]))

    def _opening(self, token: int) -> bytes:
        """A token with no text before it, where SentencePiece leaves out the leading space."""
        data = self._spelling[token]
        self._opens_text = not data
        if not data.startswith(b" "):
            return data
        alone = self._tokenizer.decode([token], skip_special_tokens=False)
        return data if alone.startswith(" ") else data[1:]

    def _release(self, new: str) -> str:
        text = self._held + new
        old = len(self._held)
        self._tokens_before_stops -= 1
        if self._tokens_before_stops < 0:
            found = [
                (start + len(stop), start, stop)
                for stop in self._stops.sorted
                if (start := text.find(stop, max(0, old - len(stop) + 1))) >= 0
            ]
            if found:
                # The stop that ends first wins, so that the cut doesn't depend on the tokenization.
                _, start, stop = min(found)
                self.stop = self._stops.given.get(stop, stop)
                return text[:start] + (self.stop if self._keep_stop else "")
        return self._hold_back(text)

    def _hold_back(self, text: str) -> str:
        safe = next((at for at in range(len(text)) if self._begins_stop(text[at:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def _begins_stop(self, text: str) -> bool:
        place = bisect_left(self._stops.sorted, text)
        return place < len(self._stops.sorted) and self._stops.sorted[place].startswith(text)
