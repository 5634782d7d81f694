"""Tells which of a choice's tokens are thinking and which are text.

A delta's text can't tell: it may hold the whole reply. So a second parser reads token by token,
for as long as the answer matters.
"""

import codecs

import msgspec

from engine.api.conversation import Turn
from engine.api.openai.scores import ScoreWriter
from engine.chat.events import Event, Text, Thought
from engine.protocol.messages import Delta


class TokenSorter:
    def __init__(self, turn: Turn) -> None:
        params = turn.request.params
        self.thinking_tokens = 0  # With the markers around the thinking.
        self._k = params.logprobs
        self._tokenizer = turn.tokenizer
        self._writer = ScoreWriter(turn.tokenizer, as_ids=False)
        self._stop_ids = turn.request.stop_ids
        skipped = turn.tokenizer.special_ids - turn.request.kept_tokens
        self._skipped = skipped if params.skip_special_tokens else frozenset()
        self._parser = turn.plan.parser()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._seen = 0
        self._has_answered = False
        self._unsorted: list[tuple[int, msgspec.Raw | None]] = []  # Sizes in bytes, and scores.

    def push(self, delta: Delta) -> list[msgspec.Raw]:
        """The scores of the tokens that have turned out to be text, if scores were asked for."""
        scores = None if self._k is None else self._writer.chat(delta.scores, self._k)["content"]
        found = []
        for place, id in enumerate(delta.token_ids):
            if self._has_answered and scores is None:
                break
            self._seen += 1
            is_silent = id in self._stop_ids or id in self._skipped
            if data := b"" if is_silent else self._tokenizer.token_bytes(id):
                self._unsorted.append((len(data), scores[place] if scores else None))
                found += self._sort(self._parser.push(self._decoder.decode(data)))
        if delta.finish_reason and not (self._has_answered and scores is None):
            found += self._sort(self._parser.push(self._decoder.decode(b"", final=True), last=True))
        return [score for score in found if score is not None]

    def _sort(self, events: list[Event]) -> list[msgspec.Raw | None]:
        if not events:
            return []
        # What the parser held back before a text was a marker, so the text's tokens are the last.
        size = sum(len(event.text.encode()) for event in events if isinstance(event, Text))
        scores = []
        while size > 0 and self._unsorted:
            length, score = self._unsorted.pop()
            size -= length
            scores.append(score)
        self._unsorted.clear()
        if not self._has_answered:
            has_thought = any(isinstance(event, Thought) for event in events)
            if has_thought or (self.thinking_tokens and scores):
                self.thinking_tokens = self._seen - len(scores)
            self._has_answered = not isinstance(events[-1], Thought)
        return scores[::-1]
