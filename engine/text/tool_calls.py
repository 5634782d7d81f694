"""How models write tool calls: the formats, and a streaming reader for them.

A grammar holds every call to its format's exact layout, so the reader can match plain text.
"""

import json
import re
import secrets
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from engine.text.reasoning import END_THINK, THINK, partial_marker


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are: an opening, then for each `header`, arguments and `footer`, then `closing`."""

    sign: str  # Found in the chat templates that teach this format.
    marker: str | None  # Starts calls in the middle of free text. Without one, they start a reply.
    openings: tuple[str, ...]
    header: str = '{"name": "%s", "arguments": '
    footer: str = "}"
    separator: str
    closing: str = ""

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """The text of calls, each given as (name, arguments)."""
        texts = (self.header % name + arguments + self.footer for name, arguments in calls)
        return self.openings[0] + self.separator.join(texts) + self.closing


# Named as in vLLM, and in the order in which a template is tried against their signs.
FORMATS = {
    "hermes": CallFormat(
        sign="<tool_call>",
        marker="<tool_call>",
        openings=("<tool_call>\n",),
        separator="\n</tool_call>\n<tool_call>\n",
        closing="\n</tool_call>",
    ),
    "mistral_args": CallFormat(
        sign="[ARGS]",
        marker="[TOOL_CALLS]",
        openings=("[TOOL_CALLS]",),
        header="%s[ARGS]",
        footer="",
        separator="[TOOL_CALLS]",
    ),
    "mistral": CallFormat(
        sign="[TOOL_CALLS]",
        marker="[TOOL_CALLS]",
        openings=("[TOOL_CALLS] [", "[TOOL_CALLS]["),
        separator=", ",
        closing="]",
    ),
    "llama3_json": CallFormat(
        sign='"parameters": ',
        marker=None,
        openings=("{", "<|python_tag|>{", '{"type": "function", '),
        header='"name": "%s", "parameters": ',
        separator="; {",
    ),
}
# The parts of a reply that a tokenizer may hold as control tokens.
MARKERS = (
    THINK,
    END_THINK,
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|python_tag|>",
)

_STRUCTURE = re.compile(r'[{}"\\]')
_ID_CHARACTERS = string.ascii_letters + string.digits


def recognise_format(template: str | None, parser: str | None = None) -> CallFormat | None:
    """The format named by `parser`, or else the one that a chat template teaches."""
    template = template or ""
    if parser is not None:
        return FORMATS["mistral_args" if parser == "mistral" and "[ARGS]" in template else parser]
    if "<function=" in template:  # XML inside Hermes' tags, as Qwen3-Coder writes its calls.
        return None
    return next((form for form in FORMATS.values() if form.sign in template), None)


class CallReader:
    """Splits a stream of text into content and OpenAI's tool-call deltas."""

    def __init__(self, form: CallFormat, names: Sequence[str], *, after_text: bool) -> None:
        """With `after_text`, calls may follow content; otherwise a reply is one or the other."""
        self.calls = 0
        self._form = form
        self._names = names
        self._leads = form.openings  # What may come before the next header.
        self._marker = form.marker if after_text else None
        self._state = self._read_text if self._marker else self._read_header
        self._held = ""
        self._depth = 0
        self._in_string = False
        self._escaped = -1
        self._content: list[str] = []
        self._deltas: list[dict[str, Any]] = []

    @property
    def has_whole_calls(self) -> bool:
        """Whether there was a call, and the text didn't stop inside one's arguments."""
        return self.calls > 0 and self._state != self._read_arguments

    def push(self, text: str, last: bool) -> tuple[str, list[dict[str, Any]]]:
        """The content and the deltas that `text` completes."""
        self._held += text
        self._content = []
        self._deltas = []
        while self._held and self._state():
            pass
        if last and not self.calls:
            self._read_rest()
        return "".join(self._content), self._deltas

    # Each state takes what it can from the held text, and says whether another state follows.

    def _read_text(self) -> bool:
        assert self._marker
        before, marker, after = self._held.partition(self._marker)
        if marker:
            self._content.append(before.rstrip())
            self._held = marker + after
            self._state = self._read_header
            return True
        # Whitespace waits too, since before a call it is layout and not content.
        content = before[: len(before) - partial_marker(before, self._marker)].rstrip()
        self._content.append(content)
        self._held = before[len(content) :]
        return False

    def _read_header(self) -> bool:
        may_match = False
        for lead in self._leads:
            for name in self._names:
                header = lead + self._form.header % name
                if self._held.startswith(header):
                    self._held = self._held[len(header) :]
                    self._open_call(name)
                    return True
                may_match = may_match or header.startswith(self._held)
        if may_match or self.calls:
            return False
        self._state = self._read_rest
        return True

    def _open_call(self, name: str) -> None:
        # Mistral's templates refuse any id but nine letters and digits.
        prefix, length = ("", 9) if self._form.marker == "[TOOL_CALLS]" else ("call_", 24)
        call_id = prefix + "".join(secrets.choice(_ID_CHARACTERS) for _ in range(length))
        function = {"name": name, "arguments": ""}
        self._deltas.append(
            {"index": self.calls, "id": call_id, "type": "function", "function": function}
        )
        self.calls += 1
        self._leads = (self._form.footer + self._form.separator,)
        self._state = self._read_arguments

    def _read_arguments(self) -> bool:
        text = self._held
        end = len(self._held)
        for found in _STRUCTURE.finditer(text):
            character = found[0]
            if found.start() == self._escaped:
                continue
            if character == "\\":
                self._escaped = found.end()
            elif character == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    end = found.end()
                    self._state = self._read_header
                    break
        self._escaped -= end
        self._held = text[end:]
        if not self._deltas or self._deltas[-1]["index"] != self.calls - 1:
            self._deltas.append({"index": self.calls - 1, "function": {"arguments": ""}})
        self._deltas[-1]["function"]["arguments"] += text[:end]
        return True

    def _read_rest(self) -> bool:
        self._content.append(self._held)
        self._held = ""
        return False


