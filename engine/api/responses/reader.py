"""Reads a body of the Responses protocol as a `Chat`."""

from typing import Any

from engine.api.conversation import Transcript, chat_of, schema_format
from engine.api.openai.schemas import Chat
from engine.api.openai.translator import Translator
from engine.api.reply import Json
from engine.api.responses.schemas import InputTokens, item_type
from engine.api.responses.thoughts import unpacked
from engine.api.responses.tools import Toolbox, flat_name
from engine.errors import RequestError

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text")
_RESULTS = ("function_call_output", "custom_tool_call_output")


class ResponseReader:
    def __init__(self, body: InputTokens, translator: Translator) -> None:
        self.unenforced: dict[str, None] = {}  # In order, and each once.
        self.toolbox = Toolbox(body.tools)
        self._body = body
        self._translator = translator
        self._transcript = Transcript()

    def chat(self, **more: Any) -> Chat:
        body = self._body
        fields = self.toolbox.chat_fields(body.tool_choice)
        fields["messages"] = self._messages()
        fields["parallel_tool_calls"] = body.parallel_tool_calls
        fields["chat_template_kwargs"] = body.chat_template_kwargs
        form = body.text.format
        if form.type != "text":
            fields["response_format"] = schema_format(form.definition)
        effort = body.reasoning.effort
        if effort and self._translator.takes_effort(effort):
            fields["reasoning_effort"] = effort
        wishes = {
            "reasoning.effort": effort and "reasoning_effort" not in fields,
            "reasoning.summary": body.reasoning.summary not in (None, "auto"),
            "text.verbosity": body.text.verbosity not in (None, "medium"),
            "context_management": body.context_management,
        }
        self.unenforced |= dict.fromkeys(name for name, is_unmet in wishes.items() if is_unmet)
        return chat_of(body, fields | more)

    def _messages(self) -> list[Json]:
        body = self._body
        if body.instructions:
            self._transcript.say("system", body.instructions)
        if isinstance(body.input, str):
            self._transcript.say("user", body.input)
        else:
            for item in body.input:
                self._add(item)
        if not (messages := self._transcript.messages()):
            raise RequestError("input must be text, or a list of at least one item", "input")
        return messages

    def _add(self, item: Json) -> None:
        transcript = self._transcript
        kind = item_type(item.get("type"), item.get("role"))
        match kind, item:
            case "message", {"tool_calls": [_, *_]}:
                message = "a message can't hold tool_calls here; send each as a function_call item"
                raise RequestError(message, "input")
            case "message", {"role": str(role), "content": content}:
                transcript.say(role, _text(content))
            case "reasoning", _:
                self._add_thought(item)
            case "function_call", {"call_id": str(id), "name": str(), "arguments": str(text)}:
                transcript.call(id, flat_name(item), text)
            case "custom_tool_call", {"call_id": str(id), "name": str(), "input": str(text)}:
                transcript.call(id, flat_name(item), text, custom=True)
            case _, {"call_id": str(id), "output": output} if kind in _RESULTS:
                transcript.result(id, _text(output))
            case "item_reference", {"id": str(id)}:  # The store has replaced those that it holds.
                raise RequestError(f"the item {id!r:.80} is not in the store", "input")
            case _:
                raise RequestError(
                    f"input holds an item of the type {kind!r:.60}, which lacks a field or is not "
                    "supported; Quire reads messages, reasoning, and the calls and outputs of "
                    "functions and custom tools",
                    "input",
                )

    def _add_thought(self, item: Json) -> None:
        sealed = item.get("encrypted_content")
        text = _text(item.get("content") or "") or unpacked(sealed)
        if sealed and text is None:
            self.unenforced["encrypted_content"] = None
        if text := text or _text(item.get("summary") or ""):
            self._transcript.think(text)


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content if isinstance(content, list) else [None]:
        match part:
            case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case _:
                kind = part.get("type") if isinstance(part, dict) else None
                found = f"; got a part of type {kind!r:.40}" if kind else ""
                raise RequestError(f"content must be text or a list of text parts{found}", "input")
    return "\n".join(texts)
