"""Llama, and Mistral's models that are built like it."""

from engine.models.families.common import (
    rotary_decoder,
    sliding_layers,
    with_attention_bias,
    with_experts,
    with_mlps,
    with_window,
)
from engine.models.families.config_json import ConfigJson
from engine.protocol.spec import MixtureSpec, ModelSpec


def llama(config: ConfigJson) -> ModelSpec:
    spec = rotary_decoder(config.with_defaults(max_position_embeddings=2048))
    spec = with_attention_bias(spec, config)
    return with_mlps(spec, bias=bool(config.get("mlp_bias")))


def mistral(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096
    )
    return with_window(rotary_decoder(config), config, sliding_layers(config, lambda layer: True))


def mixtral(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        rope_theta=1e6,
        num_local_experts=config.get("num_experts", 8),
    )
    spec = with_window(rotary_decoder(config), config)
    dense = spec.layers[0].mlp
    assert dense is not None
    mixture = MixtureSpec(
        experts=config.size("num_local_experts"),
        top_k=config.size("num_experts_per_tok", 2),
        inner_size=dense.inner_size,
        activation=dense.activation,
        routing="top_softmax",
        name="block_sparse_moe",
        expert_names=("w1", "w3", "w2"),
    )
    return with_experts(spec, mixture)
