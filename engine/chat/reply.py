"""A chat reply's shape (thinking, then an answer or tool calls): its grammar and its parser."""

import functools
import json
import random
import string
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jinja2

from engine.chat.events import Arguments, CallStart, Event, Text, Thought
from engine.chat.frame import Frame
from engine.chat.tools import read_tools
from engine.errors import RequestError, StartupError
from engine.grammar.compiler import GrammarCompiler
from engine.grammar.constraint import read_constraint
from engine.grammar.vocabulary import control_tokens
from engine.text.reasoning import END_THINK, THINK, ReasoningReader, Thinking
from engine.text.tokenizer import Tokenizer
from engine.text.tool_calls import (
    FORMATS,
    MARKERS,
    CallFormat,
    CallReader,
    describe_tools,
    recognise_format,
)


class ReplyParser:
    """Turns one choice's text into events. However the text is cut, they join the same."""

    def __init__(self, thinking: Thinking, calls: CallReader | None, key: str) -> None:
        self._reasoning = ReasoningReader(thinking)
        self._calls = calls
        self._ids = random.Random(key)

    def push(self, text: str, last: bool = False) -> list[Event]:
        """The events that `text` completes, maybe none. `last` releases what is held back."""
        thought, content = self._reasoning.push(text, last)
        calls: list[dict[str, Any]] = []
        if self._calls:
            content, calls = self._calls.push(content, last)
        events: list[Event] = [Thought(thought)] if thought else []
        if content:
            events.append(Text(content))
        for call in calls:
            if "id" in call:
                prefix, length = ("call_", 24) if "_" in call["id"] else ("", 9)
                letters = self._ids.choices(string.ascii_letters + string.digits, k=length)
                events.append(CallStart(prefix + "".join(letters), call["function"]["name"]))
            if arguments := call["function"]["arguments"]:
                events.append(Arguments(arguments))
        return events

    def finish_reason(self, reason: str) -> str:
        """The engine's reason, or "tool_calls" for a clean stop after whole calls."""
        called = self._calls is not None and self._calls.has_whole_calls
        return "tool_calls" if reason == "stop" and called else reason


@dataclass(frozen=True)
class ReplyPlan:
    """How to run one chat request, and how to read each of its choices."""

    grammar: str | None
    keep_special_tokens: bool  # The parser needs markers that decoding would drop.
    thinking: Thinking
    form: CallFormat | None = None
    names: tuple[str, ...] = ()  # The tools that may be called.
    free_text: bool = True  # Any text may come before the calls.
    unenforced: tuple[str, ...] = ()

    def parser(self, key: str = "") -> ReplyParser:
        """A parser for one choice. `key` decides the calls' ids, so a replay has the same."""
        if self.form is None or not self.names:
            return ReplyParser(self.thinking, None, key)
        calls = CallReader(self.form, self.names, after_text=self.free_text)
        return ReplyParser(self.thinking, calls, key)


class ReplyPlanner:
    """Plans the chat replies of one model. Thread-safe."""

    def __init__(
        self, tokenizer: Tokenizer, grammars: GrammarCompiler, tool_call_parser: str | None = None
    ) -> None:
        if tool_call_parser is not None and tool_call_parser not in FORMATS:
            raise StartupError(
                f"tool_call_parser must be one of {', '.join(FORMATS)}; got {tool_call_parser!r}"
            )
        self._tokenizer = tokenizer
        self._grammars = grammars
        self._parser = tool_call_parser
        controls = control_tokens(json.loads(tokenizer.json))
        self._markers = {m: controls[m] for m in MARKERS if m in controls}

    def prepare(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        tool_choice: Any = None,
        chat_template: str | None = None,
    ) -> list[Any]:
        """The messages to render. If the template has no tools, they are written in as text."""
        template = chat_template or self._tokenizer.chat_template or ""
        if _takes_tools(template):
            return list(messages)
        callable_tools, _ = read_tools(tools, tool_choice)
        shown = [tool for tool in tools or () if tool["function"]["name"] in callable_tools]
        form = recognise_format(template, self._parser) or FORMATS["hermes"]
        try:
            return describe_tools(messages, shown, form)
        except (AttributeError, KeyError, TypeError):
            raise RequestError(
                "each message needs a role and content, and each tool call a function with a name",
                "messages",
            ) from None

    def plan(
        self,
        prompt: str,
        tools: Sequence[Any] | None = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool | None = None,
        structured_outputs: Any = None,
        *,
        continued: str = "",
        stop_ids: Sequence[int] = (),
    ) -> ReplyPlan:
        """The plan for a rendered `prompt`, which may end with a reply to be `continued`.

        Blocks if there are tools or a constraint.
        """
        template = self._tokenizer.chat_template or ""
        arguments, choice = read_tools(tools, tool_choice)
        form = recognise_format(template, self._parser) if tools else None
        if arguments and form is None:
            if choice == "auto" and _takes_tools(template):
                raise RequestError(
                    "this chat template's format of tool calls isn't known; start the model with "
                    "tool_call_parser, or set tool_choice to 'required' or a name",
                    "tool_choice",
                )
            form = FORMATS["hermes"]
        must_call = choice in ("required", "named")
        parts = {f"tool{index}": part for index, part in enumerate(arguments.values())}
        if structured_outputs is not None:
            parts["output"] = read_constraint(structured_outputs)
        free_text = not must_call and "output" not in parts
        thinking = _thinking(prompt, continued, END_THINK in template or free_text)

        frame = Frame(self._markers)
        if parallel_tool_calls is None:
            # A model that was never taught to call tools repeats its call until it is cut off.
            parallel_tool_calls = _takes_tools(template)
        names = tuple(arguments)
        several = parallel_tool_calls and choice != "named"
        answers = ["@output"] if "output" in parts and not must_call else []
        if form and free_text:
            answers.append(frame.text_or_calls(form, names, several))
        elif form and names:
            answers.append(frame.calls(form, names, several))
        grammar = None
        if answers == ["@output"] and thinking is Thinking.NEVER:
            grammar = self._grammars.combine(parts)
        elif answers:
            grammar = self._grammars.combine(parts, frame.reply(thinking, answers))
        for marker in frame.used:
            if self._markers[marker] in stop_ids:
                raise RequestError(
                    f"stop_token_ids holds {marker}, which this reply's format needs; leave it "
                    "out, or give it in stop",
                    "stop_token_ids",
                )
        used = frame.used | ({THINK, END_THINK} if thinking is not Thinking.NEVER else set())
        special = self._tokenizer.special_ids
        keep = any(self._markers.get(marker) in special for marker in used)
        return ReplyPlan(grammar, keep, thinking, form, names, free_text)


def _thinking(prompt: str, continued: str, may_think: bool) -> Thinking:
    """A constraint leaves room for thinking only if the model is made for it."""
    end = prompt[-64:].rstrip()
    if end.endswith(THINK) or (continued.lstrip().startswith(THINK) and END_THINK not in continued):
        return Thinking.OPENED
    return Thinking.MAYBE if may_think and not end.endswith(END_THINK) else Thinking.NEVER


@functools.lru_cache(maxsize=8)
def _takes_tools(template: str) -> bool:
    """Whether it reads the variable. Phi-4-mini's has only a message's key of that name."""
    try:
        words = [(kind, text) for _, kind, text in jinja2.Environment().lex(template)]
    except jinja2.TemplateSyntaxError:
        return False  # Rendering reports it.
    return any(word == ("name", "tools") and before != "." for (_, before), word in pairwise(words))
