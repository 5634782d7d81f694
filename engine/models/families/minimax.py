"""MiniMax-M2."""

from engine.models.families.common import (
    ACTIVATIONS,
    HEAD_NORMS,
    rotary_decoder,
    with_experts,
    with_mixers,
)
from engine.models.families.config_json import ConfigJson
from engine.protocol.spec import MixtureSpec, ModelSpec


def minimax_m2(config: ConfigJson) -> ModelSpec:
    config.refuse("shared_intermediate_size", "sliding_window")
    config.require(
        scoring_func="sigmoid", use_qk_norm=True, qk_norm_type="per_layer", use_routing_bias=True
    )
    config = config.with_defaults(
        num_key_value_heads=8,
        head_dim=128,
        hidden_act="silu",
        max_position_embeddings=196608,
        rope_theta=5e6,
    )
    if config.get("rotary_dim"):
        share = config.size("rotary_dim") / config.size("head_dim")
        config = config.with_defaults(partial_rotary_factor=share)
    spec = rotary_decoder(config, partial_rope=True)
    spec = with_mixers(spec, head_norm_names=HEAD_NORMS, norms_span_heads=True)
    mixture = MixtureSpec(
        experts=config.size("num_local_experts", config.get("num_experts", 256)),
        top_k=config.size("num_experts_per_tok", 8),
        inner_size=config.size("intermediate_size"),
        activation=config.choice("hidden_act", ACTIVATIONS),
        routing="top_sigmoid",
        float32_scores=True,
        name="block_sparse_moe",
        expert_names=("w1", "w3", "w2"),
    )
    return with_experts(spec, mixture)
