"""Reads one setting's value, from a flag's text or from YAML, as the type of its field."""

import json
import re
from contextlib import suppress
from dataclasses import MISSING, Field
from typing import Any

import msgspec

from engine.config import Words, is_object
from engine.errors import StartupError

NUMBERS: dict[Any, type] = {int: int, int | None: int, float: float}
TOKEN_COUNTS = ("max_model_len", "max_num_batched_tokens")
UNITS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}  # As vLLM reads them.


def read_value(setting: Field, value: Any) -> Any:
    if setting.name == "lora_modules":  # EngineConfig checks its several forms.
        return value
    if value is None or (setting.name == "max_model_len" and value in ("auto", "-1", -1)):
        return None if setting.default is MISSING else setting.default
    if setting.name in TOKEN_COUNTS and (short := re.fullmatch(r"(\d*\.?\d+)([kKmM])", str(value))):
        value = round(float(short[1]) * UNITS[short[2]])
    elif isinstance(value, str) and (is_object(setting) or _is_json_list(setting, value)):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise StartupError(f"{setting.name} is not valid JSON: {error}") from None
    elif isinstance(value, str) and setting.type in NUMBERS:
        with suppress(ValueError):  # As Python reads numbers, which is more than JSON does.
            value = NUMBERS[setting.type](value)
    try:
        value = msgspec.convert(value, setting.type, strict=not isinstance(value, str))
    except msgspec.ValidationError as error:
        if choices := choices_of(setting):
            raise StartupError(
                f"{setting.name} must be one of {', '.join(choices)}; got {value!r}"
            ) from None
        if setting.name in ("api_key", "admin_key"):
            raise StartupError(f"{setting.name} must be text; put it in quotes") from None
        raise StartupError(f"{setting.name} can't be {value!r:.60}: {error}") from None
    least = setting.metadata["at_least"]
    if least is not None and value is not None and not value >= least:
        raise StartupError(f"{setting.name} must be at least {least}; got {value}")
    return value


def _is_json_list(setting: Field, text: str) -> bool:
    """vLLM takes its origins in this form."""
    return setting.type == Words and re.match(r'\s*\[\s*["\]]', text) is not None


def choices_of(setting: Field) -> list[str]:
    """The values of a `Literal` setting, optional or not."""
    info = msgspec.inspect.type_info(setting.type)
    kinds = getattr(info, "types", [info])
    return [str(value) for kind in kinds for value in getattr(kind, "values", ())]
