"""A reply's events as Chat Completions writes them: one message, or the deltas of a stream."""

from collections.abc import Iterable
from typing import Any

from engine.chat.events import Arguments, CallStart, Event, Text, Thought, gather

Json = dict[str, Any]
_THOUGHT_KEYS = ("reasoning", "reasoning_content")  # vLLM's name, and its earlier one.


def whole_message(events: Iterable[Event]) -> Json:
    joined = gather(events)
    nothing = None if joined.calls or joined.reasoning else ""
    message: Json = {"role": "assistant", "refusal": None, "content": joined.content or nothing}
    if joined.reasoning:
        message |= dict.fromkeys(_THOUGHT_KEYS, joined.reasoning)
    if joined.calls:
        message["tool_calls"] = [call.as_openai() for call in joined.calls]
    return message


class DeltaWriter:
    """Writes one choice."""

    def __init__(self) -> None:
        self._index = -1
        self._keys = ("function", "arguments")  # Where the latest call's text goes.

    def delta(self, events: Iterable[Event]) -> Json:
        """Only the keys that have news, maybe none."""
        delta: Json = {}
        for event in events:
            match event:
                case Thought(text):
                    delta |= dict.fromkeys(_THOUGHT_KEYS, delta.get("reasoning", "") + text)
                case Text(text):
                    delta["content"] = delta.get("content", "") + text
                case CallStart(id, name, custom):
                    self._index += 1
                    self._keys = ("custom", "input") if custom else ("function", "arguments")
                    kind, key = self._keys
                    call = {"index": self._index, "id": id, "type": kind}
                    delta.setdefault("tool_calls", []).append(
                        call | {kind: {"name": name, key: ""}}
                    )
                case Arguments(text):
                    kind, key = self._keys
                    calls = delta.setdefault(
                        "tool_calls", [{"index": self._index, kind: {key: ""}}]
                    )
                    calls[-1][kind][key] += text
        return delta
