"""What family functions are built from: Llama's keys, and changes to all of a spec's layers."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from engine.errors import StartupError
from engine.models.families.config_json import ConfigJson
from engine.models.families.rope_parameters import read_rope
from engine.protocol.spec import (
    STATE_ROW,
    AttentionSpec,
    LayerSpec,
    MixtureSpec,
    MlpSpec,
    ModelSpec,
    RecurrenceSpec,
)

Family = Callable[[ConfigJson], ModelSpec]
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}
SLIDES = {"full_attention": False, "sliding_attention": True}
HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def rotary_decoder(
    config: ConfigJson, *, activation_key: str = "hidden_act", partial_rope: bool = False
) -> ModelSpec:
    """From the keys that every rotary family spells as Llama does. All its layers are alike."""
    config = config.with_defaults(hidden_act="silu", rope_theta=1e4)
    hidden = config.size("hidden_size")
    heads = config.size("num_attention_heads")
    kv_heads = read_kv_heads(config, heads)
    head_dim = config.size("head_dim", hidden // heads)
    max_positions = config.size("max_position_embeddings")
    rope = read_rope(config.rope_parameters(), head_dim, max_positions, partial=partial_rope)
    if rope.kind == "yarn":  # Users add YaRN to a config to reach past its stated length.
        max_positions = max(max_positions, int(rope.factor * rope.original_max_positions))
    layer = LayerSpec(
        mixer=AttentionSpec(
            heads=heads, kv_heads=kv_heads, head_dim=head_dim, scale=head_dim**-0.5, rope=rope
        ),
        mlp=MlpSpec(
            inner_size=config.size("intermediate_size"),
            activation=config.choice(activation_key, ACTIVATIONS),
        ),
    )
    return ModelSpec(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        max_positions=max_positions,
        layers=(layer,) * config.size("num_hidden_layers"),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        tied_head=bool(config.get("tie_word_embeddings")),
    )


def read_kv_heads(config: ConfigJson, heads: int) -> int:
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise StartupError(f"config.json: num_key_value_heads {kv_heads} must divide {heads} heads")
    return kv_heads


def without_tower(text_family: Family) -> Family:
    """The language model of a checkpoint that also sees images."""

    def family(config: ConfigJson) -> ModelSpec:
        spec = text_family(ConfigJson(config.get("text_config") or {}))
        return replace(spec, tied_head=bool(config.get("tie_word_embeddings", spec.tied_head)))

    return family


def with_layers(spec: ModelSpec, where: Iterable[bool] | None = None, **changes: Any) -> ModelSpec:
    """Change fields of every layer, or of those that `where` marks."""
    return _change(spec, where, lambda layer: replace(layer, **changes))


def with_mixers(spec: ModelSpec, where: Iterable[bool] | None = None, **changes: Any) -> ModelSpec:
    return _change(spec, where, lambda layer: replace(layer, mixer=_changed(layer.mixer, changes)))


def with_mlps(spec: ModelSpec, where: Iterable[bool] | None = None, **changes: Any) -> ModelSpec:
    return _change(spec, where, lambda layer: replace(layer, mlp=_changed(layer.mlp, changes)))


def with_attention_bias(spec: ModelSpec, config: ConfigJson) -> ModelSpec:
    has_bias = bool(config.get("attention_bias"))
    return with_mixers(spec, qkv_bias=has_bias, output_bias=has_bias)


def with_window(spec: ModelSpec, config: ConfigJson, where: list[bool] | None = None) -> ModelSpec:
    """A `sliding_window` that is null, or covers the context, changes nothing."""
    window = config.size("sliding_window", spec.max_positions)
    return spec if window >= spec.max_positions else with_mixers(spec, where, window=window)


def with_four_norms(spec: ModelSpec) -> ModelSpec:
    """One after each branch too, under Gemma's names."""
    return with_layers(
        spec,
        after_mixer_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        after_mlp_norm="post_feedforward_layernorm",
    )


