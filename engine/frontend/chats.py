"""The conversations of Python's `chat`, as requests with the plans that read their replies."""

import logging
import uuid
from functools import partial
from typing import Any

from engine.chat.reply import ReplyPlan
from engine.chat.shape import Start
from engine.errors import RequestError
from engine.frontend.intake import Intake
from engine.frontend.prompts import list_conversations, per_prompt
from engine.grammar.constraint import Constraint, read_constraint
from engine.params import Params, SamplingParams
from engine.protocol.messages import Request
from engine.text.chat import plain_conversation
from engine.text.tokenizer import read_template

log = logging.getLogger("quire")


def chat_requests(
    intake: Intake,
    messages: Any,
    params: Params,
    *,
    stream: bool = False,
    tools: Any = None,
    tool_choice: Any = None,
    parallel_tool_calls: bool | None = None,
    chat_template: str | None = None,
    **template_options: Any,
) -> list[tuple[str, Request, ReplyPlan]]:
    """For one conversation or several, which are one call."""
    tokenizer = intake.need_tokenizer("messages")
    conversations = list_conversations(messages)
    template = read_template(chat_template)
    tools = [_described(tool) for tool in tools or ()]
    call = uuid.uuid4().hex
    constraints: dict[int, Constraint] = {}  # So that a shared one is read once.
    warnings = set()
    made = []
    for conversation, given in zip(
        conversations, per_prompt(params, len(conversations)), strict=True
    ):
        settings = given or SamplingParams(**intake.info.sampling_defaults)
        prepared = intake.replies.prepare(conversation, tools, tool_choice, template)
        prompt = tokenizer.render_chat(
            prepared, tools=tools, chat_template=template, **template_options
        )
        if (output := settings.structured_outputs) is not None:
            if id(output) not in constraints:
                constraints[id(output)] = read_constraint(output)
            output = constraints[id(output)]
        is_continued = template_options.get("continue_final_message")
        # Programs read a constrained `text` as it is, unless they ask for calls or thinking.
        is_bare = output and tool_choice is None and settings.thinking_token_budget is None
        plan_with = partial(
            intake.replies.plan,
            prompt,
            parallel_tool_calls=parallel_tool_calls,
            structured_outputs=output,
            continued=plain_conversation(conversation)[-1]["content"] if is_continued else "",
            stop_ids=settings.stop_token_ids or (),
            thinking_token_budget=settings.thinking_token_budget,
            chat_template=template,
            start=Start.IN_TEXT if is_bare else None,
        )
        try:
            plan = plan_with(None if output and tool_choice is None else tools, tool_choice)
        except RequestError as error:
            if tool_choice is not None or not tools:
                raise
            plan = plan_with()
            warnings.add(f"tool calls stay in the text, unchecked: {error}")
        if plan.unenforced:
            warnings.add(f"not enforced in tool calls: {', '.join(plan.unenforced)}")
        request = intake.request(
            prompt, settings, stream=stream, call=call, add_special_tokens=False, plan=plan
        )
        made.append((prompt, request, plan))
    for warning in sorted(warnings):
        log.warning("%r", warning)
    return made


def _described(tool: Any) -> Any:
    """As in transformers, a tool may be a Python function."""
    if not callable(tool):
        return tool
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:  # Its errors share no base.
        raise RequestError(
            f"a function can't be used as a tool: {error!s:.300}", "tools"
        ) from error
