"""Gemma-2 and Gemma-3, whose layers take turns to slide and to see everything."""

from dataclasses import replace

from engine.errors import StartupError
from engine.models.families.common import (
    HEAD_NORMS,
    SLIDES,
    rotary_decoder,
    sliding_layers,
    with_attention_bias,
    with_layers,
    with_mixers,
    with_window,
    without_tower,
)
from engine.models.families.config_json import ConfigJson
from engine.models.families.rope_parameters import read_rope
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
    by_type = config.get("rope_parameters") or {}
    if by_type.keys() - SLIDES.keys():
        raise StartupError(f"config.json: Gemma-3's rope_parameters must hold {', '.join(SLIDES)}")
    for_full_layers = {
        "rope_theta": config.get("rope_theta", 1e6),
        "rope_parameters": (by_type.get("full_attention") or {})
        | (config.get("rope_scaling") or {}),
        "rope_scaling": None,
    }
    for_sliding_layers = ConfigJson(
        rope_theta=config.get("rope_local_base_freq", 1e4),
        rope_parameters=by_type.get("sliding_attention"),
    )
    sliding = _sliding(config, full_every=config.size("sliding_window_pattern", 6))
    spec = _gemma(ConfigJson(config | for_full_layers), sliding)
    head_dim = spec.attentions[0].head_dim
    local = read_rope(for_sliding_layers.rope_parameters(), head_dim, spec.max_positions)
    if spec.long_rope_after or local.kind == "longrope":
        raise StartupError("config.json: rope_type 'longrope' is not supported for Gemma-3")
    spec = with_mixers(spec, sliding, rope=local)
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
        cap=_cap(config, "attn_logit_softcapping"),
    )
    spec = with_layers(
        spec,
        after_mixer_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        after_mlp_norm="post_feedforward_layernorm",
    )
    return replace(
        spec,
        norm="rms_plus_one",
        embedding_scale=spec.hidden_size**0.5,
        final_cap=_cap(config, "final_logit_softcapping"),
    )


def _cap(config: ConfigJson, key: str) -> float | None:
    return None if config.get(key) is None else config.number(key)
