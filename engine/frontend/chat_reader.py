"""Splits the choices of Python's `chat` into reasoning, content and tool calls."""

from engine.chat.events import Arguments, CallStart, gather
from engine.chat.reply import ReplyPlan
from engine.outputs import CompletionOutput
from engine.protocol.messages import Delta, Request
from engine.text.tokenizer import Tokenizer


class ChatReader:
    """For one request. In a stream, a call's arguments come in pieces that repeat its id."""

    def __init__(self, plan: ReplyPlan, request: Request, tokenizer: Tokenizer) -> None:
        self._parsers = [plan.parser(f"{request.id}-{n}") for n in range(request.params.n)]
        self._latest: dict[int, CallStart] = {}  # By choice.
        kept = plan.kept_tokens if request.params.skip_special_tokens else ()
        self._markers = [tokenizer.token_bytes(token).decode() for token in kept]

    def add(self, delta: Delta, choice: CompletionOutput) -> None:
        text = delta.text
        for marker in self._markers:  # They were kept for the parser, and not for the caller.
            text = text.replace(marker, "")
        choice.text += text
        events = self._parsers[delta.choice].push(delta.text, delta.finish_reason is not None)
        if events and isinstance(events[0], Arguments):
            events.insert(0, self._latest[delta.choice])
        for event in events:
            if isinstance(event, CallStart):
                self._latest[delta.choice] = event
        news = gather(events)
        if news.reasoning:
            choice.reasoning = (choice.reasoning or "") + news.reasoning
        choice.content = (choice.content or "") + news.content
        calls = choice.tool_calls = choice.tool_calls or []
        for call in news.calls:
            if calls and calls[-1].id == call.id:
                calls[-1].arguments += call.arguments
            else:
                calls.append(call)
