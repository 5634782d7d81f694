"""How a checkpoint embeds a text or scores a pair, from its sentence-transformers files."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from engine.config import EngineConfig
from engine.errors import StartupError
from engine.models.checkpoint.source import find_file
from engine.models.families.config_json import ConfigJson
from engine.protocol.spec import ModelSpec
from engine.text.tokenizer import Tokenizer

log = logging.getLogger("quire")
MODES = ("lasttoken", "mean", "mean_sqrt_len_tokens", "weightedmean")
OLDER_MODE_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(np.linalg.norm(vector), 1e-12)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


Stage = Callable[[np.ndarray], np.ndarray]
ACTIVATIONS: dict[str, Stage] = {"Identity": np.asarray, "Tanh": np.tanh, "Sigmoid": sigmoid}
SIMILARITIES: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "cosine": lambda one, other: unit(one) @ unit(other),
    "dot": np.dot,
    "euclidean": lambda one, other: -float(np.linalg.norm(one - other)),
    "manhattan": lambda one, other: -np.abs(one - other).sum(),
}


@dataclass(frozen=True, eq=False)
class Dense:
    weight: np.ndarray
    bias: np.ndarray | float

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        return self.weight @ vector + self.bias


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults embed with a checkpoint that has no such files, as vLLM does."""

    size: int  # Of an embedding.
    mode: str = "lasttoken"
    stages: tuple[Stage, ...] = (unit,)  # What follows the pooling.
    reranks: bool = False  # It reads a pair together (a cross-encoder), and gives no embedding.
    verdict_ids: tuple[int, ...] = ()  # The token for yes, and any for no, whose logits it takes.
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    pools_prompt: bool = True
    uses_template: bool = False
    add_generation_prompt: bool = False
    lower_case: bool = False
    similarity: str = "cosine"


def read_recipe(
    config: EngineConfig, folder: Path, spec: ModelSpec, tokenizer: Tokenizer | None
) -> Recipe | None:
    """None for a model that only generates. One that can do that starts whatever its files say."""
    try:
        return None if config.runner == "generate" else _read(config, folder, spec, tokenizer)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"the sentence-transformers files of {config.model} can't be read: {error!r}"
    except StartupError as error:
        cause = str(error)
    if config.runner == "pooling" or not spec.has_head:
        raise StartupError(cause)
    log.warning("This model will give no embeddings or scores: %s", cause)
    return None


def _read(
    config: EngineConfig, folder: Path, spec: ModelSpec, tokenizer: Tokenizer | None
) -> Recipe | None:
    modules = _json(config, "modules.json") if (folder / "modules.json").is_file() else []
    given = ConfigJson(json.loads((folder / "config.json").read_bytes()))
    given = given.overridden(config.hf_overrides or {})
    words = given.names("classifier_from_token")
    if not (modules or words or config.runner == "pooling") and spec.has_head:
        return None
    if modules and "AutoModel" in (given.get("auto_map") or ()):
        raise StartupError(
            "it embeds with code of its own, which may let tokens see later ones; if it doesn't, "
            'set hf_overrides to {"auto_map": null}'
        )
    recipe = Recipe(size=spec.hidden_size, stages=() if modules else (unit,))
    for module in modules:
        recipe = _with_module(recipe, config, module["type"], module["path"])
    if words:
        recipe = replace(recipe, verdict_ids=_word_ids(words[::-1], tokenizer))
    if not all(type(id) is int and 0 <= id < spec.vocab_size for id in recipe.verdict_ids):
        raise StartupError(f"the reranker's tokens {recipe.verdict_ids} are not in the vocabulary")

    settings = _json(config, "config_sentence_transformers.json") or {}
    if recipe.verdict_ids or spec.classifier_name:
        named = settings | (given.get("sentence_transformers") or {})
        activation = _activation(named.get("activation_fn") or "Sigmoid")
        recipe = replace(recipe, reranks=True, mode="lasttoken", stages=(activation,))
    inputs = _json(config, "sentence_bert_config.json") or {}
    template_options = (inputs.get("processing_kwargs") or {}).get("chat_template") or {}
    prompts = settings.get("prompts") or {}
    default = settings.get("default_prompt_name")
    similarity = settings.get("similarity_fn_name") or "cosine"
    _check("similarity_fn_name", similarity, SIMILARITIES)
    return replace(
        recipe,
        prompts=prompts,
        default_prompt=prompts[default] if default else "",
        uses_template="message" in (inputs.get("modality_config") or ()),
        add_generation_prompt=bool(template_options.get("add_generation_prompt")),
        lower_case=bool(inputs.get("do_lower_case")),
        similarity=similarity,
    )


def _with_module(recipe: Recipe, config: EngineConfig, kind: str, path: str) -> Recipe:
    name = kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind
    _check("module", name, ["Transformer", "Pooling", "Dense", "Normalize", "LogitScore"])
    if name == "Transformer":
        return recipe
    if name == "Normalize":
        return replace(recipe, stages=(*recipe.stages, unit))
    if (own := _json(config, f"{path}/config.json")) is None:
        raise StartupError(f"modules.json lists {path}, and {config.model} lacks its config.json")
    if name == "Dense":
        return _with_dense(recipe, config, path, own)
    if name == "LogitScore":
        ids = own["true_token_id"], own.get("false_token_id")
        return replace(recipe, verdict_ids=tuple(id for id in ids if id is not None))
    older = [mode for key, mode in OLDER_MODE_KEYS.items() if own.get(key)]
    modes = own.get("pooling_mode") or older or "mean"
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    _check("pooling mode", mode, MODES)
    return replace(recipe, mode=mode, pools_prompt=bool(own.get("include_prompt", True)))


def _with_dense(recipe: Recipe, config: EngineConfig, path: str, own: dict[str, Any]) -> Recipe:
    from engine.models.checkpoint.files import open_tensors  # It imports torch.

    find = partial(find_file, config.model, config.revision)
    file = find(f"{path}/model.safetensors") or find(f"{path}/pytorch_model.bin")
    if file is None or own.get("use_residual"):
        raise StartupError(f"the Dense module {path} needs its weights, and can't have a residual")
    tensors = {name: each.double().numpy() for name, each in open_tensors({file: set()}).items()}
    dense = Dense(tensors["linear.weight"], tensors.get("linear.bias", 0.0))
    size = len(dense(np.zeros(recipe.size)))
    activation = _activation(own.get("activation_function", "Tanh"))
    return replace(recipe, size=size, stages=(*recipe.stages, dense, activation))


def _word_ids(words: list[str], tokenizer: Tokenizer | None) -> tuple[int, ...]:
    spelled = [tokenizer.encode(word, add_special_tokens=False) for word in words if tokenizer]
    if [*map(len, spelled)] not in ([1], [1, 1]):
        raise StartupError(
            "classifier_from_token needs a tokenizer, and one or two words that are a token each"
        )
    return tuple(id for (id,) in spelled)


def _activation(path: str) -> Stage:
    name = path.rpartition(".")[2]
    _check("activation", name, ACTIVATIONS)
    return ACTIVATIONS[name]


def _check(what: str, name: str, known: Any) -> None:
    if name not in known:
        raise StartupError(
            f"the sentence-transformers {what} {name!r} is not supported; Quire has "
            f"{', '.join(known)}"
        )


def _json(config: EngineConfig, name: str) -> Any:
    file = find_file(config.model, config.revision, name)
    return json.loads(file.read_bytes()) if file else None
