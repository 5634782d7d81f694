"""Gemma-2 and Gemma-3, whose layers take turns to slide and to see everything."""

from dataclasses import replace

from engine.models.families.common import (
    HEAD_NORMS,
    rope_by_layer_type,
    rotary_decoder,
    sliding_layers,
    with_attention_bias,
    with_four_norms,
    with_mixers,
    with_own_rope,
    with_window,
    without_tower,
)
from engine.models.families.config_json import ConfigJson
from engine.protocol.spec import ModelSpec


def gemma2(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=8192, attn_logit_softcapping=50.0, final_logit_softcapping=30.0
    )
    return _gemma(config, _sliding(config, full_every=2))


def gemma3_text(config: ConfigJson) -> ModelSpec:
    # transformers reads this cap and never applies it, so there is no result to agree with.
    config.refuse("attn_logit_softcapping")
    config = config.with_defaults(max_position_embeddings=131072, vocab_size=262208)
    local_theta = config.get("rope_local_base_freq", 1e4)
    full, local = rope_by_layer_type(config, full_theta=1e6, sliding_theta=local_theta)
    sliding = _sliding(config, full_every=config.size("sliding_window_pattern", 6))
    spec = with_own_rope(_gemma(full, sliding), local, sliding)
    return with_mixers(spec, head_norm_names=HEAD_NORMS)


def gemma3(config: ConfigJson) -> ModelSpec:
    return without_tower(gemma3_text)(config.with_defaults(tie_word_embeddings=True))


def _sliding(config: ConfigJson, *, full_every: int) -> list[bool]:
    return sliding_layers(config, lambda layer: (layer + 1) % full_every > 0)


def _gemma(config: ConfigJson, sliding: list[bool]) -> ModelSpec:
    config.refuse("use_bidirectional_attention")
    config = config.with_defaults(
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        hidden_activation="gelu_pytorch_tanh",
        sliding_window=4096,
        tie_word_embeddings=True,
    )
    spec = rotary_decoder(config, activation_key="hidden_activation")
    spec = with_window(spec, config, sliding)
    spec = with_attention_bias(spec, config)
    spec = with_mixers(
        spec,
        scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        cap=config.optional_number("attn_logit_softcapping"),
    )
    return replace(
        with_four_norms(spec),
        norm="rms_plus_one",
        embedding_scale=spec.hidden_size**0.5,
        final_cap=config.optional_number("final_logit_softcapping"),
    )
