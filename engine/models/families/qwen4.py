"""Qwen4: Qwen3.5's layers on gated residual streams, with sparse attention and n-gram layers."""

from dataclasses import replace

from engine.errors import StartupError
from engine.models.families.common import with_experts, with_layers, with_mixers
from engine.models.families.config_json import ConfigJson
from engine.models.families.hybrid_qwens import hybrid, with_shared_expert
from engine.models.families.ngram_hashes import read_ngrams
from engine.protocol.spec import DeltaNetSpec, IndexerSpec, ModelSpec, Names, StreamsSpec

INDEXER_DEFAULTS = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
# Releases of transformers save these in place of Qwen's own name.
RESPELLED = dict.fromkeys(["indexed_attention", "qwen_sparse_attention"], "full_attention")
GATES = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}


def qwen4_text(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(intermediate_size=12288, indexer_n_heads=16)
    return _dense(config.with_defaults(**INDEXER_DEFAULTS))


def qwen4_moe_text(config: ConfigJson) -> ModelSpec:
    return qwen4_exp_text(config.with_defaults(**INDEXER_DEFAULTS))


def qwen4_exp_text(config: ConfigJson) -> ModelSpec:
    spec = _dense(ConfigJson(config | {"intermediate_size": 1}))
    return _with_ngrams(with_experts(spec, with_shared_expert(config)), config)


def _dense(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(partial_rotary_factor=1.0)
    if kinds := config.names("layer_types"):
        config["layer_types"] = [RESPELLED.get(kind, kind) for kind in kinds]
    spec = hybrid(config)
    recurs = [isinstance(layer.mixer, DeltaNetSpec) for layer in spec.layers]
    if config.get("output_gate_type"):
        spec = with_mixers(spec, recurs, gate_activation=config.choice("output_gate_type", GATES))
    if any(config.get(key) is not None for key in INDEXER_DEFAULTS):
        spec = with_mixers(spec, [not mark for mark in recurs], indexer=_indexer(config, spec))
    spec = with_layers(spec, mixer_norm="attn_hyper_connection", mlp_norm="mlp_hyper_connection")
    streams = StreamsSpec(
        count=config.size("hc_count", 4), gate_rank=config.size("hc_lowrank", 320)
    )
    return replace(spec, streams=streams, names=Names(final_norm="model.hyper_connection_mixer"))


def _indexer(config: ConfigJson, spec: ModelSpec) -> IndexerSpec:
    bundle = config.size("indexer_compress_ratio")
    kept, rest = divmod(config.size("indexer_budget"), bundle)
    head_dim = config.size("indexer_head_dim")
    rope = spec.attentions[0].rope
    assert rope is not None
    if config.size("indexer_kv_heads") != 1:
        raise StartupError("config.json: indexer_kv_heads must be 1")
    if rest:
        raise StartupError("config.json: indexer_compress_ratio must divide indexer_budget")
    if head_dim % 2 or head_dim < rope.dim:
        raise StartupError(
            f"config.json: indexer_head_dim must be even, and hold the {rope.dim} dimensions that "
            f"rotate; got {head_dim}"
        )
    heads = config.size("indexer_n_heads")
    return IndexerSpec(heads=heads, head_dim=head_dim, bundle=bundle, kept=kept)


def _with_ngrams(spec: ModelSpec, config: ConfigJson) -> ModelSpec:
    layers = list(spec.layers)
    numbers = config.get("ple_layer_ids") or []
    if not isinstance(numbers, list) or not all(type(number) is int for number in numbers):
        raise StartupError(f"config.json: ple_layer_ids must list numbers; got {numbers!r:.100}")
    for table, number in enumerate(sorted(set(numbers))):
        if not 1 <= number <= len(layers) or not isinstance(layers[number - 1].mixer, DeltaNetSpec):
            raise StartupError(
                "config.json: ple_layer_ids must name linear_attention layers, counting from 1; "
                f"got {number}"
            )
        layers[number - 1] = replace(layers[number - 1], ngrams=read_ngrams(config, spec, table))
    return replace(spec, layers=tuple(layers))
