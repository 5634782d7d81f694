"""Reads one choice's text, in any format, as events.

A grammar holds every call to its format's exact layout, so the parser can match plain text.
"""

import functools
import random
import re
import string
from contextlib import suppress
from dataclasses import replace

from engine.chat.arguments import ArgumentsReader
from engine.chat.events import Arguments, CallStart, Event, Text, Thought
from engine.chat.shape import ReplyShape, Start
from engine.chat.source import EndOfText, Reading, Source
from engine.chat.tools import NAME
from engine.text.formats import ID, SHORT_ID_LENGTH, CallFormat

_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 24


class ReplyParser:
    """However the text is cut, its events join the same."""

    def __init__(self, shape: ReplyShape, key: str) -> None:
        self._shape = shape
        self._key = key
        self._source = Source()
        self._events: list[Event] = []
        self._calls = 0
        self._is_in_call = False
        # What the text that is held back would be, if the reply ended here. None is framing.
        self._leftover: type[Thought | Text] | None = None if shape.thought.answers else Text
        self._reading = self._reply()

    def push(self, text: str, last: bool = False) -> list[Event]:
        """The events that `text` completes, maybe none. `last` releases what is held back."""
        source = self._source
        source.text += text
        source.has_ended = last
        with suppress(EndOfText):
            next(self._reading, None)
        if last and self._leftover:
            rest = source.take(len(source.text))
            if not rest.lstrip().startswith(tuple(self._shape.markers)):  # Else framing, cut short.
                self._emit(self._leftover, rest)
        events, self._events = self._events, []
        return events

    def finish_reason(self, reason: str) -> str:
        """The engine's reason, or "tool_calls" for a clean stop after whole calls."""
        return "tool_calls" if reason == "stop" and self._calls and not self._is_in_call else reason

    def _reply(self) -> Reading[None]:
        shape = self._shape
        source = self._source
        start = shape.start
        openings = shape.thought.openings if start is Start.MAY_THINK else ()
        if opening := (yield from source.upcoming(openings)):
            source.take(len(opening))
            start = Start.THINKING
        if start is Start.THINKING:
            yield from self._passage(Thought)
        if start in (Start.THINKING, Start.BEFORE_GAP):
            yield from source.skip(shape.thought.gap)
        if shape.thought.answers:
            yield from self._messages(is_open=start is Start.IN_TEXT)
        elif shape.form and shape.tools and shape.form.marker and shape.free_text:
            yield from source.until(shape.form.marker, self._text, trim=True)
            yield from self._read_calls(shape.form)
        else:
            yield from self._calls_if_next()
        self._leftover = Text
        yield from source.rest(self._text)

    def _passage(self, kind: type[Thought | Text]) -> Reading[None]:
        """Thinking, or a message of text, and what closes it."""
        closing = self._shape.thought.closing
        outside, self._leftover = self._leftover, kind
        yield from self._source.until(closing, functools.partial(self._emit, kind))
        self._source.take(len(closing))
        self._leftover = outside

    def _messages(self, is_open: bool) -> Reading[None]:
        """A reply that is a series of messages, up to one that the format doesn't know."""
        source = self._source
        thought = self._shape.thought
        while True:
            if not is_open:
                opening = yield from source.upcoming([*thought.answers, *thought.openings])
                if opening is None:
                    return (yield from self._calls_if_next())
                source.take(len(opening))
                if opening in thought.openings:
                    yield from self._passage(Thought)
                    continue
            yield from self._passage(Text)
            is_open = False

    def _calls_if_next(self) -> Reading[None]:
        form = self._shape.form
        if form is not None:
            starts = [
                (opening + header).partition("$id")[0].replace("$name", name)
                for opening in form.openings
                for header in form.headers
                for name in self._shape.tools
            ]
            if (yield from self._source.upcoming(starts)):
                yield from self._read_calls(form)

    def _read_calls(self, form: CallFormat) -> Reading[None]:
        """Until the text ends."""
        reader = ArgumentsReader(
            self._source, form.notation, functools.partial(self._emit, Arguments)
        )
        first, later = _headers(form)
        ids = random.Random(self._key)
        prefix, length = ("", SHORT_ID_LENGTH) if form.short_ids else ("call_", _ID_LENGTH)
        while True:
            found = yield from self._source.read(later if self._calls else first)
            name = next(filter(None, found.groups()))
            tool = self._shape.tools.get(name)
            custom = tool is not None and tool.custom
            call_id = prefix + "".join(ids.choices(_ID_CHARACTERS, k=length))
            self._events.append(CallStart(call_id, name, custom))
            self._calls += 1
            self._leftover = None
            self._is_in_call = True
            yield from (
                reader.free_input() if custom else reader.arguments(tool.types if tool else {})
            )
            self._is_in_call = False

    def _text(self, text: str) -> None:
        self._emit(Text, text)

    def _emit(self, kind: type[Thought | Text | Arguments], text: str) -> None:
        if self._events and isinstance(last := self._events[-1], kind):
            self._events[-1] = replace(last, text=last.text + text)
        elif text:
            self._events.append(kind(text))


@functools.cache
def _headers(form: CallFormat) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """What leads up to the first call's arguments, and to each later one's. Groups are names."""

    def any_of(texts: tuple[str, ...]) -> str:
        # A name at the end of a header is whole only once something else follows.
        ways = (re.escape(t) + (r"(?=[^\w.:/-])" if t.endswith("$name") else "") for t in texts)
        pattern = "|".join(ways).replace(re.escape("$id"), ID)
        return "(?:" + pattern.replace(re.escape("$name"), f"({NAME})") + ")"

    headers = any_of(form.headers)
    between = "(?!)" if form.separator is None else any_of(form.footers) + re.escape(form.separator)
    return re.compile(any_of(form.openings) + headers), re.compile(between + headers)
