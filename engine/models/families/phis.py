"""Phi-1 to Phi-4-mini, and Phi-3.5-MoE."""

from dataclasses import replace

from engine.models.families.common import (
    rotary_decoder,
    with_attention_bias,
    with_layers,
    with_mixers,
    with_mlps,
    with_window,
)
from engine.models.families.config_json import ORIGINAL, ConfigJson
from engine.models.families.llamas import mixtral
from engine.protocol.spec import ModelSpec, Names


def phi(config: ConfigJson) -> ModelSpec:
    config.refuse("qk_layernorm")
    config = config.with_defaults(
        max_position_embeddings=2048, hidden_act="gelu_new", partial_rotary_factor=0.5
    )
    spec = rotary_decoder(config, partial_rope=True)
    spec = with_layers(spec, is_parallel=True, mlp_norm=None)
    spec = with_mixers(spec, qkv_bias=True, output_bias=True, output_name="self_attn.dense")
    spec = with_mlps(spec, gated=False, bias=True, up_names=("mlp.fc1",), down_name="mlp.fc2")
    return replace(
        spec,
        norm="layer",
        norm_eps=config.number("layer_norm_eps", 1e-5),
        head_bias=True,
        names=Names(final_norm="model.final_layernorm"),
    )


def phi3(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=4096, rms_norm_eps=1e-5, rope_theta=1e4, **{ORIGINAL: 4096}
    )
    rope = config["rope_scaling"] = config.rope_parameters()
    if rope["rope_type"] in ("su", "yarn"):  # LongRoPE's names in the first Phi-3 configs.
        rope["rope_type"] = "longrope"
    spec = with_window(rotary_decoder(config, partial_rope=True), config)
    spec = with_mixers(spec, qkv_names=("self_attn.qkv_proj",))
    return with_mlps(spec, up_names=("mlp.gate_up_proj",))


def phimoe(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(num_experts=16, rope_theta=1e6)
    if config.size("num_experts_per_tok", 2) != 2:
        config.refuse("num_experts_per_tok")
    given = config["rope_scaling"] = config.rope_parameters()
    scales: dict = {}
    if given.choice("rope_type", {"default": False, "longrope": True}):
        scales = {"scale": given.number("short_mscale"), "long_scale": given.number("long_mscale")}
        del given["short_mscale"], given["long_mscale"]
    spec = with_attention_bias(mixtral(config), config)
    rope = spec.attentions[0].rope
    assert rope is not None
    spec = with_mixers(spec, rope=replace(rope, **scales))
    jitter = float(config.get("router_jitter_noise", 0.01))
    spec = with_mlps(spec, routing="sparsemixer", jitter=jitter)
    return replace(spec, norm="layer", head_bias=bool(config.get("lm_head_bias")))
