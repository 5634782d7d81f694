"""Each family is a function from `config.json` to a `ModelSpec`, with transformers' defaults."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine.errors import StartupError
from engine.models.families.common import Family, without_tower
from engine.models.families.config_json import ConfigJson
from engine.models.families.deepseeks import deepseek_v2, deepseek_v3, glm4_moe, glm4_moe_lite
from engine.models.families.gemma4 import gemma4, gemma4_text, gemma4_unified, gemma4_unified_text
from engine.models.families.gemmas import gemma2, gemma3, gemma3_text
from engine.models.families.gpt_oss import gpt_oss
from engine.models.families.gpts import gpt2
from engine.models.families.hybrid_qwens import (
    qwen3_5_moe_text,
    qwen3_5_text,
    qwen3_next,
)
from engine.models.families.llamas import llama, ministral3, mistral, mistral3, mixtral, smollm3
from engine.models.families.minimax import minimax_m2
from engine.models.families.missing import missing_mechanism
from engine.models.families.muse import muse_glimmer_text
from engine.models.families.nemotrons import nemotron_h
from engine.models.families.olmo import olmo3
from engine.models.families.phi3_small import phi3small
from engine.models.families.phis import phi, phi3, phimoe
from engine.models.families.quantization_config import read_quantization
from engine.models.families.qwen4 import qwen4_exp_text, qwen4_moe_text, qwen4_text
from engine.models.families.qwens import qwen2, qwen3, qwen3_moe
from engine.protocol.spec import ModelSpec

FAMILIES: dict[str, Family] = {
    "llama": llama,
    "mistral": mistral,
    "mistral3": mistral3,
    "ministral3": ministral3,
    "mixtral": mixtral,
    "smollm3": smollm3,
    "olmo3": olmo3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "qwen3_next": qwen3_next,
    "qwen3_5": without_tower(qwen3_5_text),
    "qwen3_5_text": qwen3_5_text,
    "qwen3_5_moe": without_tower(qwen3_5_moe_text),
    "qwen3_5_moe_text": qwen3_5_moe_text,
    "qwen4": without_tower(qwen4_text),
    "qwen4_text": qwen4_text,
    "qwen4_exp": without_tower(qwen4_exp_text),
    "qwen4_exp_text": qwen4_exp_text,
    "qwen4_moe": without_tower(qwen4_moe_text),
    "qwen4_moe_text": qwen4_moe_text,
    "nemotron_h": nemotron_h,
    "gemma2": gemma2,
    "gemma3": gemma3,
    "gemma3_text": gemma3_text,
    "gemma4": gemma4,
    "gemma4_text": gemma4_text,
    "gemma4_unified": gemma4_unified,
    "gemma4_unified_text": gemma4_unified_text,
    "gpt_oss": gpt_oss,
    "deepseek_v2": deepseek_v2,
    "deepseek_v3": deepseek_v3,
    "kimi_k2": deepseek_v3,
    "kimi_k25": without_tower(deepseek_v3),
    "glm4_moe": glm4_moe,
    "glm4_moe_lite": glm4_moe_lite,
    "minimax_m2": minimax_m2,
    "muse_glimmer": without_tower(muse_glimmer_text),
    "muse_glimmer_text": muse_glimmer_text,
    "phi": phi,
    "phi3": phi3,
    "phi3small": phi3small,
    "phimoe": phimoe,
    "gpt2": gpt2,
}
GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def read_spec(
    folder: Path, quantization: str = "auto", overrides: Mapping[str, Any] | None = None
) -> ModelSpec:
    """Describe the model in a folder, or name what keeps it from running.

    A `quantization` of "fp8" converts the layers that the checkpoint leaves plain.
    """
    with reading_config(folder, overrides) as config:
        spec = _family_of(config, folder)(config)
        stored = read_quantization(config, folder)
    return replace(
        _with_its_head(spec, config),
        quantization=stored if quantization == "auto" else stored.all_in_fp8(),
        checkpoint_dtype=config.get("dtype") or config.get("torch_dtype"),
    )


@contextmanager
def reading_config(folder: Path, overrides: Mapping[str, Any] | None) -> Iterator[ConfigJson]:
    """A value of the wrong type, wherever the block reads it, is the file's fault."""
    path = folder / "config.json"
    try:
        yield ConfigJson(json.loads(path.read_bytes())).overridden(overrides or {})
    except (OSError, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise StartupError(f"{path} is not a readable model config: {error}") from error


def _family_of(config: ConfigJson, folder: Path) -> Family:
    model = ", ".join(config.names("architectures")) or folder
    if mechanism := missing_mechanism(config):
        kind = config.get("model_type")
        raise StartupError(f"can't run {model} (model_type {kind!r}): Quire lacks {mechanism}")
    if config.get("is_causal") is False:
        raise StartupError("config.json: is_causal=False is not supported")
    try:
        return config.choice("model_type", FAMILIES)
    except StartupError as error:
        raise StartupError(f"can't run {model}: {error}") from None


def _with_its_head(spec: ModelSpec, config: ConfigJson) -> ModelSpec:
    """vLLM's `classifier_from_token` makes a reranker of a language model, which keeps its head."""
    architectures = config.names("architectures")
    generates = any(name.endswith(GENERATORS) for name in architectures)
    if generates or not architectures or config.get("classifier_from_token"):
        return spec
    name = architectures[0]
    # Another class may let tokens see later ones, as those with "Bi" in their names do.
    family = re.sub("_|text", "", config["model_type"])
    kind = re.sub("_|text", "", name.lower()).removeprefix(family)
    if kind == "model":
        return replace(spec, has_head=False)
    labels = config.get("num_labels") or len(config.get("id2label") or "01")
    if kind == "forsequenceclassification" and labels == 1:
        return replace(spec, has_head=False, classifier_name="score")
    raise StartupError(
        f"{name} is not supported: use a causal language model, one without its head, or a "
        "classifier with one label"
    )
