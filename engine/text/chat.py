"""Renders a conversation with a chat template, in transformers' Jinja sandbox and on a clock."""

import copy
import inspect
import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from engine.errors import RequestError
from engine.text import history, turns
from engine.text.dialect import Dialect, Message
from engine.text.formats import INPUT

MAX_TEMPLATE_SECONDS = 10.0


def render(
    tokenizer: Any,
    dialect: Dialect,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Any] | None,
    variables: Mapping[str, Any],
    **options: Any,
) -> str:
    """`tokenizer` is transformers', and `options` are those of its `apply_chat_template`."""
    conversation = plain_conversation(messages)
    if options["add_generation_prompt"] and options["continue_final_message"]:
        raise RequestError(
            "continue_final_message needs add_generation_prompt to be false",
            "continue_final_message",
        )
    check_variables(tokenizer, variables)
    options |= {"chat_template": dialect.template, "tokenize": False}
    if "enable_thinking" in variables and dialect.thinking_switch:
        options[dialect.thinking_switch] = variables["enable_thinking"]
    failure: Exception | None = None
    for attempt, shown in _attempts(conversation, tools or (), dialect):
        given = {dialect.tools_variable or "tools": shown} if shown else {}
        fitted = history.fit(attempt, dialect)
        try:
            with _time_limit(MAX_TEMPLATE_SECONDS):
                return tokenizer.apply_chat_template(fitted, **options | given | dict(variables))
        except Exception as error:  # A template can raise anything.
            failure = error
            if isinstance(error, TimeoutError):
                break
    raise RequestError(f"the chat template failed: {failure!s:.500}", "messages") from failure


def _attempts(
    conversation: list[Message], tools: Sequence[Any], dialect: Dialect
) -> Iterator[tuple[list[Message], list[Any]]]:
    """The messages and tools, and then each time with less for a template to stumble over."""

    def in_any_turns(messages: list[Message]) -> Iterator[tuple[list[Message], list[Any]]]:
        yield messages, shown
        if (alternating := turns.alternating(messages, dialect)) != messages:
            yield alternating, shown

    conversation = turns.with_known_roles(conversation, dialect)
    shown = [history.as_function(tool) for tool in tools]
    yield from in_any_turns(conversation)
    if shown or any("tool_calls" in message for message in conversation):
        shown = [history.completed(tool) for tool in shown]
        conversation = history.with_object_arguments(conversation)
        yield from in_any_turns(conversation)
        yield from in_any_turns(history.one_call_a_turn(conversation))


def check_variables(tokenizer: Any, variables: Mapping[str, Any]) -> None:
    """Variables share a namespace with the options, where one could swap the template itself."""
    if variables:
        taken = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        if clashes := sorted(taken & variables.keys()):
            raise RequestError(
                f"chat_template_kwargs can't set {', '.join(clashes)}", "chat_template_kwargs"
            )


def try_render(tokenizer: Any, template: str, messages: list[Message], **variables: Any) -> str:
    """The text, or none if the template refuses."""
    with suppress(Exception), _time_limit(MAX_TEMPLATE_SECONDS):
        options = {"chat_template": template, "tokenize": False}
        return tokenizer.apply_chat_template(copy.deepcopy(messages), **options, **variables)
    return ""


def plain_conversation(messages: Any) -> list[Message]:
    """OpenAI's messages in the form that most templates are written for."""
    if isinstance(messages, str | Mapping) or not messages:
        raise RequestError("messages must be a list of at least one message", "messages")
    return [_plain_message(message) for message in messages]


def _plain_message(message: Any) -> Message:
    if hasattr(message, "model_dump"):
        message = message.model_dump(exclude_none=True)
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError("each message must be an object with a role", "messages")
    plain = {key: value for key, value in message.items() if value is not None}
    plain["content"] = content_text(plain.get("content"))
    # Templates test for the key, so an empty list must not stay.
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = [_plain_call(call) for call in calls]
    return plain


def content_text(content: Any) -> str:
    """A message's content as one text. Parts of any other kind are refused."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content if isinstance(content, list | tuple) else [None]:
        kind: Any = part.get("type") if isinstance(part, Mapping) else None
        text = part.get(kind) if part and kind in ("text", "refusal") else part
        if not isinstance(text, str):
            found = f"; got a part of type {kind!r:.40}" if kind else ""
            raise RequestError(f"content must be text or a list of text parts{found}", "messages")
        texts.append(text)
    return "\n".join(texts)


def _plain_call(call: Any) -> dict[str, Any]:
    """OpenAI sends arguments as JSON text, and templates expect the object."""
    match call:
        case {"custom": {"name": name, "input": text}}:
            function = {"name": name, "arguments": {INPUT: text}}
            return {"id": call.get("id"), "type": "function", "function": function}
    if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
        raise RequestError("each tool call must be an object with a function", "messages")
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        # A call that max_tokens cut short comes back as it was sent, and stays text.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {"type": "function", **call, "function": {**call["function"], "arguments": arguments}}


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raises in this thread at its first function call past the limit. Jinja has no such limit."""
    deadline = time.monotonic() + seconds

    def check(*_: Any) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError(f"it ran for more than {seconds:g} seconds")

    tracer = sys.gettrace()
    sys.settrace(check)
    try:
        yield
    finally:
        sys.settrace(tracer)
