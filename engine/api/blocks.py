"""Writes one choice as a row of blocks that open, grow and close: thinking, text and calls.

Responses calls them items and Messages content blocks. A whole reply is written by the same steps
as a stream, so the two can't differ.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from engine.api.conversation import Turn
from engine.api.openai.footprint import Repeats, footprint
from engine.api.reply import ENTRY_BYTES, Json, Reply, encode, named_event
from engine.api.token_sorter import TokenSorter
from engine.chat.events import Arguments, CallStart, Event, Text, Thought
from engine.chat.reply import ReplyParser
from engine.protocol.messages import Delta

Kind = Literal["thought", "text", "call"]

CUT_SHORT = ("length", "abort")


@dataclass
class Block:
    index: int
    kind: Kind
    call: CallStart | None = None
    parts: list[str] = field(default_factory=list)
    scores: list[msgspec.Raw] = field(default_factory=list)  # Of a text's tokens.
    is_cut: bool = False  # The reply ended before the block did.

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockReply(Reply):
    def __init__(self, turn: Turn, echo_bytes: int = 0) -> None:
        requests = [turn.request]
        size = footprint(requests, Repeats(echo_bytes=echo_bytes))
        super().__init__(requests, size, stream=turn.request.stream)
        self.blocks: list[Block] = []
        self.cached_tokens = 0
        self.finish_reason: str | None = None  # "stop", "length", "abort" or "tool_calls".
        self.stop_reason: str | int | None = None
        self._turn = turn
        self._echo_bytes = echo_bytes
        self._sorter = TokenSorter(turn)
        self._parser: ReplyParser | None = None
        self._scores: list[msgspec.Raw] = []  # They go with the next text.
        self._unsent: list[bytes] = []

    @property
    def key(self) -> str:
        """32 random hexadecimal digits, the same on every replica that the stream visits."""
        return self.requests[0].id

    @property
    def thinking_tokens(self) -> int:
        return self._sorter.thinking_tokens

    def weight(self, deltas: Sequence[Delta]) -> int:
        tokens = sum(len(delta.token_ids) for delta in deltas)
        echo = self._echo_bytes if self._parser is None else 0
        return tokens * (1 + (self._turn.request.params.logprobs or 0)) + echo // ENTRY_BYTES

    def whole(self, deltas: Sequence[Delta]) -> bytes:
        self.events(deltas)
        return encode(self._whole())

    def events(self, deltas: Sequence[Delta]) -> bytes:
        for delta in deltas:
            self._take(delta)
        return self._flush()

    def last_events(self) -> bytes:
        self._end()
        return self._flush()

    def _send(self, type: str, **fields: object) -> None:
        if self.stream:
            self._unsent.append(named_event({"type": type, **fields}))
            self.sent_events += 1

    def _flush(self) -> bytes:
        unsent, self._unsent = self._unsent, []
        return b"".join(unsent)

    def _take(self, delta: Delta) -> None:
        if self._parser is None:
            self._parser = self._turn.plan.parser(self.key)
            self.cached_tokens = delta.cached_tokens
            self.first_token_time = delta.first_token_time
            self._begin()
        self.completion_tokens += len(delta.token_ids)
        self._scores += self._sorter.push(delta)
        for event in self._parser.push(delta.text, last=delta.finish_reason is not None):
            self._add(event)
        if delta.finish_reason:
            self.finish_reason = self._parser.finish_reason(delta.finish_reason)
            self.stop_reason = delta.stop_reason
            last = self.blocks[-1] if self.blocks else self._next("text")
            is_whole_call = self.finish_reason == "tool_calls"
            last.is_cut = not is_whole_call if last.call else self.finish_reason in CUT_SHORT
            self._finish(last)

    def _add(self, event: Event) -> None:
        match event:
            case CallStart():
                self._next("call", event)
            case Arguments(text):
                self._grow(self.blocks[-1], text)
            case Thought(text) | Text(text):
                kind: Kind = "thought" if isinstance(event, Thought) else "text"
                is_open = self.blocks and self.blocks[-1].kind == kind
                self._grow(self.blocks[-1] if is_open else self._next(kind), text)

    def _next(self, kind: Kind, call: CallStart | None = None) -> Block:
        if self.blocks:
            self._finish(self.blocks[-1])
        block = Block(len(self.blocks), kind, call)
        self.blocks.append(block)
        self._opened(block)
        return block

    def _grow(self, block: Block, text: str) -> None:
        scores: list[msgspec.Raw] = []
        if block.kind == "text":
            scores, self._scores = self._scores, []
        block.parts.append(text)
        block.scores += scores
        self._grown(block, text, scores)

    def _finish(self, block: Block) -> None:
        if block.kind == "text" and self._scores:  # Of tokens that a stop string has cut.
            self._grow(block, "")
        self._closed(block)

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _opened(self, block: Block) -> None: ...

    @abstractmethod
    def _grown(self, block: Block, text: str, scores: list[msgspec.Raw]) -> None: ...

    @abstractmethod
    def _closed(self, block: Block) -> None: ...

    @abstractmethod
    def _end(self) -> None: ...

    @abstractmethod
    def _whole(self) -> Json: ...
