"""Muse Glimmer: gated attention, with positions only in the layers that slide."""

from dataclasses import replace

from engine.errors import StartupError
from engine.models.families.common import (
    rotary_decoder,
    sliding_layers,
    with_four_norms,
    with_mixers,
    with_window,
)
from engine.models.families.config_json import ConfigJson
from engine.protocol.spec import ModelSpec


def muse_glimmer_text(config: ConfigJson) -> ModelSpec:
    config.refuse("attention_bias")
    config = config.with_defaults(
        num_key_value_heads=2,
        head_dim=128,
        hidden_activation="silu",
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        sliding_window=2048,
    )
    spec = rotary_decoder(config, activation_key="hidden_activation")
    layers = len(spec.layers)
    usual = [(layers - 1 - layer) % 4 > 0 for layer in range(layers)]
    spec = with_window(spec, config, sliding_layers(config, lambda layer: usual[layer]))
    theta = config.rope_parameters().get("rope_theta") or 1e4
    thetas = config.get("layer_rope_theta") or [theta * slides for slides in usual]
    if len(thetas) != layers or set(thetas) - {0, theta}:
        raise StartupError(f"config.json: layer_rope_theta must be 0 or {theta} for each layer")
    spec = with_mixers(spec, [not each for each in thetas], rope=None)
    spec = with_mixers(
        spec,
        scale=spec.attentions[0].scale * config.number("qk_scale_factor", 3.87),
        gate_name="self_attn.gate_proj",
        bare_head_norms=True,
    )
    return replace(
        with_four_norms(spec),
        norm="rms_plus_one",
        after_norm_eps=config.number("post_norm_eps", 1e-8),
        final_norm="rms",
        norms_embedding=True,
        logit_scale=config.number("output_multiplier", 26**-0.5),
        final_cap=config.number("final_logit_softcapping", 20.0),
    )
