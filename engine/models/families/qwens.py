"""Qwen2, Qwen3 and Qwen3's mixtures of experts."""

from engine.models.families.common import (
    ACTIVATIONS,
    HEAD_NORMS,
    rotary_decoder,
    sliding_layers,
    with_attention_bias,
    with_experts,
    with_mixers,
    with_window,
)
from engine.models.families.config_json import ConfigJson
from engine.protocol.spec import MixtureSpec, ModelSpec


def qwen2(config: ConfigJson) -> ModelSpec:
    config = _defaults(config).with_defaults(num_key_value_heads=32, max_window_layers=28)
    sliding = sliding_layers(config, lambda layer: layer >= config["max_window_layers"])
    spec = with_window(rotary_decoder(config), config, sliding)
    return with_mixers(spec, qkv_bias=True)


def qwen3(config: ConfigJson) -> ModelSpec:
    spec = with_attention_bias(qwen2(config.with_defaults(head_dim=128)), config)
    return with_mixers(spec, head_norm_names=HEAD_NORMS)


def qwen3_moe(config: ConfigJson) -> ModelSpec:
    config = _defaults(config).with_defaults(num_key_value_heads=4)
    spec = with_window(rotary_decoder(config), config)
    spec = with_attention_bias(spec, config)
    spec = with_mixers(spec, head_norm_names=HEAD_NORMS)
    mixture = MixtureSpec(
        experts=config.size("num_local_experts", config.get("num_experts", 128)),
        top_k=config.size("num_experts_per_tok", 8),
        inner_size=config.size("moe_intermediate_size", 768),
        activation=config.with_defaults(hidden_act="silu").choice("hidden_act", ACTIVATIONS),
        routing="top_softmax" if config.get("norm_topk_prob") else "softmax",
    )
    return with_experts(spec, mixture, sparse_layers(config))


def sparse_layers(config: ConfigJson) -> list[bool]:
    """Those that have experts."""
    period = config.size("decoder_sparse_step", 1)
    dense = config.get("mlp_only_layers") or []
    layers = range(config.size("num_hidden_layers"))
    return [layer not in dense and (layer + 1) % period == 0 for layer in layers]


def _defaults(config: ConfigJson) -> ConfigJson:
    config.refuse("dual_chunk_attention_config")
    config = config.with_defaults(max_position_embeddings=32768, sliding_window=4096)
    if not config.get("use_sliding_window"):
        config["sliding_window"] = None
    return config
