"""What a request asks for: sampling settings and output constraints, checked on construction."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal, get_args

from engine.errors import RequestError

MAX_CHOICES = 4096
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
MAX_STOP_IDS = 256
MAX_LOGIT_BIAS = 2048

LogitsProcessor = Callable[[list[int], Any], Any]
LogprobsMode = Literal["raw", "processed", "raw_logprobs", "processed_logprobs"]


class UnsetMode(str):
    """Reads as "raw", and gives way to the engine's own `logprobs_mode`."""


UNSET_MODE = UnsetMode("raw")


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
    truncate_prompt_tokens: int | None = None  # Keep so many; -1 keeps what fits.
    truncation_side: Literal["left", "right"] | None = None  # The end that goes; None is left.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: LogprobsMode | UnsetMode = UNSET_MODE
    structured_outputs: Any = None  # StructuredOutputsParams, a Pydantic model or an outlines type.
    thinking_token_budget: int | None = None  # Thinking is closed after so many tokens.
    logits_processors: Sequence[LogitsProcessor] | None = None

    def __post_init__(self) -> None:
        """Also makes each value a plain copy, so no numpy number or shared list gets further."""
        settle = partial(object.__setattr__, self)
        for name, bounds in _BOUNDS.items():
            if getattr(self, name) is not None or name not in _OPTIONAL:
                settle(name, _number(name, getattr(self, name), *bounds))
        for name in (
            "ignore_eos",
            "include_stop_str_in_output",
            "skip_special_tokens",
            "detokenize",
        ):
            settle(name, bool(getattr(self, name)))
        settle("thinking_token_budget", check_thinking_budget(self.thinking_token_budget))
        if self.stop is not None:
            settle("stop", _items("stop", [self.stop] if isinstance(self.stop, str) else self.stop))
        if self.stop_token_ids is not None:
            ids = _items("stop_token_ids", self.stop_token_ids, MAX_STOP_IDS)
            settle("stop_token_ids", tuple(_number("stop_token_ids", i, int, 0) for i in ids))
        if self.logit_bias is not None:
            settle("logit_bias", _biases(self.logit_bias))
        if self.logits_processors is not None:
            settle("logits_processors", _items("logits_processors", self.logits_processors))
        self._check_combinations()
        if self.logprobs_mode.endswith("_logprobs"):  # vLLM's spelling.
            settle("logprobs_mode", self.logprobs_mode.removesuffix("_logprobs"))

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(self.stop or ())

    def _check_combinations(self) -> None:
        if self.top_p == 0:
            raise RequestError(
                "top_p must be above 0; for the best token alone, use top_k=1", "top_p"
            )
        if self.truncate_prompt_tokens == 0:
            raise RequestError(
                "truncate_prompt_tokens must be at least 1, or -1", "truncate_prompt_tokens"
            )
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens {self.min_tokens} is more than max_tokens {self.max_tokens}",
                "min_tokens",
            )
        if self.truncation_side not in (None, "left", "right"):
            raise RequestError("truncation_side must be 'left' or 'right'", "truncation_side")
        if self.logprobs_mode not in get_args(LogprobsMode):
            raise RequestError("logprobs_mode must be 'raw' or 'processed'", "logprobs_mode")
        for text in self.stop_strings:
            if not isinstance(text, str) or not 0 < len(text) <= MAX_STOP_LENGTH:
                raise RequestError(
                    f"each stop must be a string of 1 to {MAX_STOP_LENGTH} characters", "stop"
                )
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need detokenize=True", "stop")


Params = SamplingParams | Sequence[SamplingParams] | None


_BOUNDS: dict[str, tuple[Any, ...]] = {
    "n": (int, 1, MAX_CHOICES),
    "max_tokens": (int, 0),
    "min_tokens": (int, 0),
    "temperature": (float, 0, 1e6),
    "top_p": (float, 0, 1),
    "top_k": (int, -1),
    "min_p": (float, 0, 1),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repetition_penalty": (float, 1e-6, 1e6),
    "seed": (int, -(2**63), 2**64 - 1),
    "truncate_prompt_tokens": (int, -1),
    "logprobs": (int, 0),
    "prompt_logprobs": (int, 0),
}
_OPTIONAL = {"max_tokens", "seed", "truncate_prompt_tokens", "logprobs", "prompt_logprobs"}


def check_thinking_budget(tokens: Any) -> int | None:
    """As in vLLM, -1 is no limit."""
    return None if tokens in (None, -1) else _number("thinking_token_budget", tokens, int, 0)


def _number(name: str, value: Any, kind: type, low: float, high: float = math.inf) -> Any:
    is_number = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    if is_number and low <= value <= high:
        return kind(value)
    wanted = "a whole number" if kind is int else "a number"
    most = f" and at most {high}" if high < math.inf else ""
    raise RequestError(f"{name} must be {wanted}, at least {low}{most}; got {value!r:.40}", name)


def _items(name: str, items: Any, most: int = MAX_STOP_STRINGS) -> tuple[Any, ...]:
    if not isinstance(items, Iterable):
        raise RequestError(f"{name} must be a list; got {items!r:.40}", name)
    if len(items := tuple(items)) > most:
        raise RequestError(f"{name} has {len(items)} entries; the limit is {most}", name)
    return items


def _biases(given: Any) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise RequestError("logit_bias must map token ids to numbers", "logit_bias")
    return {
        _number("logit_bias", token, int, 0): _number("logit_bias", bias, float, -100, 100)
        for token, bias in _items("logit_bias", given.items(), MAX_LOGIT_BIAS)
    }
