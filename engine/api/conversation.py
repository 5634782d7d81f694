"""The one conversation type: each protocol's reader builds a `Chat`, which becomes a `Turn`.

Chat templates are written for the messages of Chat Completions, so those are the common form.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from engine.api.openai.parsing import checked
from engine.api.openai.schemas import Chat, Sampling
from engine.api.reply import Json
from engine.chat.reply import ReplyPlan
from engine.errors import RequestError
from engine.protocol.messages import Request
from engine.text.tokenizer import Tokenizer

_GAP = "\n\n"  # Between texts that become one message.
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # The last is MCP's.


class Turn(NamedTuple):
    """A conversation's next reply: what to run, and how to read what comes back."""

    request: Request
    plan: ReplyPlan
    tokenizer: Tokenizer
    model: str


class Transcript:
    """Gathers parts into messages. Many templates insist that roles take turns, so parts join."""

    def __init__(self) -> None:
        self._messages: list[Json] = []  # Their texts are lists until the end.

    def say(self, role: str, text: str) -> None:
        if role == "developer":
            role = "system"
        self._message(role)["content"].append(text)

    def think(self, text: str) -> None:
        self._message("assistant").setdefault("reasoning_content", []).append(text)

    def call(self, id: str, name: str, text: str, *, custom: bool = False) -> None:
        kind, key = ("custom", "input") if custom else ("function", "arguments")
        call = {"id": id, "type": kind, kind: {"name": name, key: text}}
        self._message("assistant").setdefault("tool_calls", []).append(call)

    def result(self, id: str, text: str) -> None:
        self._messages.append({"role": "tool", "tool_call_id": id, "content": [text]})

    def messages(self) -> list[Json]:
        texts = ("content", "reasoning_content")
        return [
            each | {key: _GAP.join(filter(None, each[key])) for key in texts if key in each}
            for each in self._messages
        ]

    def _message(self, role: str) -> Json:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]


def chat_of(body: Sampling, fields: Json) -> Chat:
    """`fields` are checked as a client's would be. The body's sampling fields have been."""
    shared = body.model_fields_set & Sampling.model_fields.keys() - fields.keys()
    return checked(fields, Chat).model_copy(update={name: getattr(body, name) for name in shared})


def function_tool(tool: Json, schema_key: str) -> Json:
    """A schema under another protocol's key would be lost, so that is refused."""
    schema = tool.get(schema_key)
    if schema is None and (misplaced := [key for key in _SCHEMA_KEYS if tool.get(key)]):
        raise RequestError(f"a tool's schema goes in {schema_key}, not {misplaced[0]}", "tools")
    given = {"name": tool.get("name"), "description": tool.get("description"), "parameters": schema}
    function = {key: value for key, value in given.items() if value is not None}
    strict = {"strict": True} if tool.get("strict") else {}
    return {"type": "function", "function": function | strict}


def schema_format(schema: Json | None) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema}}


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Makes an error about a field of the `Chat` name the one that the client used."""
    try:
        yield
    except RequestError as error:
        error.param = names.get(error.param or "", error.param)
        raise
