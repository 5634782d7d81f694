"""Phi-3-small, with block-sparse attention and muP's scales. The defaults are Microsoft's."""

from dataclasses import replace

from engine.errors import StartupError
from engine.models.families.common import rotary_decoder, with_mixers, with_mlps
from engine.models.families.config_json import ConfigJson
from engine.protocol.spec import BlockPattern, ModelSpec, Names

# Places in its vocabulary that it was never trained on.
DUMMY_IDS = [100256, *range(100258, 100261), 100264, 100265, *range(100267, 100352)]


def phi3small(config: ConfigJson) -> ModelSpec:
    config.require(hidden_act="gegelu", ff_dim_multiplier=None, rope_position_scale=1)
    config = config.with_defaults(
        num_key_value_heads=8,
        max_position_embeddings=8192,
        dense_attention_every_n_layers=2,
        mup_use_scaling=True,
        dummy_token_indices=DUMMY_IDS,
    )
    given = ConfigJson(config.get("rope_scaling") or {})
    mscales = ConfigJson({key: given.pop(key, None) for key in ("short_mscale", "long_mscale")})
    if given.get("type") == "su":
        given["type"] = "longrope"
    as_llama = ConfigJson(
        config,
        hidden_act="silu",
        intermediate_size=config.size("ff_intermediate_size", 14336),
        rope_theta=config.number("rope_embedding_base", 1e6),
        rope_scaling=given,
    )
    spec = rotary_decoder(as_llama)
    first = spec.attentions[0]
    rope = first.rope
    if rope and rope.kind == "longrope":
        long_scale = mscales.number("long_mscale", rope.long_scale)
        rope = replace(rope, scale=mscales.number("short_mscale", 1.0), long_scale=long_scale)
    scale = config.number("mup_attn_multiplier", 1.0) / first.head_dim
    spec = with_mixers(
        spec,
        scale=scale if config["mup_use_scaling"] else first.scale,
        rope=rope,
        qkv_bias=True,
        output_bias=True,
        qkv_names=("self_attn.query_key_value",),
        by_kv_head=True,
        output_name="self_attn.dense",
    )
    period = config["dense_attention_every_n_layers"]
    sparse = [not period or (layer + 1) % period > 0 for layer in range(len(spec.layers))]
    spec = with_mixers(spec, sparse, pattern=_pattern(config, first.heads))
    spec = with_mlps(
        spec,
        activation="clamped",
        limit=config.number("gegelu_limit", 20.0),
        interleaved=True,
        bias=True,
        up_names=("mlp.up_proj",),
    )
    return replace(
        spec,
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        embedding_scale=config.number("mup_embedding_multiplier", 10.0),
        tied_head=bool(config.get("tie_word_embeddings", True)),
        logit_scale=1 / config.number("mup_width_multiplier", 8.0),
        masked_ids=_masked_ids(config, spec.vocab_size),
        names=Names(final_norm="model.final_layernorm"),
    )


def _pattern(config: ConfigJson, heads: int) -> BlockPattern:
    stride = config.size("blocksparse_vert_stride", 8)
    return BlockPattern(
        size=config.size("blocksparse_block_size", 64),
        latest=config.size("blocksparse_num_local_blocks", 16),
        stride=stride,
        head_step=0 if config.get("blocksparse_homo_head_pattern") else max(stride // heads, 1),
    )


def _masked_ids(config: ConfigJson, vocab_size: int) -> tuple[int, ...]:
    ids = config["dummy_token_indices"] or []
    if not all(type(each) is int and each >= 0 for each in ids):
        raise StartupError(f"config.json: dummy_token_indices must be token ids; got {ids!r:.100}")
    return tuple(each for each in ids if each < vocab_size)
