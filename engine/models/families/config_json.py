"""Checked access to the values of a `config.json`."""

import math
from collections.abc import Mapping
from typing import Any

from engine.errors import StartupError

ORIGINAL = "original_max_position_embeddings"
ROPE_SPELLINGS = {"rope_scaling", "rope_parameters"}
UNSCALED_ROPE = {"rope_theta", "partial_rotary_factor"}  # Inside either, or beside them.


class ConfigJson(dict[str, Any]):
    """A JSON object. As in transformers, a null is not the same as a missing key."""

    def with_defaults(self, **defaults: Any) -> "ConfigJson":
        return ConfigJson(defaults | self)

    def overridden(self, overrides: Mapping[str, Any]) -> "ConfigJson":
        """As in vLLM, a value is replaced whole, but for the config of a text model inside."""
        merged = ConfigJson(self)
        if overrides.keys() & ROPE_SPELLINGS:  # The file's other spelling must not win.
            own = self.rope_parameters()
            merged |= {key: own[key] for key in UNSCALED_ROPE if own[key] is not None}
            merged |= dict.fromkeys(ROPE_SPELLINGS)
        if "torch_dtype" in overrides:
            merged.pop("dtype", None)
        merged |= overrides
        for name in ROPE_SPELLINGS - overrides.keys():
            if isinstance(inner := merged.get(name), dict):
                merged[name] = inner | {k: overrides[k] for k in UNSCALED_ROPE & overrides.keys()}
        texts = self.get("text_config"), overrides.get("text_config")
        if isinstance(texts[0], dict) and isinstance(texts[1], dict):
            merged["text_config"] = ConfigJson(texts[0]).overridden(texts[1])
        return merged

    def size(self, key: str, fallback: int | None = None) -> int:
        """A positive whole number; `fallback` stands in for a null or missing one."""
        value = fallback if self.get(key) is None else self[key]
        if type(value) is not int or value < 1:
            raise StartupError(f"config.json: {key} must be a positive whole number; got {value!r}")
        return value

    def number(self, key: str, fallback: float | None = None) -> float:
        """A positive number; `fallback` stands in for a null or missing one."""
        value = fallback if self.get(key) is None else self[key]
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise StartupError(f"config.json: {key} must be a positive number; got {value!r}")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return None if self.get(key) is None else self.number(key)

    def names(self, key: str) -> list[str]:
        """A list of strings; a null or missing one is empty."""
        value = self.get(key) or []
        if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
            raise StartupError(f"config.json: {key} must be a list of names; got {value!r:.100}")
        return value

    def choice(self, key: str, choices: dict[str, Any]) -> Any:
        """What `choices` maps the value to."""
        value = self.get(key)
        if not isinstance(value, str) or value not in choices:
            raise StartupError(
                f"config.json: {key} {value!r} is not supported; Quire has {', '.join(choices)}"
            )
        return choices[value]

    def refuse(self, *keys: str) -> None:
        """Stop at a switch that is on and that the decoder doesn't implement."""
        for key in keys:
            if self.get(key):
                raise StartupError(f"config.json: {key}={self[key]!r} is not supported")

    def require(self, **values: Any) -> None:
        """Stop at a key that is given, and with another value than the one that we implement."""
        for key, value in values.items():
            if self.get(key, value) != value:
                raise StartupError(
                    f"config.json: {key}={self[key]!r:.100} is not supported; Quire has {value!r}"
                )

    def rope_parameters(self) -> "ConfigJson":
        """The new spelling, gathered from either."""
        given = ConfigJson(self.get("rope_scaling") or self.get("rope_parameters") or {})
        parameters = given.with_defaults(
            rope_type=given.get("type", "default"),
            rope_theta=self.get("rope_theta"),
            partial_rotary_factor=self.get("partial_rotary_factor"),
        )
        if self.get(ORIGINAL) is not None:
            parameters[ORIGINAL] = self[ORIGINAL]
        return parameters
