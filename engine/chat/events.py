"""What a reply parser emits, in no protocol's terms, and the message that those events make."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from engine.outputs import ToolCall


@dataclass(frozen=True, slots=True)
class Thought:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    id: str
    name: str
    custom: bool = False  # The tool takes free text, and not JSON.


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of the latest call's JSON, or of a custom tool's input."""

    text: str


# A reply is thoughts, then text, then calls, though one made of messages may think again after
# text. No event's text is empty.
Event = Thought | Text | CallStart | Arguments


@dataclass
class Gathered:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


def gather(events: Iterable[Event]) -> Gathered:
    """The events of a whole reply, joined."""
    message = Gathered()
    for event in events:
        match event:
            case Thought(text):
                message.reasoning += text
            case Text(text):
                message.content += text
            case CallStart(id, name, custom):
                message.calls.append(ToolCall(id, name, "", custom))
            case Arguments(text):
                message.calls[-1].arguments += text
    return message