def describe_tools(
    messages: Sequence[dict[str, Any]], tools: Sequence[dict[str, Any]], form: CallFormat
) -> list[dict[str, Any]]:
    """A conversation with tools, past calls and results as text, for a template that has none."""
    plain: list[dict[str, Any]] = []
    for message in messages:
        role = message.get("role")
        text = _text_of(message.get("content"))
        if text is None:  # Not ours to judge: rendering refuses it by name.
            plain.append(message)
        elif role == "tool":
            result = f"<tool_response>\n{text}\n</tool_response>"
            if plain and plain[-1]["role"] == "user" and isinstance(plain[-1]["content"], str):
                result = f"{plain.pop()['content']}\n{result}"  # Some templates demand turns.
            plain.append({"role": "user", "content": result})
        elif message.get("tool_calls"):
            functions = [call["function"] for call in message["tool_calls"]]
            calls = form.write([(f["name"], _json(f.get("arguments") or {})) for f in functions])
            plain.append({"role": role, "content": f"{text}\n{calls}" if text else calls})
        else:
            plain.append(message)
    if tools and plain and (first := _text_of(plain[0].get("content"))) is not None:
        listing = "\n".join(_json(tool["function"]) for tool in tools)
        example = form.write([("NAME", '{"ARGUMENT": VALUE}')])
        note = f"You can call these tools:\n{listing}\n\nTo call one, write:\n{example}"
        # It joins the first message, because some templates refuse a system message.
        parts = (note, first) if plain[0].get("role") == "user" else (first, note)
        plain[0] = plain[0] | {"content": "\n\n".join(parts)}
    return plain


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _text_of(content: Any) -> str | None:
    if content is None or isinstance(content, str):
        return content or ""
    texts = [part.get("text") for part in content]
    return "\n".join(texts) if all(isinstance(text, str) for text in texts) else None
