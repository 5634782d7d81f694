"""What passes between a front end (HTTP, `LLM`, the Ray client) and the driver."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from engine.errors import (
    AbortedError,
    CrashError,
    EngineError,
    GrammarError,
    IncompleteWeightsError,
    UnknownAdapterError,
    WeightsChangedError,
)
from engine.params import SamplingParams
from engine.protocol.adapters import NO_ADAPTER

DEFAULT_TENANT = "default"  # Whoever has the single API key, or needs none.
# One scored token. A row of scores is the actual token, then the k best in falling order.
SCORE = np.dtype([("token", np.int32), ("logprob", np.float32), ("rank", np.int32)])
# The errors that a delta can carry, by name.
ERRORS = {
    kind.__name__: kind
    for kind in (
        EngineError,
        GrammarError,
        CrashError,
        WeightsChangedError,
        IncompleteWeightsError,
        AbortedError,
        UnknownAdapterError,
    )
}


@dataclass(frozen=True)
class ThoughtBudget:
    """How long an output may think before `closing_ids` are forced on it."""

    tokens: int
    openings: tuple[str, ...]  # What begins thinking, or nothing if the prompt has begun it.
    closing: str
    closing_ids: tuple[int, ...]


@dataclass(frozen=True)
class Pooling:
    """Asks for the sum of a prompt's last hidden states. A reranker gives its logits instead."""

    start: int  # The first position in the sum.
    by_position: bool = False  # Each is multiplied by its position, counted from 1.


@dataclass(frozen=True, kw_only=True)
class Request:
    """One validated prompt. Only `Intake` makes these, so the driver checks nothing again."""

    id: str
    prompt: list[int]
    params: SamplingParams  # Its `structured_outputs` is None: see `grammar`.
    max_tokens: int  # Resolved against the context limit.
    seed: int
    stop_ids: frozenset[int]  # The user's, and the model's EOS ids unless `ignore_eos`.
    grammar: str | None = None  # In llguidance's form, and known to compile.
    thought_budget: ThoughtBudget | None = None  # Only with a grammar, whose cursor keeps it.
    kept_tokens: frozenset[int] = frozenset()  # Special tokens that are text all the same.
    opens_text: bool = False  # The output is a text of its own, and doesn't continue the prompt's.
    pooling: Pooling | None = None  # Only with one choice, and no output.
    stream: bool = False  # Without it, each choice sends one delta, at its end.
    priority: int = 0  # Lower runs first.
    tenant: str = DEFAULT_TENANT  # Tenants share the engine fairly, and never a cached page.
    call: str | None = None  # Requests that were sent together share it, and one fair share.
    label: str | None = None  # Its sender's id for it, by which it can be aborted.
    cache_salt: str | None = None
    outputs: dict[int, list[int]] | None = None  # If it resumes: see `after`.
    weights_version: int | None = None  # If it resumes: the only weights that may go on with it.
    adapter: str | None = None  # The name of a loaded LoRA adapter.
    adapter_digest: str | None = None  # If it resumes: the same for the adapter's weights.
    adapter_number: int = NO_ADAPTER  # The driver sets it.

    @property
    def call_name(self) -> str:
        """A request without a `call` is one by itself."""
        return self.id if self.call is None else self.call

    @property
    def choices(self) -> dict[int, list[int]]:
        """The choices to generate, each with the output that its caller has already."""
        if self.outputs is None:
            return {choice: [] for choice in range(self.params.n)}
        return self.outputs

    def after(self, deltas: Iterable["Delta"]) -> "Request | None":
        """What is left of it once its `deltas` have arrived, or None if it is complete.

        Any engine with the same weights answers that with the deltas that would have followed,
        and one with others answers with a `WeightsChangedError`.
        """
        outputs = {choice: list(tokens) for choice, tokens in self.choices.items()}
        version = self.weights_version
        digest = self.adapter_digest
        for delta in deltas:
            if delta.error is not None:
                break
            version = delta.weights_version
            digest = delta.adapter_digest
            outputs[delta.choice] += delta.token_ids
            if delta.finish_reason is not None:
                del outputs[delta.choice]
        rest = replace(self, outputs=outputs, weights_version=version, adapter_digest=digest)
        return rest if outputs else None


