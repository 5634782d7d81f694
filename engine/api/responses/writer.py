"""Writes a reply as a response, whole or as its stream's events."""

from functools import cached_property

import msgspec

from engine.api.blocks import CUT_SHORT, Block, BlockReply
from engine.api.conversation import Turn
from engine.api.reply import Json, encode
from engine.api.responses import ids
from engine.api.responses.schemas import Responses
from engine.api.responses.thoughts import packed
from engine.api.responses.tools import Toolbox

# For each type of item: its id's prefix, the name of its events, and the field of its whole text.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponseReply(BlockReply):
    def __init__(self, turn: Turn, body: Responses, toolbox: Toolbox, *, is_stored: bool) -> None:
        self._echo = _echo(turn, body) | {"store": msgspec.Raw(encode(is_stored))}
        super().__init__(turn, echo_bytes=sum(map(len, self._echo.values())))
        self._toolbox = toolbox
        self._previous = body.previous_response_id
        self._packs_thoughts = "reasoning.encrypted_content" in body.include

    @cached_property
    def _id(self) -> str:
        return ids.response_id(self.key, self._previous)

    def _announce(self, name: str, /, **fields: object) -> None:
        self._send(f"response.{name}", sequence_number=self.sent_events, **fields)

    def _begin(self) -> None:
        self._announce("created", response=self._whole())
        self._announce("in_progress", response=self._whole())

    def _opened(self, block: Block) -> None:
        item = self._item(block) | {"status": "in_progress"}
        if block.call:
            self._announce("output_item.added", output_index=block.index, item=item)
            return
        self._announce("output_item.added", output_index=block.index, item=item | {"content": []})
        self._announce("content_part.added", **self._place(block), part=_part(block))

    def _grown(self, block: Block, text: str, scores: list[msgspec.Raw]) -> None:
        _, name, _ = _ITEMS[_type(block)]
        more = {"logprobs": scores} if block.kind == "text" else {}
        self._announce(f"{name}.delta", **self._place(block), delta=text, **more)

    def _closed(self, block: Block) -> None:
        _, name, key = _ITEMS[_type(block)]
        fields = self._place(block) | {key: block.text}
        if block.call:
            fields["name"] = self._toolbox.public_name(block.call.name)["name"]
        elif block.kind == "text":
            fields["logprobs"] = block.scores
        self._announce(f"{name}.done", **fields)
        if not block.call:
            self._announce("content_part.done", **self._place(block), part=_part(block))
        self._announce("output_item.done", output_index=block.index, item=self._item(block))

    def _end(self) -> None:
        self._announce(self._status(), response=self._whole())

    def _status(self) -> str:
        if self.finish_reason is None:
            return "in_progress"
        return "incomplete" if self.finish_reason in CUT_SHORT else "completed"

    def _whole(self) -> Json:
        status = self._status()
        return {
            "id": self._id,
            "object": "response",
            "created_at": self.created,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if self.finish_reason == "length"
            else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": self._usage() if self.finish_reason else None,
            **self._echo,
        }

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.thinking_tokens},
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }

    def _item_id(self, block: Block) -> str:
        prefix, _, _ = _ITEMS[_type(block)]
        return ids.item_id(prefix, self._id, block.index)

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.call else place | {"content_index": 0}

    def _item(self, block: Block) -> Json:
        kind = _type(block)
        status = "incomplete" if block.is_cut else "completed"
        item: Json = {"id": self._item_id(block), "type": kind, "status": status}
        if call := block.call:
            _, _, key = _ITEMS[kind]
            return (
                item | self._toolbox.public_name(call.name) | {"call_id": call.id, key: block.text}
            )
        item["content"] = [_part(block)]
        if block.kind == "text":
            return item | {"role": "assistant"}
        if self._packs_thoughts and block.parts:
            item["encrypted_content"] = packed(block.text)
        return item | {"summary": []}


def _type(block: Block) -> str:
    if block.call:
        return "custom_tool_call" if block.call.custom else "function_call"
    return "reasoning" if block.kind == "thought" else "message"


def _part(block: Block) -> Json:
    if block.kind == "thought":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": block.scores}


def _echo(turn: Turn, body: Responses) -> dict[str, msgspec.Raw]:
    """The settings that a response repeats. As JSON, they are far smaller than their objects."""
    as_given = (
        "instructions", "max_output_tokens", "metadata", "previous_response_id", "tool_choice",
        "tools", "top_logprobs", "truncation",
    )  # fmt: skip
    fields = {name: getattr(body, name) for name in as_given} | {
        "model": turn.model,
        "background": False,
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "temperature": turn.request.params.temperature,
        "top_p": turn.request.params.top_p,
        "text": body.text.model_dump(by_alias=True, exclude_none=True),
        "reasoning": body.reasoning.model_dump(),
    }
    return {name: msgspec.Raw(encode(value)) for name, value in fields.items()}
