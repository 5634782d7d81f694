"""The bodies of /v1/messages and its count of tokens. The reader checks their blocks."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from engine.api.openai.schemas import (
    HARMLESS,
    Fields,
    Int32,
    Items,
    Object,
    Sampling,
    unsupported_beside_chat,
)
from engine.errors import RequestError

# A system block for Anthropic's accounts. It differs in each request, so no prefix would be found.
BILLING_MARK = "x-anthropic-billing-header:"


class InputMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: Any


class ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Int32 | None = Field(None, ge=0)
    display: str | None = None

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        if self.type == "enabled" and self.budget_tokens is None:
            raise RequestError("thinking of the type 'enabled' needs budget_tokens", "thinking")
        return self


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputFormat(Fields):
    type: Literal["json_schema"]
    definition: Object = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = Field(default=None, max_length=64)
    format: OutputFormat | None = None


class CountTokens(Sampling):
    """Clients count the very body that they will send, so it takes every field."""

    harmless: ClassVar = HARMLESS | {"cache_control", "diagnostics", "inference_geo", "speed"}
    unsupported: ClassVar = unsupported_beside_chat(
        compaction=(), container=(), mcp_servers=([],), resumption=()
    )

    messages: Items[InputMessage] = Field(min_length=1)
    system: str | Items[Object] | None = Field(None, description="text or a list of text blocks")
    max_tokens: Int32 | None = None
    stop_sequences: Items[str] = Field([])
    tools: Items[Object] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # Where the format stood while it was in beta.
    thread: Object | None = None
    context_management: Object | None = None
    chat_template_kwargs: Object | None = None


class Messages(CountTokens):
    max_tokens: Int32 = Field(ge=0)

    @property
    def needs_grammar(self) -> bool:
        return bool(self.tools or self.thinking or self.output_format or self.output_config.format)
