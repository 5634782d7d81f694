"""What PEFT's `adapter_config.json` says of each module. An option that we lack is refused."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from engine.errors import RequestError

Rank = Annotated[int, msgspec.Meta(gt=0)]

# They describe the training, or belong to an option that is refused where it is turned on.
WITHOUT_EFFECT = frozenset({
    "auto_mapping", "base_model_name_or_path", "ensure_weight_tying", "eva_config",
    "inference_mode", "lora_dropout", "megatron_core", "peft_version", "qalora_group_size",
    "revision", "runtime_config", "task_type",
    "fan_in_fan_out",  # It tells how the base lies. A and B lie the same either way.
})  # fmt: skip
# Any other way to begin takes a part out of the base's weights, or may.
PLAIN_BEGINNINGS = (True, False, None, "gaussian", "eva", "orthogonal")
# On a mixture, PEFT takes "all-linear" and the names of an MLP's projections to mean the experts.
WITHOUT_EXPERTS = (
    "routed experts and routers take no adapters, so serve the model that PEFT's merge_and_unload "
    "gives, or train with target_modules that name only attention's projections"
)
ADVICE = {
    "init_lora_weights": "; PEFT's path_initial_model_for_weight_conversion saves a plain adapter",
    "target_parameters": f"; {WITHOUT_EXPERTS}",
}


class PeftConfig(msgspec.Struct, frozen=True):
    """The options that we follow, with PEFT's defaults."""

    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool | None = False
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    layers_pattern: str | list[str] | None = None

    @classmethod
    def read(cls, given: Any) -> "PeftConfig":
        if not isinstance(given, Mapping):
            raise RequestError("its config must be a JSON object")
        for key, value in given.items():
            if key not in cls.__struct_fields__ and not _is_harmless(key, value):
                raise RequestError(f"{key} = {value!r:.80} is not supported{ADVICE.get(key, '')}")
        try:
            return msgspec.convert(dict(given), cls)
        except msgspec.ValidationError as error:
            raise RequestError(f"its config is not valid: {error}") from None

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool:
        """Whether PEFT would adapt it."""
        targets = self.target_modules
        if self.exclude_modules and _is_among(module, self.exclude_modules):
            return False
        if isinstance(targets, list) and module in targets:
            return True
        is_named = targets in (None, "all-linear") or _is_among(module, targets or [])
        return is_named and self._is_in_a_chosen_layer(module)

    def _is_in_a_chosen_layer(self, module: str) -> bool:
        chosen = self.layers_to_transform
        if chosen is None or chosen == []:
            return True
        stacks = self.layers_pattern or r"[^.]*"
        for stack in [stacks] if isinstance(stacks, str) else stacks:
            if found := re.search(rf"(?:^|\.){stack}\.(?P<layer>\d+)\.", module):
                return int(found["layer"]) in ([chosen] if isinstance(chosen, int) else chosen)
        return False


def _is_harmless(key: str, value: Any) -> bool:
    if key == "peft_type":
        return value == "LORA"
    if key == "init_lora_weights":
        return value in PLAIN_BEGINNINGS
    if key == "bias":
        return value in ("none", None)
    is_empty = value in ({}, []) and (key == "loftq_config" or not key.endswith("_config"))
    return key in WITHOUT_EFFECT or value is None or value is False or is_empty


def _by_pattern(patterns: Mapping[str, Any] | None, module: str, default: Any) -> Any:
    """The first pattern that matches the end of the name, from a dot on."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return default


def _is_among(module: str, names: str | list[str]) -> bool:
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    return any(f".{module}".endswith(f".{name}") for name in names)
