"""Speculative decoding: vLLM's `speculative_config`, and the description of what drafts."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from engine.config import EngineConfig
from engine.errors import StartupError
from engine.protocol.spec import ModelSpec

LONGEST_DRAFT = 8
DraftLength = Annotated[int, Meta(ge=1, le=LONGEST_DRAFT)]
Positive = Annotated[int, Meta(ge=1)]
METHODS = ("mtp", "eagle3", "draft_model", "ngram")


class Speculation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    method: str | None = None  # One of `METHODS`. None leaves it to the config of `model`.
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: DraftLength = 3
    # From and to how many sequences, and their drafts' length. Then nothing is measured.
    num_speculative_tokens_per_batch_size: list[tuple[Positive, Positive, int]] | None = None
    prompt_lookup_max: Positive = 6
    prompt_lookup_min: Positive | None = None
    draft_tensor_parallel_size: Positive | None = None
    rejection_sample_method: Literal["standard"] = "standard"

    @classmethod
    def of(cls, config: EngineConfig) -> Self | None:
        given = config.speculative_config
        if given is None:
            return (
                cls("ngram", num_speculative_tokens=LONGEST_DRAFT) if config.prompt_lookup else None
            )
        if config.prompt_lookup:
            raise StartupError("set speculative_config or prompt_lookup, not both")
        try:
            values = _respelled(given)
            speculation = msgspec.convert(values, cls)
            speculation._check(values, config)
        except ValueError as error:
            raise StartupError(f"speculative_config: {error!s:.300}") from None
        return speculation

    @property
    def match_lengths(self) -> list[int]:
        """Of prompt lookup, longest first."""
        longest = self.prompt_lookup_max
        return list(dict.fromkeys([longest, self.prompt_lookup_min or min(3, longest)]))

    def fixed_length(self, sequences: int) -> int | None:
        """The drafts' length, if a schedule sets it. A range holds until the next one begins."""
        if (schedule := self.num_speculative_tokens_per_batch_size) is None:
            return None
        _, _, length = max(each for each in schedule if each[0] <= sequences)
        return length

    def _check(self, given: Collection[str], config: EngineConfig) -> None:
        method = self.method
        if method not in METHODS and (method or not self.model):
            raise ValueError(f"method must be one of {', '.join(METHODS)}; got {method!r:.40}")
        if method in ("eagle3", "draft_model") and not self.model:
            raise ValueError(f"method {method!r} needs a model")
        if self.draft_tensor_parallel_size not in (None, config.tensor_parallel_size):
            raise ValueError("draft_tensor_parallel_size must equal tensor_parallel_size")
        if self.match_lengths[-1] > self.prompt_lookup_max:
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")
        unused = ["prompt_lookup_max", "prompt_lookup_min"]
        if method == "ngram":
            unused = ["model", "revision", "num_speculative_tokens_per_batch_size"]
        for key in unused:
            if key in given:
                raise ValueError(f"{key} has no use with method {method!r}")
        if (schedule := self.num_speculative_tokens_per_batch_size) is not None:
            _check_schedule(sorted(schedule), self.num_speculative_tokens)


def _check_schedule(ranges: list[tuple[int, int, int]], longest: int) -> None:
    name = "num_speculative_tokens_per_batch_size"
    if not all(first <= last and 0 <= length <= longest for first, last, length in ranges):
        raise ValueError(
            f"{name} lists [first, last, length], with lengths from 0 to num_speculative_tokens"
        )
    if not ranges or ranges[0][0] != 1:
        raise ValueError(f"{name} needs a range that begins at 1")
    if any(first <= last for (_, last, _), (first, _, _) in pairwise(ranges)):
        raise ValueError(f"{name} has ranges that overlap")


def _respelled(given: dict[str, Any]) -> dict[str, Any]:
    """vLLM has a name for each family's MTP, and takes "ngram" as a model too."""
    values = {key: value for key, value in given.items() if value is not None}
    if str(values.get("method")).endswith("_mtp"):
        values["method"] = "mtp"
    if values.get("model") in ("ngram", "[ngram]"):
        del values["model"]
        values.setdefault("method", "ngram")
    return values


@dataclass(frozen=True, kw_only=True)
class MtpSpec:
    """A checkpoint's own head for multi-token prediction (MTP). Its fields are names."""

    prefix: str  # Of all its tensors.
    embedding_norm: str
    hidden_norm: str
    join: str
    first_layer: int = 0


@dataclass(frozen=True, kw_only=True)
class EagleSpec:
    """An EAGLE-3 head. It reads what goes into several of the model's layers."""

    taps: tuple[int, ...]
    vocab_size: int  # It scores only so many of the model's tokens.
    has_embedding: bool = False
    norms_taps_together: bool = False
    norms_each_tap: bool = False
    norms_before_residual: bool = False
    carries_normed: bool = False


@dataclass(frozen=True, kw_only=True)
class DraftSpec:
    """What drafts in the worker: a head on the model's hidden states, or a smaller model."""

    spec: ModelSpec
    head: MtpSpec | EagleSpec | None
    model: str  # Where its weights are.
    revision: str | None

    @property
    def lead(self) -> int:
        """A head's cache entry at a position is made from the token after it."""
        return int(self.head is not None)
