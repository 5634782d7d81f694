"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases."""

from engine.models.families.common import (
    rotary_decoder,
    sliding_layers,
    with_attention_bias,
    with_experts,
    with_mixers,
    with_window,
)
from engine.models.families.config_json import ORIGINAL, ConfigJson
from engine.protocol.spec import MixtureSpec, ModelSpec

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, ORIGINAL: 4096}


def gpt_oss(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(
        num_key_value_heads=8,
        head_dim=64,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        rope_theta=150000.0,
        sliding_window=128,
        attention_bias=True,
    )
    config["rope_parameters"] = config.get("rope_parameters") or YARN
    config.require(swiglu_alpha=1.702)
    sliding = sliding_layers(config, lambda layer: layer % 2 == 0)
    spec = with_window(rotary_decoder(config), config, sliding)
    spec = with_attention_bias(spec, config)
    spec = with_mixers(spec, sinks_name="self_attn.sinks")
    mixture = MixtureSpec(
        experts=config.size("num_local_experts", config.get("num_experts", 128)),
        top_k=config.size("num_experts_per_tok", 4),
        inner_size=config.size("intermediate_size"),
        activation="clamped",
        limit=config.number("swiglu_limit", 7.0),
        bias=True,
        routing="top_softmax",
        inputs_first=True,
    )
    return with_experts(spec, mixture)
