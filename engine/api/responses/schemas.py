"""The bodies of /v1/responses and its count of tokens. The reader checks their items and tools."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from engine.api.openai.schemas import (
    HARMLESS,
    Fields,
    Int32,
    Items,
    Object,
    Sampling,
    StreamOptions,
    unsupported_beside_chat,
)
from engine.errors import RequestError

CREATE = "/v1/responses"
INPUT_TOKENS = "/v1/responses/input_tokens"

_Key = Annotated[str, Field(max_length=64)]
_Value = Annotated[str, Field(max_length=512)]


def item_type(given: Any, role: Any) -> Any:
    """Messages and references may leave theirs out."""
    return given or ("item_reference" if role is None else "message")


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # The schema is enforced either way.
    definition: Object | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        """Chat keeps its schema one level down, where it would not be enforced."""
        has_schema = self.definition is not None
        if (self.type, has_schema) in (("json_schema", False), ("text", True)):
            message = "the type 'json_schema' and text.format.schema go together; send both"
            raise RequestError(message, "text.format")
        return self


class TextConfig(Fields):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None


class Reasoning(Fields):
    effort: str | None = Field(default=None, max_length=64)
    summary: Literal["auto", "concise", "detailed"] | None = None


class InputTokens(Sampling):
    # `max_tool_calls` counts only calls of hosted tools.
    harmless: ClassVar = HARMLESS | {"client_metadata", "max_tool_calls", "storage_routing"}
    unsupported: ClassVar = unsupported_beside_chat(background=(False,), conversation=(), prompt=())

    input: str | Items[Object] = Field([], description="text or a list of items")
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Items[Object] = Field([])
    tool_choice: Literal["none", "auto", "required"] | Object = Field(
        "auto", description="'none', 'auto', 'required' or an object that names tools"
    )
    parallel_tool_calls: bool | None = None  # The default depends on the chat template.
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: Items[Object] | None = None
    chat_template_kwargs: Object | None = None


class Responses(InputTokens):
    max_output_tokens: Int32 | None = Field(None, ge=1)
    thinking_token_budget: Int32 | None = None
    top_logprobs: Int32 = Field(0, ge=0)
    include: Items[str] = Field([])
    store: bool = True
    metadata: dict[_Key, _Value] = Field({}, max_length=16)
    stream_options: StreamOptions | None = None

    @property
    def needs_grammar(self) -> bool:
        has_budget = self.thinking_token_budget is not None
        return bool(self.tools) or has_budget or self.text.format.type != "text"
