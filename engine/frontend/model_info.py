"""Reads everything about a model but its weights, and settles the settings left on 'auto'."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engine.config import EngineConfig
from engine.driver.loop import DriverSetup
from engine.errors import RequestError, StartupError
from engine.frontend.draft_info import read_draft
from engine.frontend.recipe import Recipe, read_recipe
from engine.models.checkpoint.hub import patiently
from engine.models.checkpoint.source import find_model, list_weights, locate, pin_commits
from engine.models.families import read_spec
from engine.models.families.config_json import ConfigJson
from engine.params import SamplingParams
from engine.protocol.spec import ModelSpec
from engine.protocol.worker_setup import WorkerSetup
from engine.text.tokenizer import Tokenizer

log = logging.getLogger("quire")

TOKEN_BUDGETS = {"cuda": 8192, "cpu": 512}
DTYPE_ALIASES = {"half": "float16", "float": "float32"}
# From generation_config.json's names to those of `SamplingParams`.
SAMPLING_DEFAULTS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True)
class ModelInfo:
    config: EngineConfig
    tokenizer: Tokenizer | None
    setup: WorkerSetup
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    recipe: Recipe | None = None  # If it embeds or scores.

    @property
    def driver_setup(self) -> DriverSetup:
        return DriverSetup(
            self.setup, self.tokenizer.json if self.tokenizer else None, self.eos_ids
        )

    @classmethod
    def load(cls, config: EngineConfig, device: str | None = None) -> "ModelInfo":
        """`device` is the workers', where that differs from what this process can see."""
        config = pin_commits(config)  # Ranks that replace others must load the same weights.
        folder = find_model(config.model, config.revision)
        overrides = config.hf_overrides or {}
        spec = read_spec(folder, config.quantization, overrides)
        _warn_of_idle_overrides(config, folder, spec)
        spec = spec.placing_experts(whole=config.enable_expert_parallel)
        spec.check_split(config.tensor_parallel_size)
        if (config.max_model_len or 0) > spec.max_positions:
            raise StartupError(
                f"max_model_len {config.max_model_len} is past the model's {spec.max_positions} "
                "positions; lower it"
            )
        tokenizer = None if config.skip_tokenizer_init else _load_tokenizer(config)
        recipe = read_recipe(config, folder, spec, tokenizer)
        if recipe and not recipe.reranks and _lacks_head(config, spec):
            spec = replace(spec, has_head=False)
        device = device or find_device(config)
        setup = WorkerSetup(
            config=config,
            spec=spec,
            device=device,
            dtype=_choose_dtype(config, device, spec.checkpoint_dtype),
            max_model_len=config.max_model_len or spec.max_positions,
            token_budget=config.max_num_batched_tokens or TOKEN_BUDGETS[device],
            sampled_vocab=min(spec.vocab_size, tokenizer.size if tokenizer else spec.vocab_size),
            verdict_ids=recipe.verdict_ids if recipe else (),
            draft=read_draft(config, spec),
        )
        eos_ids = [tokenizer.eos_id if tokenizer else None, *_stated_eos_ids(folder, overrides)]
        known = frozenset(i for i in eos_ids if isinstance(i, int) and 0 <= i < setup.sampled_vocab)
        return cls(config, tokenizer, setup, known, _sampling_defaults(config, folder), recipe)


def _stated_eos_ids(folder: Path, overrides: Mapping[str, Any]) -> Iterator[object]:
    """A model that also sees images may have them only in its `text_config`."""
    described = ConfigJson(_read_json(folder / "config.json")).overridden(overrides)
    generation = _read_json(folder / "generation_config.json")
    for values in (described, described.get("text_config") or {}, generation):
        ids = values.get("eos_token_id")
        yield from ids if isinstance(ids, list) else [ids]


def _lacks_head(config: EngineConfig, spec: ModelSpec) -> bool:
    """An embedding model may be saved without the head that its config names."""
    if spec.tied_head or not spec.has_head or config.load_format == "dummy":
        return False
    names = list_weights(config.model, config.revision, config.load_format)
    return not any(f"{spec.names.head}." in name for name in names)


def _warn_of_idle_overrides(config: EngineConfig, folder: Path, spec: ModelSpec) -> None:
    """A key that is misspelt, or belongs inside `text_config`, would go unnoticed."""
    overrides = config.hf_overrides or {}
    eos_ids = list(_stated_eos_ids(folder, overrides))
    for key in sorted(overrides.keys() - {"eos_token_id"}):
        others = {name: value for name, value in overrides.items() if name != key}
        if list(_stated_eos_ids(folder, others)) != eos_ids:
            continue
        with suppress(StartupError):
            if read_spec(folder, config.quantization, others) == spec:
                log.warning("hf_overrides: %a changes nothing in this model", key)


def _load_tokenizer(config: EngineConfig) -> Tokenizer:
    source = (config.tokenizer, None) if config.tokenizer else (config.model, config.revision)
    name, commit = locate(*source)
    located = replace(config, model=name, revision=commit, tokenizer=None)
    return patiently(lambda: Tokenizer.load(located))


def find_device(config: EngineConfig) -> str:
    if config.device != "auto":
        return config.device
    import torch

    return "cuda" if torch.cuda.device_count() else "cpu"


def _choose_dtype(config: EngineConfig, device: str, checkpoint_dtype: str | None) -> str:
    if config.dtype != "auto":
        return DTYPE_ALIASES.get(config.dtype, config.dtype)
    if device == "cpu":
        return "float32"
    return "float16" if checkpoint_dtype == "float16" else "bfloat16"


def _sampling_defaults(config: EngineConfig, folder: Path) -> dict[str, Any]:
    if config.generation_config == "vllm":
        return {}
    if config.generation_config != "auto":
        folder = Path(config.generation_config)
        if not (folder / "generation_config.json").is_file():
            raise StartupError(
                f"generation_config must be 'auto', 'vllm' or a folder that holds a "
                f"generation_config.json; got {config.generation_config!r}"
            )
    given = _read_json(folder / "generation_config.json")
    defaults: dict[str, Any] = {
        ours: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, ours in SAMPLING_DEFAULTS.items()
        if (value := given.get(key)) is not None
    }
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise StartupError(
            f"{folder / 'generation_config.json'}: {error}; generation_config 'vllm' ignores it"
        ) from None
    return defaults


def _read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return values
