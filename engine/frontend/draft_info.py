"""Reads everything about what drafts but its weights, and checks that it suits the model."""

from dataclasses import replace
from pathlib import Path

from engine.config import EngineConfig
from engine.errors import StartupError
from engine.models.checkpoint.source import find_model, list_weights, pin_commits
from engine.models.families import draft_heads, read_spec, reading_config
from engine.models.families.config_json import ConfigJson
from engine.models.families.quantization_config import read_quantization
from engine.protocol.quantization import UNQUANTIZED
from engine.protocol.spec import ModelSpec, RecurrenceSpec, unwrapped
from engine.protocol.speculation import DraftSpec, Speculation

MOST_PADDING = 1024  # By which the vocabularies of two models with one tokenizer differ.
QUANTIZED_PARTS = ("scale_inv", "weight_scale", "weight_packed", "qweight")


def read_draft(config: EngineConfig, target: ModelSpec) -> DraftSpec | None:
    speculation = Speculation.of(config)
    if speculation is None or speculation.method == "ngram":
        return None
    source = _source_of(speculation, config)
    try:
        draft = _describe(source, speculation.method, target)
        spec = draft.spec
        spec = spec.placing_experts(whole=config.enable_expert_parallel and bool(spec.mixtures))
        spec.check_split(config.tensor_parallel_size)
        _check_pair(draft, target, config.max_model_len or target.max_positions)
    except StartupError as error:
        raise StartupError(f"can't draft with {source.model}: {error}") from None
    return replace(draft, spec=spec)


def _source_of(speculation: Speculation, config: EngineConfig) -> EngineConfig:
    """The settings that lead to its files. By default they are the model's own."""
    model = speculation.model or config.model
    if model != config.model:
        config = replace(config, model=model, revision=None, hf_overrides=None)
    return pin_commits(replace(config, revision=speculation.revision or config.revision))


def _describe(source: EngineConfig, method: str | None, target: ModelSpec) -> DraftSpec:
    folder = find_model(source.model, source.revision)
    with reading_config(folder, source.hf_overrides) as config:
        if method == "mtp":
            spec, head = draft_heads.mtp(config, target)
            spec = _as_stored(spec, head.prefix, source, config, folder)
            return DraftSpec(spec=spec, head=head, model=source.model, revision=source.revision)
        if method == "eagle3" or (method is None and draft_heads.is_eagle3(config)):
            spec, eagle = draft_heads.eagle3(config, target)
            spec = replace(spec, quantization=read_quantization(config, folder))
            stored = _stored_names(source)
            if stored and "fc.weight" not in stored:
                raise StartupError(
                    "it has no fc.weight, so it is no EAGLE-3 head; "
                    "for a whole model, use method 'draft_model'"
                )
            has_embedding = f"{spec.names.embedding}.weight" in stored
            if not has_embedding and spec.hidden_size != target.hidden_size:
                raise StartupError("it has another hidden size, and no embedding of its own")
            eagle = replace(eagle, has_embedding=has_embedding)
            return DraftSpec(spec=spec, head=eagle, model=source.model, revision=source.revision)
    spec = read_spec(folder, overrides=source.hf_overrides)
    return DraftSpec(spec=spec, head=None, model=source.model, revision=source.revision)


def _as_stored(
    spec: ModelSpec, prefix: str, source: EngineConfig, config: ConfigJson, folder: Path
) -> ModelSpec:
    """Quantizers often drop an MTP head, or copy it as it is without saying so."""
    if source.load_format == "dummy":
        return spec
    own = [name for name in _stored_names(source) if name.startswith(prefix)]
    if not own:
        raise StartupError(f"the checkpoint has no MTP head: no weight's name begins {prefix!r}")
    if not any(name.endswith(QUANTIZED_PARTS) for name in own):
        return replace(spec, quantization=UNQUANTIZED)
    return replace(spec, quantization=read_quantization(config, folder))


def _stored_names(source: EngineConfig) -> set[str]:
    if source.load_format == "dummy":
        return set()
    return set(map(unwrapped, list_weights(source.model, source.revision, source.load_format)))


def _check_pair(draft: DraftSpec, target: ModelSpec, max_length: int) -> None:
    spec = draft.spec
    if not (target.has_head and spec.has_head):
        raise StartupError("both models must generate, and one has no head")
    if abs(spec.vocab_size - target.vocab_size) > MOST_PADDING:
        raise StartupError(
            f"it has {spec.vocab_size:,} tokens and the model {target.vocab_size:,}; "
            "they must share a tokenizer"
        )
    if any(isinstance(layer.mixer, RecurrenceSpec) for layer in spec.layers):
        raise StartupError("its recurrent layers can't take back a wrong guess")
    if spec.long_rope_after or spec.streams or any(each.indexer for each in spec.attentions):
        raise StartupError("LongRoPE, residual streams and sparse attention can't draft")
    if draft.head and target.streams:
        raise StartupError("a head can't read a model with several residual streams")
    if spec.names.positions and spec.max_positions < max_length:
        raise StartupError(f"it has {spec.max_positions} positions; lower max_model_len to that")
