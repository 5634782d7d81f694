"""GPT-2, which shares no key and no name with Llama."""

from engine.models.families.common import ACTIVATIONS
from engine.models.families.config_json import ConfigJson
from engine.protocol.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, Names


def gpt2(config: ConfigJson) -> ModelSpec:
    config.refuse("scale_attn_by_inverse_layer_idx", "add_cross_attention")
    config = config.with_defaults(activation_function="gelu_new")
    hidden = config.size("n_embd")
    heads = config.size("n_head")
    head_dim = hidden // heads
    attention = AttentionSpec(
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        scale=head_dim**-0.5 if config.get("scale_attn_weights", True) else 1,
        rope=None,
        qkv_bias=True,
        output_bias=True,
        qkv_names=("attn.c_attn",),
        output_name="attn.c_proj",
    )
    mlp = MlpSpec(
        inner_size=config.size("n_inner", 4 * hidden),
        activation=config.choice("activation_function", ACTIVATIONS),
        gated=False,
        bias=True,
        up_names=("mlp.c_fc",),
        down_name="mlp.c_proj",
    )
    layer = LayerSpec(mixer=attention, mlp=mlp, mixer_norm="ln_1", mlp_norm="ln_2")
    return ModelSpec(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        max_positions=config.size("n_positions", 1024),
        layers=(layer,) * config.size("n_layer"),
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        tied_head=bool(config.get("tie_word_embeddings", True)),
        names=Names(
            embedding="wte", positions="wpe", final_norm="ln_f", layers="h", transposed=True
        ),
    )
