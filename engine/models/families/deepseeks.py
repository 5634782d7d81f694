"""DeepSeek-V2 and V3, and the models that have their experts: Kimi-K2 and GLM-4.5 onwards."""

import math
from dataclasses import replace

from engine.errors import StartupError
from engine.models.families.common import (
    ACTIVATIONS,
    HEAD_NORMS,
    layer_kinds,
    rotary_decoder,
    with_experts,
    with_layers,
    with_mixers,
)
from engine.models.families.config_json import ConfigJson
from engine.protocol.spec import MTP, LatentSpec, MixtureSpec, MlpSpec, ModelSpec, Names

LATENT_EPS = 1e-6  # Whatever `rms_norm_eps` is.
IS_SPARSE = {"dense": False, "sparse": True}


def deepseek_v2(config: ConfigJson) -> ModelSpec:
    config.refuse("norm_topk_prob", "mlp_bias")  # transformers and DeepSeek's code disagree there.
    config.require(scoring_func="softmax")
    config = config.with_defaults(
        max_position_embeddings=2048,
        q_lora_rank=1536,
        n_routed_experts=64,
        n_shared_experts=2,
        moe_intermediate_size=1407,
        first_k_dense_replace=0,
        topk_method="greedy",
    )
    if not config.choice("topk_method", {"greedy": False, "group_limited_greedy": True}):
        config.update(n_group=1, topk_group=1)
    return _routed(_latent_decoder(config), config, routing="softmax")


def deepseek_v3(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=4096,
        q_lora_rank=1536,
        n_routed_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=2048,
        n_group=8,
        topk_group=4,
        routed_scaling_factor=2.5,
        first_k_dense_replace=3,
    )
    return _routed_as_v3(_latent_decoder(config), config)


def glm4_moe_lite(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=202752,
        rms_norm_eps=1e-5,
        q_lora_rank=768,
        qk_nope_head_dim=192,
        v_head_dim=256,
        n_routed_experts=64,
        num_experts_per_tok=4,
        moe_intermediate_size=1536,
        routed_scaling_factor=1.8,
    )
    return _routed_as_v3(_latent_decoder(config), config)


def glm4_moe(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        partial_rotary_factor=0.5,
        n_routed_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=1408,
    )
    spec = with_mixers(
        rotary_decoder(config, partial_rope=True),
        qkv_bias=bool(config.get("attention_bias")),
        head_norm_names=HEAD_NORMS if config.get("use_qk_norm") else None,
    )
    return _routed_as_v3(spec, config)


def _latent_decoder(config: ConfigJson) -> ModelSpec:
    config.refuse("attention_bias")
    rotated = config.size("qk_rope_head_dim", 64)
    spec = rotary_decoder(ConfigJson(config, head_dim=rotated, num_key_value_heads=1))
    rope = spec.attentions[0].rope
    assert rope is not None
    latent = config.size("kv_lora_rank", 512)
    if latent % 2:
        raise StartupError(f"config.json: kv_lora_rank must be even; got {latent}")
    key_dim = config.size("qk_nope_head_dim", 128)
    # YaRN sharpens the whole score here, and not only its rotated part.
    strength = config.rope_parameters().get("mscale_all_dim") or 0
    sharpening = 1 + 0.1 * strength * math.log(max(rope.factor, 1))
    mixer = LatentSpec(
        heads=config.size("num_attention_heads"),
        kv_heads=1,
        head_dim=latent + rotated,
        scale=(key_dim + rotated) ** -0.5 * sharpening**2,
        rope=rope,
        latent=latent,
        latent_eps=LATENT_EPS,
        query_rank=None if config["q_lora_rank"] is None else config.size("q_lora_rank"),
        key_dim=key_dim,
        value_dim=config.size("v_head_dim", 128),
        adjacent_pairs=bool(config.get("rope_interleave", True)),
    )
    return with_layers(spec, mixer=mixer)


def _routed_as_v3(spec: ModelSpec, config: ConfigJson) -> ModelSpec:
    config.require(scoring_func="sigmoid", topk_method="noaux_tc")
    routing = "top_sigmoid" if config.get("norm_topk_prob", True) else "sigmoid"
    return _routed(spec, config, routing=routing)


def _routed(spec: ModelSpec, config: ConfigJson, *, routing: str) -> ModelSpec:
    config.require(moe_layer_freq=1)
    config = config.with_defaults(hidden_act="silu", n_shared_experts=1, first_k_dense_replace=1)
    activation = config.choice("hidden_act", ACTIVATIONS)
    inner_size = config.size("moe_intermediate_size")
    shared = None
    if config["n_shared_experts"]:
        shared = MlpSpec(
            inner_size=inner_size * config.size("n_shared_experts"),
            activation=activation,
            up_names=("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"),
            down_name="mlp.shared_experts.down_proj",
        )
    mixture = MixtureSpec(
        experts=config.size("n_routed_experts"),
        top_k=config.size("num_experts_per_tok"),
        inner_size=inner_size,
        activation=activation,
        routing=routing,
        groups=config.size("n_group", 1),
        kept_groups=config.size("topk_group", 1),
        scale=config.number("routed_scaling_factor", 1.0),
        float32_scores=True,
        shared=shared,
    )
    dense = config["first_k_dense_replace"]
    sparse = layer_kinds(config, IS_SPARSE, lambda layer: layer >= dense, key="mlp_layer_types")
    # The layers that guess further tokens (MTP) are numbered on from the last.
    guessing = config.get("num_nextn_predict_layers", config.get("num_mtp_layers", 1)) or 0
    unread = tuple(f"model.layers.{len(spec.layers) + extra}." for extra in range(guessing))
    return replace(with_experts(spec, mixture, sparse), names=Names(unread=(MTP, *unread)))
