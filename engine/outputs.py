"""The results of `LLM` and the Ray client, under vLLM's names."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import msgspec

Pooled = TypeVar("Pooled", "EmbeddingOutput", "ScoringOutput")


class Logprob(msgspec.Struct, gc=False):
    """One token's score. `rank` counts the tokens at least as likely, so the best has rank 1."""

    logprob: float
    rank: int
    decoded_token: str | None = None


@dataclass
class ToolCall:
    """A call that a chat reply makes."""

    id: str
    name: str
    arguments: str  # JSON text, or a custom tool's input.
    custom: bool = False

    def as_openai(self) -> dict[str, Any]:
        """An entry of a message's `tool_calls`."""
        kind, key = ("custom", "input") if self.custom else ("function", "arguments")
        return {"id": self.id, "type": kind, kind: {"name": self.name, key: self.arguments}}


@dataclass
class CompletionOutput:
    """One of a request's `n` choices."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None  # "stop", "length" or "abort"; None while it runs.
    stop_reason: str | int | None = None  # The user's stop string or id that ended it.
    # From `chat` alone: the parts of `text`.
    reasoning: str | None = None
    content: str | None = None
    tool_calls: list[ToolCall] | None = None
    token_versions: list[int] = field(default_factory=list)  # Of the weights, for each token.


@dataclass
class RequestOutput:
    """The answer to one prompt."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    finished: bool = True
    num_cached_tokens: int = 0
    weights_version: int = 0


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[Pooled]):
    """The embedding of one prompt, or the score of one pair."""

    request_id: str
    outputs: Pooled
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    weights_version: int = 0
    finished: bool = True
