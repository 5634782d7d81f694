"""Hands a conversation to the chat template, and refuses what that would drop in silence."""

import json
from typing import Any

from engine.api import limits
from engine.api.limits import check_limit
from engine.api.openai.schemas import Conversation
from engine.chat.reply import ReplyPlanner
from engine.errors import RequestError
from engine.text.chat import content_text
from engine.text.dialect import Dialect
from engine.text.tokenizer import Tokenizer

_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool"}


def render(body: Conversation, tokenizer: Tokenizer, replies: ReplyPlanner) -> str:
    _check_arguments(body)
    messages = [
        message.model_dump(exclude_none=True) | {"content": content_text(message.content)}
        for message in body.messages
    ]
    is_open = body.add_generation_prompt
    prompt = tokenizer.render_chat(
        replies.prepare(messages, body.tools, body.tool_choice),
        tools=body.tools,
        add_generation_prompt=not body.continue_final_message if is_open is None else is_open,
        continue_final_message=body.continue_final_message,
        chat_template_kwargs=_template_variables(body, tokenizer.dialect()),
    )
    _check_own_roles(messages, prompt)
    return prompt


def _template_variables(body: Conversation, dialect: Dialect) -> dict[str, Any]:
    """Fields that only a template can honour are refused if it doesn't read them."""
    wanted: dict[str, dict[str, Any] | None] = {}
    if body.documents:
        is_read = "documents" in dialect.template
        wanted["documents"] = {"documents": body.documents} if is_read else None
    if body.reasoning_effort:
        wanted["reasoning_effort"] = dialect.effort_variables(body.reasoning_effort)
    variables: dict[str, Any] = {}
    for name, found in wanted.items():
        if found is None:
            raise RequestError(f"this model's chat template has no use for {name}", name)
        variables |= found
    return variables | (body.chat_template_kwargs or {})


def _check_arguments(body: Conversation) -> None:
    """A past call's arguments are JSON inside a string, where the body's limits don't see it."""
    values = 0
    for message in body.messages:
        for call in message.tool_calls or ():
            function = call.get("function")
            if isinstance(function, dict) and isinstance(text := function.get("arguments"), str):
                values += sum(map(text.count, "[{,"))
    what = "brackets and commas in the arguments of its tool calls"
    check_limit("messages", what, values, limits.MAX_JSON_VALUES)


def _check_own_roles(messages: list[dict[str, Any]], prompt: str) -> None:
    """Many templates leave out a message whose role they don't know, and say nothing."""
    lasts = {message["role"]: message for message in messages if message["content"].strip()}
    roles = sorted(lasts.keys() - _USUAL_ROLES)
    check_limit("messages", "roles of its own", len(roles), limits.MAX_OWN_ROLES)
    for role in roles:
        text = lasts[role]["content"].strip()
        if text not in prompt and json.dumps(text, ensure_ascii=False)[1:-1] not in prompt:
            message = f"this model's chat template leaves out messages with the role {role!a}"
            raise RequestError(message, "messages")
