"""What a request asks for: sampling settings and output constraints, checked on construction."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

from engine.errors import RequestError

MAX_CHOICES = 4096
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
MAX_STOP_IDS = 256
MAX_LOGIT_BIAS = 2048

LogitsProcessor = Callable[[list[int], Any], Any]


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """One constraint on the output. It holds no state, so any number of requests may share it."""

    json: Any = None  # A schema as a dict or text, a Pydantic model, or outlines' JsonSchema.
    regex: Any = None  # A pattern, or an outlines term.
    choice: Any = None  # A list of strings, or outlines' Choice.
    grammar: Any = None  # A Lark grammar, or outlines' CFG.
    json_object: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        kinds = [self.json, self.regex, self.choice, self.grammar, self.json_object or None]
        if sum(kind is not None for kind in kinds) != 1:
            raise RequestError(
                "structured_outputs takes exactly one of json, regex, choice, grammar and "
                "json_object",
                "structured_outputs",
            )


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop. Names and defaults follow vLLM's."""

    n: int = 1
    max_tokens: int | None = 16  # None runs to the context limit.
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 keep every token.
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    truncate_prompt_tokens: int | None = None  # Keep the last so many; -1 keeps what fits.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: Literal["raw", "processed"] = "raw"
    structured_outputs: Any = None  # StructuredOutputsParams, a Pydantic model or an outlines type.
    logits_processors: Sequence[LogitsProcessor] | None = None

    def __post_init__(self) -> None:
        _check("n", self.n, Integral, 1, MAX_CHOICES)
        _check("min_tokens", self.min_tokens, Integral, 0)
        _check("temperature", self.temperature, Real, 0, 1e6)
        _check("top_p", self.top_p, Real, 0, 1, above=True)
        _check("top_k", self.top_k, Integral, -1)
        _check("min_p", self.min_p, Real, 0, 1)
        _check("presence_penalty", self.presence_penalty, Real, -2, 2)
        _check("frequency_penalty", self.frequency_penalty, Real, -2, 2)
        _check("repetition_penalty", self.repetition_penalty, Real, 1e-6, 1e6)
        for name in ("max_tokens", "logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                _check(name, getattr(self, name), Integral, 0)
        if self.seed is not None:
            _check("seed", self.seed, Integral, -(2**63), 2**64 - 1)
        if self.truncate_prompt_tokens not in (None, -1):
            _check("truncate_prompt_tokens", self.truncate_prompt_tokens, Integral, 1)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens {self.min_tokens} is more than max_tokens {self.max_tokens}",
                "min_tokens",
            )
        if self.logprobs_mode not in ("raw", "processed"):
            raise RequestError("logprobs_mode must be 'raw' or 'processed'", "logprobs_mode")
        self._check_stops()
        _check_count("logit_bias", self.logit_bias, MAX_LOGIT_BIAS)
        for token, bias in (self.logit_bias or {}).items():
            _check("logit_bias", token, Integral, 0)
            _check("logit_bias", bias, Real, -100, 100)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        """`stop`, whichever way it was given."""
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    def _check_stops(self) -> None:
        _check_count("stop", self.stop_strings, MAX_STOP_STRINGS)
        for text in self.stop_strings:
            if not isinstance(text, str) or not 0 < len(text) <= MAX_STOP_LENGTH:
                raise RequestError(
                    f"each stop must be a string of 1 to {MAX_STOP_LENGTH} characters", "stop"
                )
        if self.stop_strings and not self.detokenize:
            raise RequestError("stop strings need detokenize=True", "stop")
        _check_count("stop_token_ids", self.stop_token_ids, MAX_STOP_IDS)
        for token in self.stop_token_ids or ():
            _check("stop_token_ids", token, Integral, 0)


def _check(
    name: str, value: Any, kind: type, low: float, high: float = math.inf, *, above: bool = False
) -> None:
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if is_number and (low < value if above else low <= value) and value <= high:
        return
    wanted = "a whole number" if kind is Integral else "a number"
    bounds = f"above {low}" if above else f"at least {low}"
    if high < math.inf:
        bounds += f" and at most {high}"
    raise RequestError(f"{name} must be {wanted}, {bounds}; got {value!r:.40}", name)


def _check_count(name: str, items: Any, most: int) -> None:
    if items is not None and len(items) > most:
        raise RequestError(f"{name} has {len(items)} entries; the limit is {most}", name)
