"""Llama, and the models that are built like it: Mistral's and SmolLM3."""

from dataclasses import replace

from engine.errors import StartupError
from engine.models.families.common import (
    rotary_decoder,
    sliding_layers,
    with_attention_bias,
    with_experts,
    with_mixers,
    with_mlps,
    with_window,
    without_tower,
)
from engine.models.families.config_json import ORIGINAL, ConfigJson
from engine.protocol.spec import MixtureSpec, ModelSpec

MINISTRAL_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    ORIGINAL: 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def llama(config: ConfigJson) -> ModelSpec:
    spec = rotary_decoder(config.with_defaults(max_position_embeddings=2048))
    spec = with_attention_bias(spec, config)
    return with_mlps(spec, bias=bool(config.get("mlp_bias")))


def mistral(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096
    )
    return with_window(rotary_decoder(config), config, sliding_layers(config, lambda layer: True))


def ministral3(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(
        head_dim=128, max_position_embeddings=262144, rms_norm_eps=1e-5, sliding_window=None
    )
    config["rope_parameters"] = config.get("rope_parameters") or MINISTRAL_YARN
    given = config["rope_scaling"] = config.rope_parameters()
    given.pop("max_position_embeddings", None)  # It repeats the config's own.
    growth = float(given.pop("llama_4_scaling_beta", None) or 0)
    spec = mistral(config)
    rope = spec.attentions[0].rope
    assert rope is not None
    if growth and rope.kind == "longrope":
        raise StartupError("config.json: llama_4_scaling_beta is not supported with 'longrope'")
    if growth:
        rope = replace(rope, query_growth=growth, original_max_positions=given.size(ORIGINAL))
    return with_mixers(spec, rope=rope)


def mistral3(config: ConfigJson) -> ModelSpec:
    text = ConfigJson(config.get("text_config") or {}).with_defaults(model_type="mistral")
    family = text.choice("model_type", {"mistral": mistral, "ministral3": ministral3})
    return without_tower(family)(config)


def smollm3(config: ConfigJson) -> ModelSpec:
    """Some of its layers have no positions (NoPE)."""
    config = config.with_defaults(
        num_key_value_heads=4,
        max_position_embeddings=32768,
        rope_theta=2e6,
        tie_word_embeddings=True,
    )
    spec = llama(config)
    period = config.size("no_rope_layer_interval", 4)
    usual = [(layer + 1) % period for layer in range(len(spec.layers))]
    # Despite its name, the list marks the layers that have RoPE.
    without_rope = [not rotates for rotates in config.get("no_rope_layers") or usual]
    spec = with_mixers(spec, without_rope[: len(usual)], rope=None)
    if not config.get("use_sliding_window"):
        return spec
    return with_window(spec, config, sliding_layers(config, lambda layer: without_rope[layer]))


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
