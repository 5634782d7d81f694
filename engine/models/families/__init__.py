"""Each family is a function from `config.json` to a `ModelSpec`, with transformers' defaults."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from engine.errors import StartupError
from engine.models.families.config_json import ORIGINAL, Settings, is_fp8, read_rope
from engine.protocol.spec import Mixture, ModelSpec, Names

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
SLIDES = {"full_attention": False, "sliding_attention": True}
GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
ALL_BIASES = frozenset({"qkv", "output", "mlp", "head"})
HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
MIXTRAL_NAMES = Names(mixture="block_sparse_moe", expert=("w1", "w3", "w2"))
GEMMA_NAMES = Names(
    mlp_norm="pre_feedforward_layernorm",
    branch_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
)


def read_spec(folder: Path) -> ModelSpec:
    """Describe the model in a folder, or name what keeps it from running."""
    path = folder / "config.json"
    try:
        config = Settings(json.loads(path.read_bytes()))
        if config.get("model_type") == "phi3small":
            raise StartupError("Phi-3-small's block-sparse attention is not supported")
        architectures = config.get("architectures") or []
        if architectures and not any(name.endswith(GENERATORS) for name in architectures):
            raise StartupError(f"{architectures[0]} is not supported: use a causal language model")
        if config.get("is_causal") is False:
            raise StartupError("config.json: is_causal=False is not supported")
        try:
            family = config.choice("model_type", FAMILIES)
        except StartupError as error:
            raise StartupError(f"can't run {', '.join(architectures) or folder}: {error}") from None
        dtype = config.get("dtype") or config.get("torch_dtype")
        return replace(family(config), checkpoint_dtype=dtype, fp8=is_fp8(config))
    except (OSError, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise StartupError(f"{path} is not a readable model config: {error}") from error


def llama(config: Settings) -> ModelSpec:
    spec = _common(config.with_defaults(max_position_embeddings=2048))
    return replace(spec, biases=_biases(config, "attention_bias", "mlp_bias"))


def mistral(config: Settings) -> ModelSpec:
    config = config.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096
    )
    spec = _common(config)
    return _slide(spec, config, _sliding_layers(config, lambda layer: True))


def mixtral(config: Settings) -> ModelSpec:
    config = _mixtral_defaults(config, experts=8)
    return _with_mixtral_experts(_common(config), config, "top_softmax")


def qwen2(config: Settings) -> ModelSpec:
    config = _qwen_defaults(config).with_defaults(num_key_value_heads=32, max_window_layers=28)
    sliding = _sliding_layers(config, lambda layer: layer >= config["max_window_layers"])
    return replace(_slide(_common(config), config, sliding), biases=frozenset({"qkv"}))


def qwen3(config: Settings) -> ModelSpec:
    spec = qwen2(config.with_defaults(head_dim=128))
    biases = _biases(config, "attention_bias")
    return replace(spec, biases=biases, names=Names(head_norms=HEAD_NORMS))


def qwen3_moe(config: Settings) -> ModelSpec:
    config = _qwen_defaults(config).with_defaults(num_key_value_heads=4)
    spec = _common(config)
    step, listed = config.size("decoder_sparse_step", 1), config.get("mlp_only_layers") or []
    mixture = Mixture(
        experts=config.size("num_local_experts", config.get("num_experts", 128)),
        top_k=config.size("num_experts_per_tok", 8),
        inner_size=config.size("moe_intermediate_size", 768),
        routing="top_softmax" if config.get("norm_topk_prob") else "softmax",
        dense_layers=frozenset(i for i in range(spec.layers) if i in listed or (i + 1) % step),
    )
    spec = _mix(_slide(spec, config, [True] * spec.layers), mixture)
    biases = _biases(config, "attention_bias")
    return replace(spec, biases=biases, names=Names(head_norms=HEAD_NORMS))


def gemma2(config: Settings) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=8192, attn_logit_softcapping=50.0, final_logit_softcapping=30.0
    )
    return _gemma(config, full_every=2)


def gemma3_text(config: Settings) -> ModelSpec:
    # transformers reads this cap and never applies it, so there is no result to agree with.
    config.refuse("attn_logit_softcapping")
    config = config.with_defaults(max_position_embeddings=131072, vocab_size=262208)
    by_type = config.get("rope_parameters") or {}
    if by_type.keys() - SLIDES.keys():
        raise StartupError(f"config.json: Gemma-3's rope_parameters must hold {', '.join(SLIDES)}")
    full = (by_type.get("full_attention") or {}) | (config.get("rope_scaling") or {})
    full_config = Settings(rope_theta=config.get("rope_theta", 1e6), rope_parameters=full)
    local_config = Settings(
        rope_theta=config.get("rope_local_base_freq", 1e4),
        rope_parameters=by_type.get("sliding_attention"),
    )
    period = config.size("sliding_window_pattern", 6)
    spec = _gemma(Settings(config | full_config | {"rope_scaling": None}), period)
    local = read_rope(local_config.rope_parameters(), spec.head_dim, spec.max_positions)
    if spec.long_rope_after or local.kind == "longrope":
        raise StartupError("config.json: rope_type 'longrope' is not supported for Gemma-3")
    sliding = _sliding_layers(config, lambda layer: (layer + 1) % period > 0)
    ropes = tuple(local if slides else spec.ropes[0] for slides in sliding)
    return replace(spec, ropes=ropes, names=replace(GEMMA_NAMES, head_norms=HEAD_NORMS))


def gemma3(config: Settings) -> ModelSpec:
    """The language model of a checkpoint that also has a vision tower."""
    spec = gemma3_text(Settings(config.get("text_config") or {}))
    return replace(spec, tied_head=bool(config.get("tie_word_embeddings", True)))


def phi(config: Settings) -> ModelSpec:
    config.refuse("qk_layernorm")
    config = config.with_defaults(
        max_position_embeddings=2048, hidden_act="gelu_new", partial_rotary_factor=0.5
    )
    names = Names(
        final_norm="model.final_layernorm",
        output="self_attn.dense",
        mlp_norm=None,
        up=("mlp.fc1",),
        down="mlp.fc2",
    )
    spec, eps = _common(config, partial_rope=True), config.number("layer_norm_eps", 1e-5)
    return replace(spec, norm="layer", norm_eps=eps, gated=False, biases=ALL_BIASES, names=names)


def phi3(config: Settings) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=4096, rms_norm_eps=1e-5, rope_theta=1e4, **{ORIGINAL: 4096}
    )
    rope = config["rope_scaling"] = config.rope_parameters()
    if rope["rope_type"] in ("su", "yarn"):  # LongRoPE's names in the first Phi-3 configs.
        rope["rope_type"] = "longrope"
    spec = _common(config, partial_rope=True)
    names = Names(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",))
    return replace(_slide(spec, config, [True] * spec.layers), names=names)


def phimoe(config: Settings) -> ModelSpec:
    config = _mixtral_defaults(config, experts=16)
    if config.size("num_experts_per_tok", 2) != 2:
        config.refuse("num_experts_per_tok")
    given = config["rope_scaling"] = config.rope_parameters()
    scales = {}
    if given.choice("rope_type", {"default": False, "longrope": True}):
        scales = {"scale": given.number("short_mscale"), "long_scale": given.number("long_mscale")}
        del given["short_mscale"], given["long_mscale"]
    spec = _common(config)
    jitter = float(config.get("router_jitter_noise", 0.01))
    return replace(
        _with_mixtral_experts(spec, config, "sparsemixer", jitter),
        ropes=tuple(replace(rope, **scales) for rope in spec.ropes),  # type: ignore
        norm="layer",
        biases=_biases(config, "attention_bias", "lm_head_bias"),
    )


def gpt2(config: Settings) -> ModelSpec:
    config.refuse("scale_attn_by_inverse_layer_idx", "add_cross_attention")
    config = config.with_defaults(activation_function="gelu_new")
    hidden, heads, layers = config.size("n_embd"), config.size("n_head"), config.size("n_layer")
    names = Names(
        embedding="wte",
        positions="wpe",
        final_norm="ln_f",
        layers="h",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        output="attn.c_proj",
        mlp_norm="ln_2",
        up=("mlp.c_fc",),
        down="mlp.c_proj",
        transposed=True,
    )
    return ModelSpec(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        inner_size=config.size("n_inner", 4 * hidden),
        layers=layers,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        max_positions=config.size("n_positions", 1024),
        attention_scale=(hidden // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1,
        windows=(None,) * layers,
        ropes=(None,) * layers,
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        activation=config.choice("activation_function", ACTIVATIONS),
        gated=False,
        biases=ALL_BIASES - {"head"},
        tied_head=bool(config.get("tie_word_embeddings", True)),
        names=names,
    )


FAMILIES: dict[str, Callable[[Settings], ModelSpec]] = {
    family.__name__: family
    for family in (
        *(llama, mistral, mixtral, qwen2, qwen3, qwen3_moe),
        *(gemma2, gemma3, gemma3_text, phi, phi3, phimoe, gpt2),
    )
}


def _common(config: Settings, act_key: str = "hidden_act", partial_rope: bool = False) -> ModelSpec:
    """The keys that every rotary family spells as Llama does."""
    config = config.with_defaults(hidden_act="silu", rope_theta=1e4)
    hidden, layers = config.size("hidden_size"), config.size("num_hidden_layers")
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise StartupError(f"config.json: num_key_value_heads {kv_heads} must divide {heads} heads")
    head_dim = config.size("head_dim", hidden // heads)
    max_positions = config.size("max_position_embeddings")
    rope = read_rope(config.rope_parameters(), head_dim, max_positions, partial_rope)
    if rope.kind == "yarn":  # Users add YaRN to a config to reach past its stated length.
        max_positions = max(max_positions, int(rope.factor * rope.original_max_positions))
    return ModelSpec(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        inner_size=config.size("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=max_positions,
        attention_scale=head_dim**-0.5,
        windows=(None,) * layers,
        ropes=(rope,) * layers,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        activation=config.choice(act_key, ACTIVATIONS),
        tied_head=bool(config.get("tie_word_embeddings")),
    )


def _gemma(config: Settings, full_every: int) -> ModelSpec:
    config.refuse("use_bidirectional_attention")
    config = config.with_defaults(
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        hidden_activation="gelu_pytorch_tanh",
        sliding_window=4096,
        tie_word_embeddings=True,
    )
    spec = _common(config, "hidden_activation")
    attention_cap, final_cap = (
        None if config.get(key) is None else config.number(key)
        for key in ("attn_logit_softcapping", "final_logit_softcapping")
    )
    return replace(
        _slide(spec, config, _sliding_layers(config, lambda layer: (layer + 1) % full_every > 0)),
        attention_scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        attention_cap=attention_cap,
        final_cap=final_cap,
        norm="rms_plus_one",
        biases=_biases(config, "attention_bias"),
        embedding_scale=spec.hidden_size**0.5,
        names=GEMMA_NAMES,
    )


def _qwen_defaults(config: Settings) -> Settings:
    config.refuse("dual_chunk_attention_config")
    config = config.with_defaults(max_position_embeddings=32768, sliding_window=4096)
    if not config.get("use_sliding_window"):
        config["sliding_window"] = None
    return config


def _mixtral_defaults(config: Settings, experts: int) -> Settings:
    return config.with_defaults(
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        rope_theta=1e6,
        num_local_experts=config.get("num_experts", experts),
    )


def _with_mixtral_experts(
    spec: ModelSpec, config: Settings, routing: str, jitter: float = 0.0
) -> ModelSpec:
    mixture = Mixture(
        experts=config.size("num_local_experts"),
        top_k=config.size("num_experts_per_tok", 2),
        inner_size=spec.inner_size,
        routing=routing,
        jitter=jitter,
    )
    return replace(_mix(_slide(spec, config, [True] * spec.layers), mixture), names=MIXTRAL_NAMES)


def _mix(spec: ModelSpec, mixture: Mixture) -> ModelSpec:
    if mixture.top_k > mixture.experts:
        raise StartupError(f"config.json: num_experts_per_tok can be {mixture.experts} at most")
    return replace(spec, mixture=mixture)


def _biases(config: Settings, *switches: str) -> frozenset[str]:
    places = {"attention_bias": ("qkv", "output"), "mlp_bias": ("mlp",), "lm_head_bias": ("head",)}
    return frozenset(place for key in switches if config.get(key) for place in places[key])


def _sliding_layers(config: Settings, by_default: Callable[[int], bool]) -> list[bool]:
    layers, types = config.size("num_hidden_layers"), config.get("layer_types")
    if types is None:
        return [by_default(layer) for layer in range(layers)]
    if len(types) != layers:
        raise StartupError(f"config.json: layer_types lists {len(types)} layers, not {layers}")
    return [Settings(layer_types=kind).choice("layer_types", SLIDES) for kind in types]


def _slide(spec: ModelSpec, config: Settings, sliding: Iterable[bool]) -> ModelSpec:
    window = config.size("sliding_window", spec.max_positions)
    if window >= spec.max_positions:
        return spec
    return replace(spec, windows=tuple(window if slides else None for slides in sliding))
