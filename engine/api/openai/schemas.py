"""The bodies that clients send: OpenAI's fields, and vLLM's where OpenAI has none.

Types are checked here. Ranges are checked by `SamplingParams`, which the Python API shares.
"""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from engine.api.limits import MAX_FIELDS, MAX_MESSAGES, MAX_PROMPTS, check_limit
from engine.errors import RequestError
from engine.grammar.limits import MAX_TOOLS
from engine.params import (
    MAX_LOGIT_BIAS,
    MAX_STOP_IDS,
    MAX_STOP_STRINGS,
    LogprobsMode,
    StructuredOutputsParams,
)

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # A million bad items make one error.
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
Object = dict[str, Any]

# Known fields that leave the output as it is.
HARMLESS = frozenset({
    "guided_decoding_backend", "metadata", "prediction", "prompt_cache_key",
    "prompt_cache_options", "prompt_cache_retention", "safety_identifier", "service_tier",
    "spaces_between_special_tokens", "store", "user",
})  # fmt: skip
# Known fields that would change the output, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (), "audio": (), "bad_words": ([],), "chat_template": (), "ebnf": (),
    "function_call": ("none",), "functions": ([],), "grammar": (), "include_reasoning": (True,),
    "json_schema": (), "length_penalty": (1,), "logits_processors": ([],), "lora_path": (),
    "lora_request": (), "mirostat": (0,), "modalities": (["text"],), "moderation": (),
    "prompt_embeds": (), "regex": (), "repeat_penalty": (1,), "structural_tag": (),
    "suffix": ("",), "thinking_token_budget": (), "top_a": (0,), "typical_p": (1,),
    "tools": ([],), "top_logprobs": (0,),  # Chat declares these two, so only others refuse them.
    "use_beam_search": (False,), "verbosity": ("medium",), "web_search_options": (),
}  # fmt: skip
_MOST_ENTRIES = {
    "logit_bias": MAX_LOGIT_BIAS,
    "messages": MAX_MESSAGES,
    "stop": MAX_STOP_STRINGS,
    "stop_sequences": MAX_STOP_STRINGS,
    "stop_token_ids": MAX_STOP_IDS,
    "tools": MAX_TOOLS,
}


def _allow_null(schema: Object) -> None:
    for name, field in schema["properties"].items():
        if name not in schema.get("required", ()) and "type" in field:
            schema["properties"][name] = {"anyOf": [field, {"type": "null"}]}


class Fields(BaseModel):
    """An object in a body. `null` means the default, and a value is never read as another type."""

    model_config = ConfigDict(strict=True, extra="allow", json_schema_extra=_allow_null)
    harmless: ClassVar[frozenset[str]] = HARMLESS

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        check_limit(None, "fields in one object", len(fields), MAX_FIELDS)
        # JSON has one kind of number, so 5.0 is a whole one.
        return {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in fields.items()
            if value is not None
        }

    def unknown_fields(self) -> list[str]:
        names = [name for name in self.model_extra or () if name not in self.harmless]
        for outer, value in self.__dict__.items():
            if isinstance(value, Fields):
                names += [f"{outer}.{name}" for name in value.unknown_fields()]
        return names


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class JsonSchemaFormat(Fields):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # The schema is enforced either way.
    definition: Object | None = Field(None, alias="schema")  # Without one, any object will do.


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None

    @model_validator(mode="after")
    def _refuse_bare_schema(self) -> Self:
        """Other servers enforce a schema in this place, so ignoring it would mislead."""
        if "schema" in (self.model_extra or ()):
            raise RequestError(
                "response_format.schema is not supported; send the type 'json_schema', "
                "with the schema in json_schema.schema",
                "response_format",
            )
        return self


class StructuredOutputs(Fields):
    model_config = ConfigDict(extra="forbid")

    definition: Object | str | bool | None = Field(None, alias="json")
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    json_object: bool = False
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: Literal[False] = False
    disable_fallback: bool = False  # There is one back end, so none to fall back to.


class Body(Fields):
    """A whole request."""

    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = UNSUPPORTED

    model: str | None = None

    def unknown_fields(self) -> list[str]:
        return [name for name in super().unknown_fields() if name not in self.unsupported]

    @property
    def needs_grammar(self) -> bool:
        """Whether translating it may compile one, which can take seconds."""
        return False

    @model_validator(mode="before")
    @classmethod
    def _count_entries(cls, fields: Object) -> Object:
        """Pydantic would check every entry before it counts them, and holds the GIL meanwhile."""
        for name, most in _MOST_ENTRIES.items():
            if isinstance(entries := fields.get(name), list | dict):
                check_limit(name, f"entries in {name}", len(entries), most)
        prompts = fields.get("prompt")
        if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int):
            check_limit("prompt", "prompts", len(prompts), MAX_PROMPTS)
        return fields

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in self.unsupported and value not in self.unsupported[name]:
                raise RequestError(f"{name} is not supported here; leave it out", name)
        return self


