"""Nemotron-H and Nemotron-3. A layer is one of Mamba-2, attention, an MLP or a mixture."""

import math
from collections.abc import Callable

from engine.errors import StartupError
from engine.models.families.common import (
    ACTIVATIONS,
    check_recurrences,
    check_routing,
    read_kv_heads,
)
from engine.models.families.config_json import ConfigJson
from engine.protocol.spec import (
    AttentionSpec,
    LayerSpec,
    MambaSpec,
    MixtureSpec,
    MlpSpec,
    ModelSpec,
    Names,
)

OLDER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}


def nemotron_h(config: ConfigJson) -> ModelSpec:
    renamed = {key: config[older] for older, key in OLDER_KEYS.items() if older in config}
    config = ConfigJson(config | renamed)
    config = config.with_defaults(mlp_hidden_act="relu2", mamba_hidden_act="silu")
    config.refuse("sliding_window")
    key = "layers_block_type" if config.get("layers_block_type") else "hybrid_override_pattern"
    kinds = config.get(key) or "ME*-"
    layers = {kind: ConfigJson({key: kind}).choice(key, LAYERS)(config) for kind in set(kinds)}
    spec = ModelSpec(
        vocab_size=config.size("vocab_size"),
        hidden_size=config.size("hidden_size"),
        max_positions=config.size("max_position_embeddings", 4096),
        layers=tuple(layers[kind] for kind in kinds),
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        tied_head=bool(config.get("tie_word_embeddings")),
        names=Names(embedding="model.embeddings", final_norm="model.norm_f"),
    )
    return check_recurrences(spec)


def _mamba(config: ConfigJson) -> LayerSpec:
    config.choice("mamba_hidden_act", dict.fromkeys(["silu", "swish"]))
    mixer = MambaSpec(
        heads=config.size("mamba_num_heads", 128),
        key_heads=config.size("n_groups", 8),
        key_dim=config.size("ssm_state_size", 128),
        value_dim=config.size("mamba_head_dim", 64),
        taps=config.size("conv_kernel", 4),
        name="mixer",
        bias=bool(config.get("use_bias")),
        conv_bias=bool(config.get("use_conv_bias", True)),
        step_limits=_step_limits(config),
    )
    return LayerSpec(mixer=mixer, mlp=None, mixer_norm="norm")


def _step_limits(config: ConfigJson) -> tuple[float, float]:
    """JSON has no infinity, so transformers writes an object for it."""
    match given := config.get("time_step_limit") or [0, math.inf]:
        case [int() | float() as low, {"__float__": "Infinity"}] if low >= 0:
            return float(low), math.inf
        case [int() | float() as low, int() | float() as high] if 0 <= low <= high:
            return float(low), float(high)
    raise StartupError(
        f"config.json: time_step_limit must be two rising numbers from 0 on; got {given!r:.100}"
    )


def _attention(config: ConfigJson) -> LayerSpec:
    """It has no positions, whatever the config says of RoPE."""
    config = config.with_defaults(num_key_value_heads=8)
    heads = config.size("num_attention_heads", 32)
    kv_heads = read_kv_heads(config, heads)
    head_dim = config.size("head_dim", 128)
    mixer = AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=None,
        qkv_names=("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
        output_name="mixer.o_proj",
    )
    return LayerSpec(mixer=mixer, mlp=None, mixer_norm="norm")


def _dense(config: ConfigJson) -> LayerSpec:
    mlp = _mlp(config, "mixer", config.size("intermediate_size", 21504))
    return LayerSpec(mixer=None, mlp=mlp, mlp_norm="norm")


def _mixture(config: ConfigJson) -> LayerSpec:
    latent_size = config.size("moe_latent_size") if config.get("moe_latent_size") else None
    if latent_size:
        config.refuse("mlp_bias")
    shared_size = config.size("moe_shared_expert_intermediate_size", 7688)
    mixture = MixtureSpec(
        experts=config.size("n_routed_experts", 8),
        top_k=config.size("num_experts_per_tok", 2),
        inner_size=config.size("moe_intermediate_size", 7688),
        activation=config.choice("mlp_hidden_act", ACTIVATIONS),
        routing="top_sigmoid" if config.get("norm_topk_prob", True) else "sigmoid",
        groups=config.size("n_group", 1),
        kept_groups=config.size("topk_group", 1),
        scale=config.number("routed_scaling_factor", 1.0),
        float32_scores=True,
        shared=_mlp(config, "mixer.shared_experts", shared_size),
        latent_size=latent_size,
        name="mixer",
        expert_names=("up_proj", "down_proj"),
    )
    return LayerSpec(mixer=None, mlp=check_routing(mixture), mlp_norm="norm")


def _mlp(config: ConfigJson, name: str, inner_size: int) -> MlpSpec:
    return MlpSpec(
        inner_size=inner_size,
        activation=config.choice("mlp_hidden_act", ACTIVATIONS),
        gated=False,
        bias=bool(config.get("mlp_bias")),
        up_names=(f"{name}.up_proj",),
        down_name=f"{name}.down_proj",
    )


# By a letter of the pattern, or by either name that the list has had.
LAYERS: dict[str, Callable[[ConfigJson], LayerSpec]] = {
    **dict.fromkeys(["M", "mamba", "linear_attention"], _mamba),
    **dict.fromkeys(["*", "attention", "full_attention"], _attention),
    **dict.fromkeys(["-", "mlp"], _dense),
    **dict.fromkeys(["E", "moe"], _mixture),
}
