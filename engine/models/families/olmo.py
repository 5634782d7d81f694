"""OLMo 3, whose norms follow its branches, and none comes before them."""

from engine.models.families.common import (
    HEAD_NORMS,
    SLIDES,
    rope_by_layer_type,
    rotary_decoder,
    sliding_layers,
    with_attention_bias,
    with_four_norms,
    with_layers,
    with_mixers,
    with_own_rope,
    with_window,
)
from engine.models.families.config_json import ConfigJson
from engine.protocol.spec import ModelSpec

THETA = 5e5


def olmo3(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=2048, rms_norm_eps=1e-5, sliding_window=4096, rope_theta=THETA
    )
    flat = config.get("rope_parameters") or {}
    if flat and flat.keys().isdisjoint(SLIDES):  # As transformers 5.0 saved the full layers'.
        config["rope_theta"] = flat.get("rope_theta", config["rope_theta"])
        config["rope_parameters"] = {"full_attention": flat}
    full, local = rope_by_layer_type(config, full_theta=THETA, sliding_theta=config["rope_theta"])
    sliding = sliding_layers(config, lambda layer: (layer + 1) % 4 > 0)
    spec = with_window(rotary_decoder(full), config, sliding)
    spec = with_own_rope(spec, local, sliding)
    spec = with_attention_bias(spec, config)
    spec = with_mixers(spec, head_norm_names=HEAD_NORMS, norms_span_heads=True)
    return with_layers(with_four_norms(spec), mixer_norm=None, mlp_norm=None)