def rope_by_layer_type(
    config: ConfigJson, *, full_theta: float, sliding_theta: float
) -> tuple[ConfigJson, ConfigJson]:
    """The config with the full layers' RoPE, and with the sliding layers'."""
    by_type = config.get("rope_parameters") or {}
    if by_type.keys() - SLIDES.keys():
        raise StartupError(
            f"config.json: this model's rope_parameters must hold {', '.join(SLIDES)}"
        )
    full = ConfigJson(
        config,
        rope_theta=config.get("rope_theta", full_theta),
        rope_parameters=(by_type.get("full_attention") or {}) | (config.get("rope_scaling") or {}),
        rope_scaling=None,
    )
    local = ConfigJson(
        full, rope_theta=sliding_theta, rope_parameters=by_type.get("sliding_attention")
    )
    if "longrope" in (each.rope_parameters()["rope_type"] for each in (full, local)):
        raise StartupError("config.json: rope_type 'longrope' is not supported for this model")
    return full, local


def with_own_rope(spec: ModelSpec, config: ConfigJson, where: list[bool]) -> ModelSpec:
    rope = read_rope(config.rope_parameters(), spec.attentions[0].head_dim, spec.max_positions)
    return with_mixers(spec, where, rope=rope)


def with_experts(
    spec: ModelSpec, mixture: MixtureSpec, where: list[bool] | None = None
) -> ModelSpec:
    return with_layers(spec, where, mlp=check_routing(mixture))


def check_routing(mixture: MixtureSpec) -> MixtureSpec:
    if mixture.top_k > mixture.experts:
        raise StartupError(f"config.json: num_experts_per_tok can be {mixture.experts} at most")
    size, rest = divmod(mixture.experts, mixture.groups)
    if mixture.kept_groups < mixture.groups and (
        rest or size < 2 or mixture.top_k > size * mixture.kept_groups
    ):
        raise StartupError(
            f"config.json: n_group {mixture.groups} must cut the {mixture.experts} experts into "
            f"equal groups of two or more, and topk_group {mixture.kept_groups} of those must "
            f"hold the {mixture.top_k} that a token has"
        )
    return mixture


def check_recurrences(spec: ModelSpec) -> ModelSpec:
    if not spec.attentions:
        raise StartupError("config.json: a model without any attention layer is not supported")
    for mixer in {layer.mixer for layer in spec.layers if isinstance(layer.mixer, RecurrenceSpec)}:
        if mixer.heads % mixer.key_heads:
            raise StartupError(
                f"config.json: a recurrence's {mixer.key_heads} key heads or groups must divide "
                f"its {mixer.heads} heads"
            )
        if mixer.key_dim > STATE_ROW:
            raise StartupError(
                f"config.json: a recurrence's keys or state size can be {STATE_ROW} at most; "
                f"got {mixer.key_dim}"
            )
    return spec


def sliding_layers(config: ConfigJson, by_default: Callable[[int], bool]) -> list[bool]:
    return layer_kinds(config, SLIDES, by_default)


def layer_kinds(
    config: ConfigJson,
    kinds: dict[str, bool],
    by_default: Callable[[int], bool],
    key: str = "layer_types",
) -> list[bool]:
    """By the list under `key`, or without one by the family's own rule."""
    layers = config.size("num_hidden_layers")
    types = config.get(key)
    if types is None:
        return [by_default(layer) for layer in range(layers)]
    if len(types) != layers:
        raise StartupError(f"config.json: {key} lists {len(types)} layers, not {layers}")
    return [ConfigJson({key: kind}).choice(key, kinds) for kind in types]


def _changed(half: Any, changes: dict[str, Any]) -> Any:
    return half and replace(half, **changes)


def _change(
    spec: ModelSpec, where: Iterable[bool] | None, change: Callable[[LayerSpec], LayerSpec]
) -> ModelSpec:
    marks = [True] * len(spec.layers) if where is None else where
    marked = zip(spec.layers, marks, strict=True)
    return replace(spec, layers=tuple(change(layer) if mark else layer for layer, mark in marked))
