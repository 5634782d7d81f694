"""What one reply may hold, which is all that its grammar and its parser need to agree on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from engine.text.formats import CallFormat, ThoughtFormat, ValueTypes


class Start(Enum):
    """Where the prompt leaves off."""

    MAY_THINK = auto()
    THINKING = auto()
    BEFORE_GAP = auto()  # Just after the end of thinking.
    BEFORE_ANSWER = auto()
    IN_TEXT = auto()  # Of an answer that the caller has begun.


@dataclass(frozen=True)
class ToolShape:
    custom: bool = False
    types: ValueTypes = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    thought: ThoughtFormat
    start: Start
    form: CallFormat | None = None
    tools: Mapping[str, ToolShape] = field(default_factory=dict)  # Those that may be called.
    free_text: bool = True  # Any text may come before the calls.
    markers: dict[str, int] = field(default_factory=dict)  # The control tokens of its formats.


def find_start(thought: ThoughtFormat, prompt: str, continued: str, may_think: bool) -> Start:
    """`prompt` may end with a reply to be `continued`."""
    end = prompt[-256:]
    opening = thought.openings[0].strip()
    is_begun = continued.lstrip().startswith(opening) and thought.closing not in continued
    if is_begun or end.rstrip().endswith(opening):
        return Start.THINKING
    if continued.strip() or end.endswith(thought.answers):
        return Start.IN_TEXT
    if thought.answers or not end.rstrip().endswith(thought.closing):
        return Start.MAY_THINK if may_think else Start.BEFORE_ANSWER
    return Start.BEFORE_GAP if end.endswith(thought.closing) else Start.BEFORE_ANSWER
