"""Reads a body of the Messages protocol as a `Chat`."""

import json
from typing import Any

from engine.api.anthropic.schemas import BILLING_MARK, CountTokens, InputMessage, ToolChoice
from engine.api.conversation import Transcript, chat_of, function_tool, schema_format
from engine.api.errors import ApiError
from engine.api.openai.schemas import Chat
from engine.api.openai.translator import Translator
from engine.api.reply import Json
from engine.errors import RequestError

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class MessageReader:
    def __init__(self, body: CountTokens, translator: Translator) -> None:
        self.unenforced: dict[str, None] = {}  # In order, and each once.
        self._body = body
        self._translator = translator
        self._transcript = Transcript()

    def chat(self) -> Chat:
        body = self._body
        if body.thread is not None:  # On this code, the SDK goes on without a thread.
            message = "threads are not supported; send the whole conversation in messages"
            raise ApiError(400, message, "thread", "thread_unsupported_request")
        fields = self._messages() | self._thinking()
        fields |= _choice(body.tool_choice) if body.tool_choice else {}
        stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
        fields["stop"] = body.stop_sequences + stops or None
        fields["tools"] = [_tool(tool) for tool in body.tools or ()] or None
        if form := body.output_config.format or body.output_format:
            fields["response_format"] = schema_format(form.definition)
        if body.context_management and body.context_management.get("edits"):
            self.unenforced["context_management"] = None
        return chat_of(body, fields)

    def _messages(self) -> Json:
        for block in _blocks(self._body.system or [], "system"):
            text = _text(block, "system")
            if text.startswith(BILLING_MARK):  # A proxy may have joined the next block to it.
                text = text.partition("\n")[2].lstrip("\n")
            if text:
                self._transcript.say("system", text)
        for place, message in enumerate(self._body.messages):
            self._add(message, f"messages.{place}.content")
        messages = self._transcript.messages()
        if not messages or messages[-1]["role"] != "assistant":
            return {"messages": messages}
        last = messages[-1]
        if "tool_calls" in last:
            raise RequestError("the last tool_use needs a tool_result after it", "messages")
        if not last["content"]:
            if last.get("reasoning_content"):
                self.unenforced["prefilled thinking"] = None
            return {"messages": messages[:-1]}
        return {"messages": messages, "continue_final_message": True}

    def _add(self, message: InputMessage, where: str) -> None:
        transcript = self._transcript
        blocks = _blocks(message.content, where) or [""]
        # Templates look for results right after their calls.
        for block in sorted(blocks, key=lambda block: _type(block) != "tool_result"):
            match message.role, block:
                case "assistant", {"type": "thinking", "thinking": str(text)}:
                    transcript.think(text)
                case "assistant", {"type": "redacted_thinking"}:
                    self.unenforced["redacted_thinking"] = None
                case "assistant", {"type": "tool_use", "id": str(id), "name": str(name)}:
                    arguments = json.dumps(block.get("input") or {}, ensure_ascii=False)
                    transcript.call(id, name, arguments)
                case "user", {"type": "tool_result", "tool_use_id": str(id)}:
                    parts = _blocks(block.get("content") or [], where)
                    text = "\n".join(_text(part, where) for part in parts)
                    transcript.result(id, f"Error: {text}" if block.get("is_error") else text)
                case _:
                    transcript.say(message.role, _text(block, where))

    def _thinking(self) -> Json:
        """In this protocol a model thinks only when it is asked to, as far as it can be told."""
        body = self._body
        thinking = body.thinking
        thinks = thinking is not None and thinking.type != "disabled"
        is_servers = thinking is None and "enable_thinking" in self._translator.default_variables
        switch = {} if is_servers else {"enable_thinking": thinks}
        fields: Json = {"chat_template_kwargs": switch | (body.chat_template_kwargs or {})}
        if thinking:
            fields["thinking_token_budget"] = thinking.budget_tokens if thinks else 0
            if thinking.display == "omitted":
                self.unenforced["thinking.display"] = None
        if effort := body.output_config.effort:
            if self._translator.takes_effort(effort):
                fields["reasoning_effort"] = effort
            else:
                self.unenforced["output_config.effort"] = None
        return fields


def _blocks(content: Any, where: str) -> list[Any]:
    if not isinstance(content, str | list):
        raise RequestError(f"{where} must be text or a list of blocks", where.partition(".")[0])
    return [content] if isinstance(content, str) else content


def _type(block: Any) -> Any:
    return block.get("type") if isinstance(block, dict) else None


def _text(block: Any, where: str) -> str:
    """Of any block that holds nothing but text."""
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": "tool_reference", "tool_name": str(name)}:
            return name
        case (
            {"type": "document", "source": {"type": "text", "data": str(content)}}
            | {
                "type": "document",
                "source": {"type": "content", "content": str() | list() as content},
            }
            | {"type": "search_result", "content": list(content)}
        ):
            about = [block.get(key) for key in ("title", "source", "context")]
            texts = [_text(part, where) for part in _blocks(content, where)]
            return "\n".join([line for line in about if isinstance(line, str)] + texts)
    raise RequestError(
        f"{where} holds a block of the type {_type(block)!r:.40}, which lacks a field or is not "
        "supported there; Quire reads text, thinking, tool_use and tool_result",
        where.partition(".")[0],
    )


def _tool(tool: Json) -> Json:
    if (kind := tool.get("type")) not in (None, "custom"):
        raise RequestError(
            f"the tool {kind!r:.60} is one of Anthropic's own, which Quire can't run or describe; "
            "leave it out, or give it as a tool with an input_schema",
            "tools",
        )
    description = tool.get("description")
    if examples := tool.get("input_examples"):
        shown = json.dumps(examples, ensure_ascii=False)
        description = f"{description or ''}\nExamples of its input: {shown}".lstrip()
    return function_tool(tool | {"description": description}, "input_schema")


def _choice(choice: ToolChoice) -> Json:
    named = {"type": "function", "function": {"name": choice.name}}
    return {
        "tool_choice": _CHOICES.get(choice.type, named),
        "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
    }