class Scores(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Log-probabilities of consecutive tokens, kept flat until the edge needs objects."""

    k: int
    data: bytes

    @property
    def table(self) -> np.ndarray:
        """[tokens, 1 + k] of `SCORE`. A value may be minus infinity, and is never NaN."""
        return np.frombuffer(self.data, SCORE).reshape(-1, 1 + self.k)


class Delta(msgspec.Struct, array_like=True, gc=False):
    """What one choice of a request has added since its last delta.

    The text may lag behind the tokens, while it waits for the rest of a character or for a possible
    stop string. A delta with `error` ends the whole request, and no other follows it.
    """

    request_id: str
    choice: int
    token_ids: list[int] = []
    text: str = ""
    finish_reason: str | None = None  # "stop", "length" or "abort".
    stop_reason: str | int | None = None
    scores: Scores | None = None  # One row for each of `token_ids`.
    prompt_scores: Scores | None = None  # Prompt tokens 1 onwards; on choice 0's first delta.
    cached_tokens: int = 0  # Prompt tokens that this choice found in the prefix cache.
    weights_version: int = 0
    first_token_time: float = 0.0  # By `time.monotonic`, which a node's processes share.
    error: str | None = None
    error_kind: str | None = None  # A key of `ERRORS`. Otherwise it is a plain `EngineError`.
    pooled: bytes | None = None  # Float64 values, for a request's `pooling`.
    # If it was kept through updates: a version, and how many of the leading tokens are from it.
    older_versions: list[tuple[int, int]] = []
    adapter_digest: str | None = None

    @classmethod
    def unstarted(cls, request: Request, weights_version: int) -> list["Delta"]:
        """The end of a request that is aborted before it has a new token."""
        k = request.params.logprobs
        empty = cls(request.id, 0, finish_reason="abort", weights_version=weights_version)
        empty.scores = None if k is None else Scores(k, b"")
        return [msgspec.structs.replace(empty, choice=choice) for choice in request.choices]

    @classmethod
    def failure(cls, request_id: str, error: EngineError) -> "Delta":
        return cls(request_id, 0, error=str(error), error_kind=type(error).__name__)

    @property
    def token_versions(self) -> list[int]:
        """The version of the weights that sampled each of `token_ids`."""
        older = [version for version, count in self.older_versions for _ in range(count)]
        return older + [self.weights_version] * (len(self.token_ids) - len(older))

    def raise_error(self) -> None:
        if self.error is not None:
            raise ERRORS.get(self.error_kind or "", EngineError)(self.error)


class Limits(msgspec.Struct, frozen=True, tag=True):
    """What an engine turned out to have room for."""

    max_num_seqs: int
    longest_sequence: int  # In tokens: `max_model_len`, or less if that is all the pool holds.


class Stats(msgspec.Struct, frozen=True, kw_only=True):
    """The driver's load now, and its counters since it started."""

    running: int = 0  # Sequences.
    waiting: int = 0
    waiting_tokens: int = 0
    spared_tokens: int = 0  # About how much of their KV sliding windows will free.
    pages: int = 0  # In blocks: `block_size` tokens of every layer.
    free_pages: int = 0  # Cached pages that no sequence holds count as free.
    host_pages: int = 0  # Of the prefix cache's host tier, in blocks.
    host_used_pages: int = 0
    steps: int = 0
    prompt_tokens: int = 0  # Once for each request, whatever its n.
    cached_tokens: int = 0  # Those of `prompt_tokens` that were found in the cache.
    host_cached_tokens: int = 0  # Loaded from the host tier, also after a preemption.
    computed_tokens: int = 0  # Everything that went through the model.
    generated_tokens: int = 0
    forced_tokens: int = 0  # Generated tokens that a grammar left no choice for.
    jumped_tokens: int = 0  # Forced tokens that took no step of their own.
    drafts: int = 0
    draft_tokens: int = 0  # Guesses that were checked.
    accepted_tokens: int = 0  # Those of them that saved a step.
    preemptions: int = 0
    worker_restarts: int = 0
    weights_version: int = 0
    weights_owed: int = 0  # Those that an update must replace before any request can run.
