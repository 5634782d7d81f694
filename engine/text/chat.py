"""Renders a conversation with a chat template, in transformers' Jinja sandbox and on a clock."""

import inspect
import json
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from jinja2 import TemplateError

from engine.errors import RequestError

MAX_TEMPLATE_SECONDS = 10.0


def render(
    tokenizer: Any,
    template: str,
    messages: Sequence[Mapping[str, Any]],
    variables: Mapping[str, Any],
    **options: Any,
) -> str:
    """`tokenizer` is transformers', and `options` are those of its `apply_chat_template`."""
    if isinstance(messages, str | Mapping) or not messages:
        raise RequestError("messages must be a list of at least one message", "messages")
    if options["add_generation_prompt"] and options["continue_final_message"]:
        raise RequestError(
            "continue_final_message needs add_generation_prompt to be false",
            "continue_final_message",
        )
    # Variables share a namespace with the options, where one could swap the template itself.
    if variables:
        taken = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"documents"}
        if clashes := sorted(taken & variables.keys()):
            raise RequestError(
                f"chat_template_kwargs can't set {', '.join(clashes)}", "chat_template_kwargs"
            )
    conversation = [_plain_message(message, template) for message in messages]
    options |= {"chat_template": template, "tokenize": False, **variables}
    try:
        with _time_limit(MAX_TEMPLATE_SECONDS):
            try:
                return tokenizer.apply_chat_template(conversation, **options)
            except TemplateError:  # Llama 3's refuses the parallel calls that its model writes.
                if all(len(message.get("tool_calls", ())) < 2 for message in conversation):
                    raise
                return tokenizer.apply_chat_template(_one_call_a_turn(conversation), **options)
    except Exception as error:  # A template can raise anything.
        raise RequestError(f"the chat template failed: {error!s:.500}", "messages") from error


def _plain_message(message: Any, template: str) -> dict[str, Any]:
    """An OpenAI message in the form that templates are written for."""
    if hasattr(message, "model_dump"):
        message = message.model_dump(exclude_none=True)
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError("each message must be an object with a role", "messages")
    plain = {key: value for key, value in message.items() if value is not None}
    plain["content"] = content_text(plain.get("content"))
    if plain["role"] == "developer" and "developer" not in template:
        plain["role"] = "system"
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
    if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
        raise RequestError("each tool call must be an object with a function", "messages")
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        # A call that max_tokens cut short comes back as it was sent, and stays text.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _one_call_a_turn(conversation: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The same conversation, with each call in a message of its own and its result after it."""
    turns: list[list[dict[str, Any]]] = []
    waiting: defaultdict[str, deque[list[dict[str, Any]]]] = defaultdict(deque)  # By call id.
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
