"""Tells which of a choice's tokens are thinking and which are text.

A delta's text can't tell: it may hold the whole reply. So a second parser reads token by token,
for as long as the answer matters, and each of its events is found again among the tokens.
"""

import codecs
from collections import deque
from typing import NamedTuple

import msgspec

from engine.api.conversation import Turn
from engine.api.openai.scores import ScoreWriter
from engine.chat.events import Event, Text, Thought
from engine.protocol.messages import Delta


class _Token(NamedTuple):
    place: int  # In the output.
    start: int  # In characters, as is the next.
    end: int
    score: msgspec.Raw | None


class TokenSorter:
    def __init__(self, turn: Turn) -> None:
        request = turn.request
        self.thinking_tokens = 0  # With the markers around the thinking.
        self._k = request.params.logprobs
        self._tokenizer = turn.tokenizer
        self._writer = ScoreWriter(turn.tokenizer, as_ids=False)
        self._silent = request.stop_ids
        if request.params.skip_special_tokens:
            self._silent |= turn.tokenizer.special_ids - request.kept_tokens
        self._parser = turn.plan.parser()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._seen = 0
        self._is_done = False
        self._last_kind: type | None = None
        self._sorted_characters = 0
        self._unsorted_text = ""
        self._unsorted: deque[_Token] = deque()

    def push(self, delta: Delta) -> list[msgspec.Raw]:
        """The scores of the tokens that have turned out to be text, if scores were asked for."""
        if self._is_done:
            return []
        scores = None if self._k is None else self._writer.chat(delta.scores, self._k)["content"]
        found = []
        for place, id in enumerate(delta.token_ids):
            if id not in self._silent and not self._is_done:
                piece = self._decoder.decode(self._tokenizer.token_bytes(id))
                start = self._sorted_characters + len(self._unsorted_text)
                end = start + max(len(piece), 1)  # Half a character goes with the whole.
                score = scores[place] if scores else None
                self._unsorted.append(_Token(self._seen + place, start, end, score))
                found += self._read(piece)
        self._seen += len(delta.token_ids)
        if delta.finish_reason and not self._is_done:
            found += self._read(self._decoder.decode(b"", final=True), last=True)
        return [token.score for token in found if token.score is not None]

    def _read(self, piece: str, *, last: bool = False) -> list[_Token]:
        self._unsorted_text += piece
        return [token for event in self._parser.push(piece, last) for token in self._sort(event)]

    def _sort(self, event: Event) -> list[_Token]:
        """The event's tokens, if it is text."""
        if not isinstance(event, Thought | Text):
            self._is_done = True  # Calls run to the end of a reply.
            return []
        last_kind, self._last_kind = self._last_kind, type(event)
        tokens = self._take(event.text, goes_on=last_kind is type(event))
        if isinstance(event, Thought):
            self.thinking_tokens = tokens[-1].place + 1 if tokens else self.thinking_tokens
            return []
        if last_kind is Thought and tokens:
            self.thinking_tokens = tokens[0].place
        self._is_done |= self._k is None
        return tokens

    def _take(self, text: str, *, goes_on: bool) -> list[_Token]:
        """Those that spell `text`. What stands before it is a marker, and after it is held back."""
        unsorted = self._unsorted_text
        skipped = 0 if goes_on and unsorted.startswith(text) else max(unsorted.rfind(text), 0)
        start = self._sorted_characters + skipped
        self._sorted_characters = start + len(text)
        self._unsorted_text = unsorted[skipped + len(text) :]
        tokens = []
        while self._unsorted and self._unsorted[0].start < self._sorted_characters:
            tokens.append(self._unsorted.popleft())
        return [token for token in tokens if token.end > start]
