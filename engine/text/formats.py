"""How each family of models writes its thinking and its tool calls.

These descriptions are all that is particular to a family. The grammar that holds a reply to its
format and the parser that reads it back are both made from them. In their texts, `$name` is a
tool's name, `$id` an id that the model makes up, and `$key` the name of an argument.
"""

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from itertools import product
from typing import Any

ID = "[A-Za-z0-9]{1,16}"
SHORT_ID_LENGTH = 9
KEY = r"[\w$@./-][\w $@./-]{0,127}"  # Of an argument that the schema doesn't name.
# The spellings of the values that are one word. Templates print Python's for top-level arguments.
CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
WORDS = {
    "boolean": "true|false|True|False",
    "null": "null|None",
    "number": r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?",
}
BRACKETS = {"object": "{", "array": "["}
# By key, the types that a bare value can be. None of them means that it can be anything.
ValueTypes = dict[str, list[str]]
OTHER_KEYS = ""  # Stands for the keys that a schema doesn't name.
INPUT = "input"  # A custom tool is shown to the model as a function with this one argument.


@dataclass(frozen=True, kw_only=True)
class ThoughtFormat:
    """A reply may start with: an opening, thinking, `closing` and `gap`."""

    openings: tuple[str, ...]
    closing: str
    gap: str = ""  # It belongs to neither the thinking nor the answer.
    # Where a reply is a series of messages, what opens one of text. `closing` ends those too.
    answers: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Notation:
    """Arguments are: `opening`, then for each `key`, its value and `end`, then `closing`."""

    opening: str = ""
    key: str
    end: str = ""
    separator: str = ""
    closing: str
    # What stands around a string. With "", a string is bare text up to `end`. With '"' it is JSON,
    # as other values then are. With any other, objects within are written in this notation too.
    quote: str = ""

    @property
    def nests(self) -> bool:
        return self.quote not in ("", '"')

    @property
    def around_input(self) -> tuple[str, str, str]:
        """What comes before a custom tool's input, what ends it, and what follows that."""
        before = self.opening + self.key.replace("$key", INPUT) + self.quote
        return before, self.quote + self.end, self.closing

    def write(self, arguments: Mapping[str, Any]) -> str:
        members = (
            self.key.replace("$key", key) + self._value(value) + self.end
            for key, value in arguments.items()
        )
        return self.opening + self.separator.join(members) + self.closing

    def _value(self, value: Any) -> str:
        if isinstance(value, str) and self.quote != '"':
            return self.quote + value + self.quote
        if isinstance(value, dict) and self.nests:
            return self.write(value)
        if isinstance(value, list) and self.nests:
            return f"[{self.separator.join(map(self._value, value))}]"
        return json_text(value)


