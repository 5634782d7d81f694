"""What a chat template teaches and expects, learnt by rendering small conversations with it."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, product
from typing import Any, Literal, NamedTuple

import jinja2

from engine.text.formats import FORMATS, ID, THINK, THOUGHTS, CallFormat, ThoughtFormat, json_text

Message = dict[str, Any]

_NAME, _OTHER_NAME = "probe_one", "probe_two"
_ARGUMENTS = {"probe_key": "probe value"}
_TEXT, _THOUGHT = "Probe text.", "Probe thought."
_QUESTION: Message = {"role": "user", "content": "Probe question?"}
_ANSWER: Message = {"role": "assistant", "content": _TEXT}
_INSTRUCTIONS = "Probe instructions."
_SYSTEM: Message = {"role": "system", "content": _INSTRUCTIONS}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_SCHEMA = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key."}},
    "required": ["probe_key"],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A.", "parameters": _SCHEMA}}
    for name in (_NAME, _OTHER_NAME)
]
# "content" stands for a part of the content, as Mistral's templates want it.
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking", "content")


@dataclass(frozen=True)
class CallShape:
    """How a message must hold its calls."""

    arguments_as_text: bool = False
    no_content: str | None = ""


class _PastCalls(NamedTuple):
    form: CallFormat | None
    shape: CallShape | None  # None if no past call shows.


class _PastThought(NamedTuple):
    key: str  # That the template reads it from.
    shown: str  # A conversation in which it shows, if it does in any.


class Dialect:
    """Each fact is found on first use. Where the template fails, it is the commonest answer."""

    def __init__(self, template: str, render: Callable[..., str], added: Collection[str]) -> None:
        """`render(messages, **variables)` gives "" on failure. `added` are the added tokens."""
        self.template = template
        self._render = render
        self._added = added

    @cached_property
    def _variables(self) -> set[str]:
        """The names that it reads, other than as a key: Phi-4-mini's has `message.tools`."""
        try:
            words = [(kind, text) for _, kind, text in jinja2.Environment().lex(self.template)]
        except jinja2.TemplateSyntaxError:
            return set()  # Rendering reports it.
        pairs = pairwise(words)
        return {text for (_, last), (kind, text) in pairs if kind == "name" and last != "."}

    @property
    def tools_variable(self) -> str | None:
        return next((name for name in ("tools", "xml_tools") if name in self._variables), None)

    @property
    def thinking_switch(self) -> str | None:
        """The variable that turns thinking on and off. `thinking` may also be a template's own."""
        if "enable_thinking" in self._variables:
            return "enable_thinking"
        return "thinking" if re.search(r"\bthinking is (not )?defined", self.template) else None

    def effort_variables(self, effort: str) -> dict[str, Any] | None:
        """What tells it how hard to think, or None if nothing can."""
        variables: dict[str, Any] = {}
        if self.thinking_switch:
            variables["enable_thinking"] = effort != "none"
        if self._effort_variable:
            variables[self._effort_variable] = self._efforts.get(effort, effort)
        is_met = effort == "none" and not (self.knows_thinking or "<think>" in self.template)
        return variables if variables or is_met else None

    @property
    def _effort_variable(self) -> str | None:
        names = ("reasoning_effort", "reasoning_strength")
        return next((name for name in names if name in self._variables), None)

    @cached_property
    def _efforts(self) -> dict[str, str]:
        """For each level, the next one up that the template takes, or else its highest."""
        name = self._effort_variable or ""
        taken = [level for level in _EFFORTS if self._render([_QUESTION], **{name: level})]
        return {
            level: next((higher for higher in _EFFORTS[place:] if higher in taken), taken[-1])
            for place, level in enumerate(_EFFORTS if taken else ())
        }

    @cached_property
    def takes_system(self) -> bool:
        return self._keeps([_SYSTEM, _QUESTION])

    @cached_property
    def takes_later_system(self) -> bool:
        return self._keeps([_QUESTION, _ANSWER, _SYSTEM, _QUESTION])

    @cached_property
    def takes_developer(self) -> bool:
        later = [_QUESTION, _ANSWER, _SYSTEM | {"role": "developer"}, _QUESTION]
        return "developer" in self.template and self._keeps(later)

    def _keeps(self, conversation: list[Message]) -> bool:
        """Whether the instructions in it show. If not even a question does, nothing is known."""
        return (
            _INSTRUCTIONS in self._render(conversation) or _QUESTION["content"] not in self._show()
        )

    @property
    def call_format(self) -> CallFormat | None:
        """The format in which it writes a past call, or else the one that it describes."""
        return self._calls.form

    @property
    def call_shape(self) -> CallShape:
        return self._calls.shape or CallShape()

    @property
    def writes_calls(self) -> bool:
        return self._calls.shape is not None

    @cached_property
    def ignores_calls(self) -> bool:
        """Whether it leaves out past calls without a word."""
        return not self.writes_calls and bool(self._show(*self._turn(_NAME)))

    @cached_property
    def takes_several_calls(self) -> bool:
        """In one message. Llama 3's refuses the second, and gpt-oss's drops it."""
        shown = self._show(*self._turn(_NAME, _OTHER_NAME))
        return not self.writes_calls or shown.count(_ARGUMENTS["probe_key"]) > 1

    @cached_property
    def needs_short_ids(self) -> bool:
        return self.writes_calls and not self._show(*self._turn(_NAME, id="call_0"))

    @cached_property
    def text_of_calls(self) -> Literal["beside", "thought", "before", "nowhere"]:
        """Where the text of a message with calls can go."""
        call, result = self._turn(_NAME)
        both = call | {"content": _TEXT}
        if not self.writes_calls:
            return "beside"
        if _TEXT in self._show(both, result):
            return "beside" if self._show(self.with_thought(both, _THOUGHT), result) else "thought"
        return "before" if _TEXT in self._show(_ANSWER, call, result, _ANSWER) else "nowhere"

    @cached_property
    def knows_thinking(self) -> bool:
        return _is_taught(self.thought_format, self.template)

    @cached_property
    def thought_format(self) -> ThoughtFormat:
        """With the whitespace that the template puts around thinking."""
        shown = self._thought.shown or self._show(_ANSWER)
        written = (form for form in THOUGHTS if _around_thought(form, shown))
        taught = (form for form in THOUGHTS if _is_taught(form, self.template))
        spelt = (form for form in (THINK, *THOUGHTS) if form.closing in self._added)
        form = next(written, None) or next(taught, None) or next(spelt, THINK)
        if gap := re.search(rf"{re.escape(form.closing)}(\s*){re.escape(_TEXT)}", shown):
            form = replace(form, gap=gap[1])
        prompt = self._show(add_generation_prompt=True)
        if prompt and shown.startswith(prompt + "\n" + form.openings[0]):
            form = replace(form, openings=(*form.openings, "\n" + form.openings[0]))
        return form

    def with_thought(self, message: Message, thought: str) -> Message:
        """The message with its thinking where the template looks for it."""
        key, shown = self._thought
        if found := _around_thought(self.thought_format, shown):
            # The model wrote this whitespace as part of its thinking, and the template adds it.
            thought = thought.removeprefix(found[1]).removesuffix(found[2])
        return _with_thought(message, key, thought)

    @cached_property
    def _thought(self) -> _PastThought:
        for turn in ([_ANSWER], self._turn(_NAME)):
            for key in _THOUGHT_KEYS:
                shown = self._show(_with_thought(turn[0], key, _THOUGHT), *turn[1:])
                # A template that knows no parts prints them, quotes and all.
                if re.search(f"(?<!['\"]){re.escape(_THOUGHT)}", shown):
                    return _PastThought(key, shown)
        return _PastThought(_THOUGHT_KEYS[0], shown="")

    @cached_property
    def _calls(self) -> _PastCalls:
        prompt = self._show(add_generation_prompt=True)
        replies = {}
        for as_text, no_content in product((False, True), ("", None)):
            shape = CallShape(as_text, no_content)
            shown = self._show(*self._turn(_NAME, shape=shape))
            if _ARGUMENTS["probe_key"] in shown:
                replies[shape] = shown.removeprefix(prompt)
        for tidy in (str, _without_spaces):
            for (shape, reply), form in product(replies.items(), FORMATS.values()):
                if _writes(form, tidy(reply), tidy):
                    return _PastCalls(form, shape)
        first, reply = next(iter(replies.items()), (None, ""))
        for form in FORMATS.values():
            described = form.sign in self.template and _is_mentioned(form, self.template)
            if described and (not reply or _has_header(form, reply)):
                return _PastCalls(form, first)
        return _PastCalls(None, first)

    def _turn(
        self, *names: str, id: str = "probe001", shape: CallShape | None = None
    ) -> list[Message]:
        """A message with calls, and their results."""
        shape = shape or self.call_shape
        arguments = json_text(_ARGUMENTS) if shape.arguments_as_text else _ARGUMENTS
        calls = [
            {
                "id": f"{id}{n}",
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            for n, name in enumerate(names)
        ]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "1"} for call in calls]
        return [{"role": "assistant", "content": shape.no_content, "tool_calls": calls}, *results]

    def _show(self, *messages: Message, add_generation_prompt: bool = False) -> str:
        return self._render(
            [_QUESTION, *messages],
            add_generation_prompt=add_generation_prompt,
            **{
                self.thinking_switch or "enable_thinking": True,
                self.tools_variable or "tools": _TOOLS,
            },
        )


