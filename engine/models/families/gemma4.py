"""Gemma-4. Its full layers have larger heads than its sliding ones, and fewer of them for KV."""

from dataclasses import replace

from engine.errors import StartupError
from engine.models.families.common import (
    ACTIVATIONS,
    HEAD_NORMS,
    check_routing,
    read_kv_heads,
    rope_by_layer_type,
    rotary_decoder,
    sliding_layers,
    with_attention_bias,
    with_four_norms,
    with_layers,
    with_mlps,
    with_window,
    without_tower,
)
from engine.models.families.config_json import ConfigJson
from engine.models.families.rope_parameters import read_rope
from engine.protocol.spec import (
    MTP,
    AttentionSpec,
    LayerInputsSpec,
    MixtureSpec,
    ModelSpec,
    Names,
)

ROPES = {
    "sliding_attention": {"rope_type": "default"},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
}
VALUES_FROM_KEYS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.k_proj")


def gemma4(config: ConfigJson) -> ModelSpec:
    return without_tower(gemma4_text)(config.with_defaults(tie_word_embeddings=True))


def gemma4_unified(config: ConfigJson) -> ModelSpec:
    return without_tower(gemma4_unified_text)(config.with_defaults(tie_word_embeddings=True))


def gemma4_unified_text(config: ConfigJson) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=262144, sliding_window=1024)
    return gemma4_text(ConfigJson(config, hidden_size_per_layer_input=0, enable_moe_block=False))


def gemma4_text(config: ConfigJson) -> ModelSpec:
    if config.get("use_bidirectional_attention") != "vision":  # That one is for images alone.
        config.refuse("use_bidirectional_attention")
    config = config.with_defaults(
        vocab_size=262144,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        hidden_activation="gelu_pytorch_tanh",
        max_position_embeddings=131072,
        sliding_window=512,
        tie_word_embeddings=True,
        hidden_size_per_layer_input=256,
    )
    config["rope_parameters"] = config.get("rope_parameters") or ROPES
    full, local = rope_by_layer_type(config, full_theta=1e6, sliding_theta=1e4)
    sliding = sliding_layers(config, lambda layer: (layer + 1) % 6 > 0)
    sliding[-1] = False  # transformers insists.
    spec = rotary_decoder(local, activation_key="hidden_activation")
    layers = [
        replace(layer, mixer=_attention(local if slides else full, index, slides=slides))
        for index, (layer, slides) in enumerate(zip(spec.layers, sliding, strict=True))
    ]
    spec = with_window(replace(spec, layers=tuple(layers)), config, sliding)
    spec = with_four_norms(with_attention_bias(spec, config))
    spec = with_layers(spec, side_experts=_experts(config), scalar_name="layer_scalar")
    return replace(
        _with_shared_kv(spec, config, sliding),
        embedding_scale=spec.hidden_size**0.5,
        layer_inputs=_layer_inputs(config),
        final_cap=config.optional_number("final_logit_softcapping"),
    )


def _attention(config: ConfigJson, layer: int, *, slides: bool) -> AttentionSpec:
    config = ConfigJson(config | _own_sizes(config, layer, slides=slides))
    heads = config.size("num_attention_heads")
    head_dim = config.size("head_dim")
    rope = read_rope(config.rope_parameters(), head_dim, config.size("max_position_embeddings"))
    mixer = AttentionSpec(
        heads=heads,
        kv_heads=read_kv_heads(config, heads),
        head_dim=head_dim,
        scale=1.0,
        rope=rope,
        head_norm_names=HEAD_NORMS,
        norms_values=True,
    )
    has_no_values = config.get("attention_k_eq_v") and not slides
    return replace(mixer, qkv_names=VALUES_FROM_KEYS) if has_no_values else mixer


def _own_sizes(config: ConfigJson, layer: int, *, slides: bool) -> ConfigJson:
    """Published configs give those of the full layers, and transformers saves each layer's."""
    if "per_layer_config" in config:
        by_layer = {int(index): own for index, own in (config["per_layer_config"] or {}).items()}
        own = ConfigJson(by_layer.get(layer, {}))
        if others := own.keys() - {"head_dim", "num_key_value_heads"}:
            raise StartupError(
                f"config.json: per_layer_config can't set {', '.join(sorted(others))}"
            )
        return own
    if slides:
        return ConfigJson()
    own = ConfigJson(head_dim=config.size("global_head_dim", 512))
    if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
        own["num_key_value_heads"] = config.size("num_global_key_value_heads")
    return own


def _with_shared_kv(spec: ModelSpec, config: ConfigJson, sliding: list[bool]) -> ModelSpec:
    """The last layers read the keys and values of the last layer of their kind before them all."""
    if not config.get("num_kv_shared_layers"):
        return spec
    first = max(len(sliding) - config.size("num_kv_shared_layers"), 0)
    owners = {slides: index for index, slides in enumerate(sliding[:first])}
    layers = list(spec.layers)
    mixers = spec.attentions
    unread: list[str] = []  # Published checkpoints still hold these layers' own matrices.
    for index in range(first, len(layers)):
        owner = owners.get(sliding[index])
        if owner is None or mixers[owner] != mixers[index]:
            raise StartupError(
                f"config.json: with num_kv_shared_layers={config['num_kv_shared_layers']}, layer "
                f"{index} has no layer like it to share with"
            )
        layers[index] = replace(layers[index], mixer=replace(mixers[index], kv_layer=owner))
        unread += [f"model.layers.{index}.self_attn.{kind}_" for kind in "kv"]
    spec = replace(spec, layers=tuple(layers), names=Names(unread=(MTP, *unread)))
    if not config.get("use_double_wide_mlp"):
        return spec
    sharing = [index >= first for index in range(len(layers))]
    return with_mlps(spec, sharing, inner_size=2 * config.size("intermediate_size"))


def _experts(config: ConfigJson) -> MixtureSpec | None:
    if not config.get("enable_moe_block"):
        return None
    mixture = MixtureSpec(
        experts=config.size("num_experts"),
        top_k=config.size("top_k_experts"),
        inner_size=config.size("moe_intermediate_size", config.get("expert_intermediate_size")),
        activation=config.choice("hidden_activation", ACTIVATIONS),
        routing="top_softmax",
        name="",
    )
    return check_routing(mixture)


def _layer_inputs(config: ConfigJson) -> LayerInputsSpec | None:
    if not config["hidden_size_per_layer_input"]:
        return None
    config.with_defaults(vocab_size_per_layer_input=262144).require(
        vocab_size_per_layer_input=config["vocab_size"]
    )
    activation = config.choice("hidden_activation", ACTIVATIONS)
    return LayerInputsSpec(size=config.size("hidden_size_per_layer_input"), activation=activation)