class Sampling(Body):
    """What every protocol takes for a request that generates."""

    min_tokens: Int32 | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int32 | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[TokenKey, float] | None = Field(
        None, description="an object that maps token ids to numbers"
    )
    seed: int | None = None
    stop: str | Items[str] | None = Field(None, description="a string or a list of strings")
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    priority: Int32 = 0
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)


class Generation(Sampling):
    """What completions and chat have in common."""

    n: int = 1
    best_of: int | None = None
    max_tokens: Int32 | None = None
    max_completion_tokens: Int32 | None = None
    truncate_prompt_tokens: Int32 | None = None
    truncation_side: Literal["left", "right"] | None = None
    echo: bool = False
    prompt_logprobs: Int32 | None = Field(None, ge=0)
    logprobs_mode: LogprobsMode | None = None
    return_tokens_as_token_ids: bool = False
    return_token_ids: bool = False
    stream_options: StreamOptions | None = None
    request_id: str | None = Field(None, max_length=256)
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Object | str | bool | None = Field(None, description="a JSON schema")
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    @property
    def needs_grammar(self) -> bool:
        return bool(self.constraint_fields)

    @property
    def constraint_fields(self) -> list[str]:
        """The fields that constrain the output."""
        names = ["structured_outputs", "guided_json", "guided_regex", "guided_choice"]
        given = [name for name in (*names, "guided_grammar") if name in self.model_fields_set]
        if self.response_format and self.response_format.type != "text":
            given.append("response_format")
        return given

    def constraint(self) -> StructuredOutputsParams | None:
        """The one constraint on the output, whichever field brought it."""
        given = self.constraint_fields
        if len(given) > 1:
            raise RequestError(f"{' and '.join(given)} can't be combined; send one", given[0])
        if not given:
            if self.guided_whitespace_pattern is not None:
                name = "guided_whitespace_pattern"
                raise RequestError(f"{name} needs a JSON constraint to apply to", name)
            return None
        options: Object = {"whitespace_pattern": self.guided_whitespace_pattern}
        value = getattr(self, given[0])
        if isinstance(value, StructuredOutputs):
            named = {"regex", "choice", "grammar", "json_object", "whitespace_pattern"}
            options |= value.model_dump(include=named, exclude_none=True)
            options["json"] = value.definition
            if value.disable_any_whitespace:
                options["whitespace_pattern"] = ""
        elif not isinstance(value, ResponseFormat):
            options[given[0].removeprefix("guided_")] = value
        elif (value.type == "json_schema") != (value.json_schema is not None):
            raise RequestError(
                "response_format needs json_schema with the type 'json_schema', and only then",
                "response_format",
            )
        elif value.json_schema and value.json_schema.definition is not None:
            options["json"] = value.json_schema.definition
        else:
            options["json_object"] = True
        return StructuredOutputsParams(**options)


class Completion(Generation):
    prompt: str | Items[int] | Items[str] | Items[Items[int]] = Field(
        description="a string, a list of token ids, or a list of either", union_mode="left_to_right"
    )
    logprobs: Int32 | None = Field(None, ge=0)
    add_special_tokens: bool = True


class Message(Fields):
    role: str = Field(min_length=1, max_length=64)  # Some templates have roles of their own.
    content: Any = None  # The chat renderer checks its parts.
    tool_calls: Items[Object] | None = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise RequestError(f"a {self.role!a} message needs content", "messages")
        for name in ("audio", "function_call"):
            if name in (self.model_extra or ()):
                raise RequestError(f"{name} in a message is not supported", "messages")
        return self


class Conversation(Body):
    """What a chat template is given."""

    messages: Items[Message]
    tools: Items[Object] | None = None
    tool_choice: Literal["none", "auto", "required"] | Object | None = Field(
        None, description="'none', 'auto', 'required' or an object that names a function"
    )
    add_generation_prompt: bool | None = None  # True unless continue_final_message is.
    continue_final_message: bool = False
    chat_template_kwargs: Object | None = None
    documents: Items[Object] | None = None
    reasoning_effort: str | None = None
    add_special_tokens: bool | None = None  # A template writes its own, so only if asked.


class Chat(Generation, Conversation):
    logprobs: bool = False
    top_logprobs: Int32 = Field(0, ge=0)
    thinking_token_budget: Int32 | None = None
    parallel_tool_calls: bool | None = None  # The default depends on the chat template.

    @property
    def needs_grammar(self) -> bool:
        return bool(self.constraint_fields or self.tools) or self.thinking_token_budget is not None


class Tokenize(Conversation):
    prompt: str | None = None
    messages: Items[Message] = Field([])
    return_token_strs: bool = False


class Detokenize(Body):
    tokens: Items[Annotated[int, Field(ge=0, lt=2**31)]]
    skip_special_tokens: bool = False


def unsupported_beside_chat(**own: tuple[Any, ...]) -> dict[str, tuple[Any, ...]]:
    """For another protocol's body, where a field of chat's must not pass for an unknown one."""
    chats = {name: (field.default,) for name, field in Chat.model_fields.items()}
    return UNSUPPORTED | chats | own