def _with_thought(message: Message, key: str, thought: str) -> Message:
    if key != "content":
        return message | {key: thought}
    text = [{"type": "text", "text": message["content"]}] if message["content"] else []
    return message | {"content": [{"type": "thinking", "thinking": thought}, *text]}


def _around_thought(form: ThoughtFormat, shown: str) -> re.Match[str] | None:
    """Its groups are the whitespace on either side of the thinking."""
    end = re.escape(form.closing.partition("<|start|>")[0])
    return re.search(rf"{re.escape(form.openings[0])}(\s*){re.escape(_THOUGHT)}(\s*){end}", shown)


def _is_taught(form: ThoughtFormat, template: str) -> bool:
    return (form.openings[0] if form.answers else form.closing) in template


def _writes(form: CallFormat, reply: str, tidy: Callable[[str], str]) -> bool:
    """A call that is only JSON counts at the start of a reply, and not inside another's tags."""
    for spelling in form.spellings(_NAME, _ARGUMENTS):
        pattern = re.escape(tidy(spelling)).replace(re.escape("$id"), ID)
        if (re.match if spelling[0] == "{" else re.search)(pattern, reply):
            return True
    return False


def _is_mentioned(form: CallFormat, template: str) -> bool:
    return form.marker is None or form.marker in template


def _has_header(form: CallFormat, reply: str) -> bool:
    """For a template that describes a format, and writes past calls without its tags."""
    header = _without_spaces(form.headers[0].replace("$name", _NAME))
    return form.marker is not None and header[0] == "{" and header in _without_spaces(reply)


def _without_spaces(text: str) -> str:
    return "".join(text.split())
