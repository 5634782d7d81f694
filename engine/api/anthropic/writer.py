"""Writes a reply as a message of Anthropic's, whole or as its stream's events."""

from contextlib import suppress

import msgspec
from pydantic_core import from_json

from engine.api.blocks import Block, BlockReply
from engine.api.conversation import Turn
from engine.api.reply import Json

# Clients drop thinking that has no signature. Nothing is signed, so nothing is checked.
_SIGNATURE = "unsigned"
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(BlockReply):
    def __init__(self, turn: Turn, max_tokens: int) -> None:
        super().__init__(turn)
        self._max_tokens = max_tokens

    def _begin(self) -> None:
        self._send("message_start", message=self._whole())

    def _opened(self, block: Block) -> None:
        empty = _content(block) | ({"signature": ""} if block.kind == "thought" else {})
        self._send("content_block_start", index=block.index, content_block=empty)

    def _grown(self, block: Block, text: str, scores: list[msgspec.Raw]) -> None:
        kind, key = _DELTAS[block.kind]
        self._send("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def _closed(self, block: Block) -> None:
        if block.kind == "thought":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            self._send("content_block_delta", index=block.index, delta=delta)
        self._send("content_block_stop", index=block.index)

    def _end(self) -> None:
        self._send("message_delta", delta=self._ending(), usage=self._usage())
        self._send("message_stop")

    def _whole(self) -> Json:
        return {
            "id": f"msg_{self.key}",
            "type": "message",
            "role": "assistant",
            "model": self._turn.model,
            "content": [_content(block) for block in self.blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        sequence = None
        if self.finish_reason is None:
            reason = None
        elif self.finish_reason == "tool_calls":
            reason = "tool_use"
        elif self.finish_reason == "length":
            is_short = self.completion_tokens < self._max_tokens
            reason = "model_context_window_exceeded" if is_short else "max_tokens"
        elif self.finish_reason == "abort":
            reason = "pause_turn"
        elif isinstance(self.stop_reason, str):
            reason = "stop_sequence"
            sequence = self.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Here the prompt is the sum of the first three."""
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self.thinking_tokens},
        }


def _content(block: Block) -> Json:
    if call := block.call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": _input(block.text)}
    if block.kind == "thought":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> object:
    """Of a call that was cut short, the part that the SDK would make of its stream."""
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(arguments, type=msgspec.Raw)
    with suppress(ValueError):
        return from_json(arguments, allow_partial=True)
    return {}
