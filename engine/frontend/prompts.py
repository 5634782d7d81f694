"""The arguments of `generate` and `chat`, which take one item or several, as lists."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from engine.errors import RequestError
from engine.params import Params, SamplingParams


def list_prompts(given: Any) -> list[Any]:
    """Each entry should be a string, token ids, or a dict under vLLM's keys."""
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        return [given]
    items = given.tolist() if hasattr(given, "tolist") else list(given)  # An array or a tensor.
    return [items] if items and isinstance(items[0], Integral) else items


def list_conversations(given: Any) -> list[Any]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise RequestError("messages must be a list of messages, or a list of those", "messages")
    items = list(given)
    return items if items and isinstance(items[0], list | tuple) else [items]


def per_prompt(params: Params, count: int) -> Sequence[SamplingParams | None]:
    """One entry for each of `count` prompts. None stands for the model's defaults."""
    each = params if isinstance(params, Sequence) else [params] * count
    if not all(isinstance(entry, SamplingParams | None) for entry in each):
        raise RequestError("sampling_params must be SamplingParams", "sampling_params")
    if len(each) != count:
        raise RequestError(
            f"got {len(each)} sampling_params for {count} prompts", "sampling_params"
        )
    return each