JSON = Notation(opening="{", key='"$key": ', separator=", ", closing="}", quote='"')


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are: an opening, then for each a header, arguments and a footer, then a closing.

    Of several spellings, the first is the one that Quire writes.
    """

    sign: str  # What gives it away in a template that doesn't write past calls.
    marker: str | None  # Starts calls in the middle of text. Without one, they start a message.
    openings: tuple[str, ...]
    headers: tuple[str, ...] = ('{"name": "$name", "arguments": ',)
    notation: Notation = JSON
    footers: tuple[str, ...] = ("",)
    separator: str | None  # None if a reply has one call at most.
    closings: tuple[str, ...] = ("",)
    short_ids: bool = False  # A call's id must be SHORT_ID_LENGTH letters and digits.
    past_id: str | None = None  # The id that the model expects a past call to have.

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """The text of calls, each given as (name, arguments). Arguments that are text stay so."""
        texts = (
            self.headers[0].replace("$name", name).replace("$id", str(number))
            + self._arguments(arguments)
            + self.footers[0]
            for number, (name, arguments) in enumerate(calls)
        )
        return self.openings[0] + (self.separator or "").join(texts) + self.closings[0]

    def spellings(self, name: str, arguments: Mapping[str, Any]) -> Iterator[str]:
        """Every way to write one call, with `$id` left in."""
        for opening, header, footer, closing in product(
            self.openings, self.headers, self.footers, self.closings
        ):
            header = header.replace("$name", name)
            yield opening + header + self._arguments(arguments) + footer + closing

    def _arguments(self, arguments: Any) -> str:
        if isinstance(arguments, dict) and self.notation != JSON:
            return self.notation.write(arguments)
        return arguments if isinstance(arguments, str) else json_text(arguments)


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


_NEXT_HARMONY = "<|end|><|start|>assistant"
_NEXT_MUSE = "<|eom|><|start|>assistant"
_DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜>"
_DEEPSEEK_CALL = "<｜tool▁call▁begin｜>"

THINK = ThoughtFormat(openings=("<think>",), closing="</think>", gap="\n\n")
THOUGHTS = (
    ThoughtFormat(
        openings=("<|channel|>analysis<|message|>",),
        closing=_NEXT_HARMONY,
        answers=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
        ),
    ),
    ThoughtFormat(
        openings=(" to=self<|message|>",),
        closing=_NEXT_MUSE,
        answers=(" to=user<|message|>", "<|message|>"),
    ),
    ThoughtFormat(openings=("<|channel>thought\n",), closing="<channel|>"),
    ThoughtFormat(openings=("[THINK]",), closing="[/THINK]"),
    ThoughtFormat(openings=("<seed:think>",), closing="</seed:think>"),
    ThoughtFormat(openings=("<|START_THINKING|>",), closing="<|END_THINKING|>"),
    THINK,
)

# Named as in vLLM, and in the order in which a template is tried against their signs.
FORMATS = {
    "qwen3_coder": CallFormat(
        sign="<parameter=",
        marker="<tool_call>",
        openings=("<tool_call>\n", "\n<tool_call>\n"),
        headers=("<function=$name>",),
        notation=Notation(
            key="\n<parameter=$key>\n", end="\n</parameter>", closing="\n</function>"
        ),
        footers=("\n</tool_call>",),
        separator="\n<tool_call>\n",
        closings=("", "\n"),
    ),
    "glm45": CallFormat(
        sign="</arg_key>\n",
        marker="<tool_call>",
        openings=("<tool_call>", "\n<tool_call>"),
        headers=("$name",),
        notation=Notation(
            key="\n<arg_key>$key</arg_key>\n<arg_value>",
            end="</arg_value>",
            closing="\n</tool_call>",
        ),
        separator="\n<tool_call>",
    ),
    "glm47": CallFormat(
        sign="</arg_key><arg_value>",
        marker="<tool_call>",
        openings=("<tool_call>",),
        headers=("$name",),
        notation=Notation(
            key="<arg_key>$key</arg_key><arg_value>", end="</arg_value>", closing="</tool_call>"
        ),
        separator="<tool_call>",
    ),
    "hermes": CallFormat(
        sign="<tool_call>",
        marker="<tool_call>",
        openings=("<tool_call>\n",),
        footers=("}",),
        separator="\n</tool_call>\n<tool_call>\n",
        closings=("\n</tool_call>",),
    ),
    "openai": CallFormat(
        sign="<|channel|>commentary",
        marker=None,
        openings=("",),
        headers=(
            "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>",
            "<|channel|>commentary to=functions.$name<|message|>",
            " to=functions.$name<|channel|>commentary json<|message|>",
        ),
        separator=None,
    ),
    "muse_glimmer": CallFormat(
        sign="<atem:invoke",
        marker=None,
        openings=("",),
        headers=(' to=$name<|message|><atem:function_calls>\n<atem:invoke name="$name">',),
        notation=Notation(
            key='\n<atem:parameter name="$key">',
            end="</atem:parameter>",
            closing="\n</atem:invoke>",
        ),
        footers=("\n</atem:function_calls>",),
        separator=_NEXT_MUSE,
    ),
    "gemma4": CallFormat(
        sign="<|tool_call>",
        marker="<|tool_call>",
        openings=("<|tool_call>",),
        headers=("call:$name",),
        notation=Notation(opening="{", key="$key:", separator=",", closing="}", quote='<|"|>'),
        footers=("<tool_call|>",),
        separator="<|tool_call>",
    ),
    "deepseek_v3": CallFormat(
        sign="```json",
        marker=_DEEPSEEK_CALLS,
        openings=(_DEEPSEEK_CALLS + _DEEPSEEK_CALL,),
        headers=("function<｜tool▁sep｜>$name\n```json\n",),
        footers=("\n```<｜tool▁call▁end｜>",),
        separator="\n" + _DEEPSEEK_CALL,
        closings=("<｜tool▁calls▁end｜>",),
    ),
    "deepseek_v31": CallFormat(
        sign=_DEEPSEEK_CALLS,
        marker=_DEEPSEEK_CALLS,
        openings=(_DEEPSEEK_CALLS + _DEEPSEEK_CALL,),
        headers=("$name<｜tool▁sep｜>",),
        footers=("<｜tool▁call▁end｜>",),
        separator=_DEEPSEEK_CALL,
        closings=("<｜tool▁calls▁end｜>",),
    ),
    "kimi_k2": CallFormat(
        sign="<|tool_call_argument_begin|>",
        marker="<|tool_calls_section_begin|>",
        openings=("<|tool_calls_section_begin|><|tool_call_begin|>",),
        headers=("functions.$name:$id<|tool_call_argument_begin|>",),
        footers=("<|tool_call_end|>",),
        separator="<|tool_call_begin|>",
        closings=("<|tool_calls_section_end|>",),
        past_id="functions.$name:$id",
    ),
    "minimax_m2": CallFormat(
        sign="<minimax:tool_call>",
        marker="<minimax:tool_call>",
        openings=("<minimax:tool_call>\n", "\n<minimax:tool_call>\n"),
        headers=('<invoke name="$name">',),
        notation=Notation(
            key='\n<parameter name="$key">', end="</parameter>", closing="\n</invoke>"
        ),
        separator="\n",
        closings=("\n</minimax:tool_call>",),
    ),
    "olmo3": CallFormat(
        sign="<function_calls>",
        marker="<function_calls>",
        openings=("<function_calls>",),
        headers=("$name",),
        notation=Notation(opening="(", key="$key=", separator=", ", closing=")", quote='"'),
        separator="\n",
        closings=("</function_calls>",),
    ),
    "mistral_args": CallFormat(
        sign="[ARGS]",
        marker="[TOOL_CALLS]",
        openings=("[TOOL_CALLS]",),
        headers=("$name[ARGS]", "$name[CALL_ID]$id[ARGS]"),
        separator="[TOOL_CALLS]",
        short_ids=True,
    ),
    "mistral": CallFormat(
        sign="[TOOL_CALLS]",
        marker="[TOOL_CALLS]",
        openings=("[TOOL_CALLS] [", "[TOOL_CALLS]["),
        footers=("}", ', "id": "$id"}'),
        separator=", ",
        closings=("]",),
        short_ids=True,
    ),
    "llama3_json": CallFormat(
        sign='"parameters": ',
        marker=None,
        openings=("{", "<|python_tag|>{", '{"type": "function", '),
        headers=('"name": "$name", "parameters": ',),
        footers=("}",),
        separator="; {",
    ),
}
ALIASES = {"qwen3_xml": "qwen3_coder"}


@functools.cache
def texts_of(*formats: ThoughtFormat | CallFormat) -> str:
    """All their fixed text. A control token that occurs in it is one of their markers."""

    def texts(value: Any) -> Iterator[str]:
        if isinstance(value, str):
            yield value
        elif isinstance(value, tuple):
            for item in value:
                yield from texts(item)

    return "\0".join(texts(tuple(map(astuple, formats))))


ALL_TEXTS = texts_of(*THOUGHTS, *FORMATS.values())
