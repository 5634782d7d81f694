"""Fits a conversation that any client or model wrote to what one chat template can render."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from engine.text.dialect import Dialect, Message
from engine.text.formats import INPUT, JSON, SHORT_ID_LENGTH, CallFormat, json_text

_SHORT_ID = re.compile(f"[A-Za-z0-9]{{{SHORT_ID_LENGTH}}}")
_THOUGHT_KEYS = ("reasoning_content", "reasoning")


def fit(conversation: Sequence[Message], dialect: Dialect) -> list[Message]:
    """A conversation without calls or thinking stays as it is."""
    if not any("tool_calls" in message for message in conversation):
        return [part for message in conversation for part in _fitted(message, dialect)]
    form = dialect.call_format
    if form and (past_id := form.past_id):
        conversation = _renamed(
            conversation,
            lambda call, n: past_id.replace("$id", str(n)).replace("$name", _name(call)),
        )
    elif dialect.needs_short_ids:
        conversation = _renamed(conversation, _short_id)
    if not dialect.takes_several_calls:
        conversation = one_call_a_turn(conversation)
    return [part for message in conversation for part in _fitted(message, dialect)]


def _fitted(message: Message, dialect: Dialect) -> list[Message]:
    thoughts = (message[key] for key in _THOUGHT_KEYS if isinstance(message.get(key), str))
    thought = next(thoughts, "") if message["role"] == "assistant" else ""
    before = []
    if thought:
        message = {key: value for key, value in message.items() if key not in _THOUGHT_KEYS}
    if "tool_calls" in message:
        text = message["content"]
        if text and dialect.text_of_calls == "before":
            before = [{"role": message["role"], "content": text}]
        elif text and dialect.text_of_calls == "thought":
            thought = f"{thought}\n\n{text}" if thought else text
        if not text or dialect.text_of_calls != "beside":
            message = message | {"content": dialect.call_shape.no_content}
        if dialect.call_shape.arguments_as_text:
            message = _with_arguments(message, lambda a: a if isinstance(a, str) else json_text(a))
    return [*before, dialect.with_thought(message, thought) if thought else message]


def _with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def _name(call: Message) -> str:
    return str(call["function"].get("name"))


def _short_id(call: Message, number: int) -> str:
    """The same in every turn, so that the next prompt starts as this one does."""
    id = str(call.get("id"))
    digest = hashlib.sha256(f"{number} {id!a}".encode()).hexdigest()
    return id if _SHORT_ID.fullmatch(id) else digest[:SHORT_ID_LENGTH]


def _renamed(
    conversation: Sequence[Message], new_id: Callable[[Message, int], str]
) -> list[Message]:
    """Each call gets `new_id(call, its number)`, and so does its result."""
    renamed = []
    waiting: defaultdict[str, deque[str]] = defaultdict(deque)  # New ids, by the old.
    count = 0
    for message in conversation:
        if old_calls := message.get("tool_calls"):
            calls = [call | {"id": new_id(call, n)} for n, call in enumerate(old_calls, count)]
            count += len(calls)
            waiting.clear()
            for old, new in zip(old_calls, calls, strict=True):
                waiting[str(old.get("id"))].append(new["id"])
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and (ids := waiting[str(message.get("tool_call_id"))]):
            message = message | {"tool_call_id": ids.popleft()}
        renamed.append(message)
    return renamed


def one_call_a_turn(conversation: Sequence[Message]) -> list[Message]:
    """The same conversation, with each call in a message of its own and its result after it."""
    turns: list[list[Message]] = []
    waiting: defaultdict[str, deque[list[Message]]] = defaultdict(deque)  # By call id.
    for message in conversation:
        if calls := message.get("tool_calls"):
            waiting.clear()
            for number, call in enumerate(calls):
                rest = message if number == 0 else {"role": message["role"], "content": ""}
                turns.append([rest | {"tool_calls": [call]}])
                waiting[str(call.get("id"))].append(turns[-1])
        elif message["role"] == "tool" and (callers := waiting[str(message.get("tool_call_id"))]):
            callers.popleft().append(message)
        else:
            turns.append([message])
    return [message for turn in turns for message in turn]


def with_object_arguments(conversation: Sequence[Message]) -> list[Message]:
    """Arguments that are no object, such as those of a call cut short, go inside one."""
    return [
        _with_arguments(message, lambda a: a if isinstance(a, Mapping) else {"arguments": a})
        if "tool_calls" in message
        else message
        for message in conversation
    ]


def as_function(tool: Any) -> Any:
    """A custom tool as the function that the model is shown. Any other stays as it is."""
    if not isinstance(tool, Mapping) or not isinstance(custom := tool.get("custom"), Mapping):
        return tool
    described = "The input, as plain text."
    match custom.get("format"):
        case {"grammar": {"syntax": str(syntax), "definition": str(definition)}}:
            described = f"The input, as plain text that matches this {syntax}:\n{definition}"
    properties = {INPUT: {"type": "string", "description": described}}
    function = {
        "name": custom.get("name"),
        "description": custom.get("description") or "",
        "parameters": {"type": "object", "properties": properties, "required": [INPUT]},
    }
    return {"type": "function", "function": function}


def completed(tool: Any) -> Any:
    """A tool with the keys that some templates count on, and one type for each value."""
    if not isinstance(tool, Mapping) or not isinstance(tool.get("function"), Mapping):
        return tool
    function = {key: value for key, value in tool["function"].items() if value is not None}
    given = function.get("parameters")
    parameters = _completed_schema({"type": "object", **(given if isinstance(given, dict) else {})})
    function |= {"description": function.get("description", ""), "parameters": parameters}
    return {"type": "function", **tool, "function": function}


def _completed_schema(schema: Any) -> Any:
    if not isinstance(schema, Mapping):
        return schema
    schema = {"description": "", **schema}
    if isinstance(schema.get("type"), list):
        schema["type"] = next((name for name in schema["type"] if name != "null"), "string")
    if schema.get("type") == "object":
        properties = schema.get("properties") or {}
        if isinstance(properties, Mapping):
            schema["properties"] = {key: _completed_schema(p) for key, p in properties.items()}
        schema.setdefault("required", [])
    elif schema.get("type") == "array":
        schema["items"] = _completed_schema(schema.get("items", {}))
    return schema


def with_calls_as_text(conversation: Sequence[Message], form: CallFormat) -> list[Message]:
    """For a template that ignores past calls."""
    plain = []
    for message in conversation:
        if "tool_calls" in message:
            calls = form.write(
                [(_name(c), c["function"]["arguments"]) for c in message["tool_calls"]]
            )
            text = f"{message['content']}\n{calls}" if message["content"] else calls
            message = {k: v for k, v in message.items() if k != "tool_calls"} | {"content": text}
        plain.append(message)
    return plain


def with_results_as_text(conversation: Sequence[Message]) -> list[Message]:
    """For a template that knows nothing of tools."""
    plain: list[Message] = []
    for message in conversation:
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if plain and plain[-1]["role"] == "user":
                result = f"{plain.pop()['content']}\n{result}"  # Some templates demand turns.
            message = {"role": "user", "content": result}
        plain.append(message)
    return plain


def with_tools_described(
    conversation: Sequence[Message], tools: Sequence[Any], form: CallFormat
) -> list[Message]:
    """The note joins the first message, because some templates refuse a system message."""
    first, *rest = conversation
    listing = "\n".join(json_text(tool["function"]) for tool in tools)
    arguments = '{"ARGUMENT": VALUE}' if form.notation == JSON else {"ARGUMENT": "VALUE"}
    example = form.write([("NAME", arguments)])
    note = f"You can call these tools:\n{listing}\n\nTo call one, write:\n{example}"
    parts = (note, first["content"]) if first["role"] == "user" else (first["content"], note)
    return [first | {"content": "\n\n".join(parts)}, *rest]
