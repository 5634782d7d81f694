"""Qwen3-Next and Qwen3.5 onwards: three Gated DeltaNet layers to one of gated attention."""

from dataclasses import replace

from engine.models.families.common import (
    HEAD_NORMS,
    check_recurrences,
    layer_kinds,
    rotary_decoder,
    with_attention_bias,
    with_experts,
    with_layers,
    with_mixers,
)
from engine.models.families.config_json import ConfigJson
from engine.models.families.qwens import sparse_layers
from engine.protocol.spec import DeltaNetSpec, MixtureSpec, MlpSpec, ModelSpec

RECURS = {"linear_attention": True, "full_attention": False}
# Images have three positions. A text's are all the same, and then these change nothing.
IMAGE_ROPE_KEYS = ("mrope_section", "mrope_interleaved")


def qwen3_5_text(config: ConfigJson) -> ModelSpec:
    return hybrid(config.with_defaults(num_key_value_heads=4))


def qwen3_5_moe_text(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(num_experts=256, num_experts_per_tok=8)
    mixture = with_shared_expert(ConfigJson(config | {"norm_topk_prob": True}))
    return with_experts(hybrid(ConfigJson(config | {"intermediate_size": 1})), mixture)


def qwen3_next(config: ConfigJson) -> ModelSpec:
    spec = hybrid(config.with_defaults(intermediate_size=5632), by_key_head=True)
    return with_experts(spec, with_shared_expert(config), sparse_layers(config))


def hybrid(config: ConfigJson, *, by_key_head: bool = False) -> ModelSpec:
    """With dense MLPs."""
    config = config.with_defaults(
        num_key_value_heads=2,
        head_dim=256,
        max_position_embeddings=32768,
        partial_rotary_factor=0.25,
        rope_theta=1e4,
        hidden_act="silu",
    )
    config.choice("hidden_act", dict.fromkeys(["silu", "swish"]))  # The convolution's too.
    rope = config.rope_parameters()
    text_rope = {key: value for key, value in rope.items() if key not in IMAGE_ROPE_KEYS}
    config.update(rope_scaling=None, rope_parameters=text_rope)
    spec = with_attention_bias(rotary_decoder(config, partial_rope=True), config)
    spec = with_mixers(spec, gated=True, head_norm_names=HEAD_NORMS)
    delta_net = DeltaNetSpec(
        heads=config.size("linear_num_value_heads", 32),
        key_heads=config.size("linear_num_key_heads", 16),
        key_dim=config.size("linear_key_head_dim", 128),
        value_dim=config.size("linear_value_head_dim", 128),
        taps=config.size("linear_conv_kernel_dim", 4),
        name="linear_attn",
        by_key_head=by_key_head,
    )
    period = config.size("full_attention_interval", 4)
    recurs = layer_kinds(config, RECURS, lambda layer: (layer + 1) % period > 0)
    spec = with_layers(spec, recurs, mixer=delta_net)
    return check_recurrences(replace(spec, norm="rms_plus_one"))


def with_shared_expert(config: ConfigJson) -> MixtureSpec:
    shared = MlpSpec(
        inner_size=config.size("shared_expert_intermediate_size", 512),
        activation="silu",
        up_names=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
        down_name="mlp.shared_expert.down_proj",
    )
    return MixtureSpec(
        experts=config.size("num_experts", 512),
        top_k=config.size("num_experts_per_tok", 10),
        inner_size=config.size("moe_intermediate_size", 512),
        activation="silu",
        routing="top_softmax" if config.get("norm_topk_prob", True) else "softmax",
        shared=shared,
        shared_gate_name="mlp.shared_expert_gate",
    )
