"""Tiny seeded checkpoints of every family, saved by transformers without a network."""

from copy import deepcopy
from pathlib import Path

import tokenizers
import torch
import transformers

import tests.phi3_small  # noqa: F401

BOS, EOS = "<|endoftext|>", "<|im_end|>"
SPECIAL_TOKENS = [BOS, "<|im_start|>", EOS]
MERGES = [
    ("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n"), ("e", "r"), ("o", "n"), ("Ġ", "a"),
    ("r", "e"), ("a", "t"), ("e", "n"), ("o", "r"), ("Ġ", "s"), ("in", "g"), ("l", "l"),
    ("t", "r"), ("u", "e"), ("tr", "ue"), ('"', ":"), ("{", '"'), ('"', ","), ('"', "}"),
    ("Ġ", '"'), ("Ġ", "Ġ"), ("Ċ", "Ċ"), ("Ã", "©"), ("ð", "Ł"),
]  # fmt: skip
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

COMMON = {
    "vocab_size": 301,  # Above the tokenizer's 285, and no multiple of any number of ranks.
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": SPECIAL_TOKENS.index(BOS),
    "eos_token_id": SPECIAL_TOKENS.index(EOS),
    "pad_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 96}
GEMMA = GROUPED | {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 12}
# No size is a multiple of a state's row, and keys are narrower than a power of two.
DELTA_NET = GROUPED | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 8,
}
SHARED_EXPERT = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
NEMOTRON = GROUPED | {
    "num_hidden_layers": 6,
    "hybrid_override_pattern": "ME*M-E",
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 8,
    "n_groups": 4,
    "ssm_state_size": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
}
# A token reads 12 to 15 others. With fewer indexer heads, scores would often tie at zero.
QWEN4 = DELTA_NET | {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
    "hc_lowrank": 12,
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 20,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
}
NGRAMS = {
    "ple_layer_ids": [3],
    "ple_embed_dim": 40,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 3,
}
QWEN4S = {
    "qwen4_text": QWEN4 | {"hc_count": 3, "indexer_compress_ratio": 3},
    "qwen4_exp_text": QWEN4 | SHARED_EXPERT | NGRAMS | {"output_gate_type": "sigmoid"},
    "qwen4_moe_text": QWEN4 | SHARED_EXPERT | NGRAMS | {"ple_layer_ids": [1, 4]},
}
RECURRENT = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | SHARED_EXPERT,
    "qwen3_next": DELTA_NET | SHARED_EXPERT | {"mlp_only_layers": [0]},
    "nemotron_h": NEMOTRON,
} | {name: sizes for name, sizes in QWEN4S.items() if name in transformers.CONFIG_MAPPING}
SLIDING, FULL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
# Layers 4 and 5 read the keys and values of 3 and 2. Two full layers fit where a sliding one does.
GEMMA4 = {
    "num_hidden_layers": 6,
    "layer_types": [FULL, SLIDING, FULL, SLIDING, SLIDING, FULL],
    "intermediate_size": 96,
    "num_key_value_heads": 4,
    "num_global_key_value_heads": 1,
    "head_dim": 16,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "sliding_window": 12,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": COMMON["vocab_size"],
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
    "final_logit_softcapping": 2.0,
}
DEEPSEEK_EXPERTS = {
    "intermediate_size": 96,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
LATENT = DEEPSEEK_EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 48,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 24,
}
SHARPENED = {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7, "rope_theta": 1e4}}
PHI3_SMALL = {
    "num_key_value_heads": 2,
    "ff_intermediate_size": 96,
    "gegelu_limit": 1.0,
    "blocksparse_block_size": 4,
    "blocksparse_num_local_blocks": 2,
    "blocksparse_vert_stride": 3,
    "mup_attn_multiplier": 4.0,
    "mup_width_multiplier": 0.8,
    "dummy_token_indices": [],
}
# These need more of attention and of the cache than keys and values of one shape.
UNUSUAL_ATTENTION = {
    "gpt_oss": GROUPED
    | {"head_dim": 32, "sliding_window": 12, "num_local_experts": 8, "swiglu_limit": 1.0},
    "gemma4_text": GEMMA4,
    "deepseek_v3": LATENT | SHARPENED,
    "phi3small": PHI3_SMALL,
}
RECENT = UNUSUAL_ATTENTION | {
    "gemma4_unified_text": GEMMA4 | {"hidden_size_per_layer_input": 0, "enable_moe_block": False},
    "deepseek_v2": LATENT
    | SHARPENED
    | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "glm4_moe_lite": LATENT | {"n_group": 1, "topk_group": 1},
    "glm4_moe": GROUPED
    | DEEPSEEK_EXPERTS
    | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "minimax_m2": GROUPED
    | {
        "head_dim": 32,
        "rotary_dim": 16,
        "partial_rotary_factor": 0.5,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
    },
    "ministral3": GROUPED
    | {"head_dim": 32, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5, "rope_theta": 1e4}},
    "muse_glimmer": GROUPED | {"head_dim": 32, "sliding_window": 12, "output_multiplier": 0.8},
    "smollm3": GROUPED | {"no_rope_layer_interval": 2},
    "olmo3": GROUPED | {"layer_types": [SLIDING, FULL], "sliding_window": 12},
}
# For the families that transformers runs only inside a model that sees images.
TOWERS = {
    "muse_glimmer": {
        "vision_config": {
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
        },
        "out_hidden_size": 32,
        "projector_hidden_size": 8,
    }
}
FAMILIES = (
    RECURRENT
    | RECENT
    | {
        "llama": GROUPED,
        "mistral": GROUPED | {"sliding_window": 12},
        "qwen2": GROUPED,
        "qwen3": GROUPED | {"head_dim": 32},
        "gemma2": GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
        "gemma3_text": GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
        "phi": {"intermediate_size": 96},
        "phi3": GROUPED,
        "phimoe": GROUPED | {"num_local_experts": 4, "attention_bias": True, "lm_head_bias": True},
        "mixtral": GROUPED | {"num_local_experts": 4},
        "qwen3_moe": GROUPED
        | {
            "head_dim": 32,
            "num_experts": 8,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 32,
            "norm_topk_prob": True,
        },
        "gpt2": {},
    }
)


def save_tiny(folder, family="llama", *, seed=0, tokenizer=True, **config_overrides) -> Path:
    """Save a random model of a few layers; `family` is a `model_type` from `FAMILIES`."""
    settings = COMMON | FAMILIES[family] | config_overrides
    if family in TOWERS:
        settings = TOWERS[family] | {"text_config": settings}
    config = transformers.AutoConfig.for_model(family, **deepcopy(settings))
    with torch.random.fork_rng(devices=[]):
        model = model_class(config).from_config(config)
    draw_weights(model, seed)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    if tokenizer:
        tiny_tokenizer().save_pretrained(folder)
    return Path(folder)


def model_class(config):
    generates = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return (
        transformers.AutoModelForCausalLM if generates else transformers.AutoModelForImageTextToText
    )


def draw_weights(model, seed=0):
    """Norms and biases are drawn too: at ones and zeros, mixing them up would go unseen."""
    config = model.config.get_text_config()
    adds_one = (
        any(
            part in config.model_type
            for part in ("gemma", "muse", "qwen3_5", "qwen3_next", "qwen4")
        )
        and "gemma4" not in config.model_type
    )
    generator = torch.Generator().manual_seed(seed)
    learned = "correction_bias", "layer_scalar"
    buffers = [each for each in model.named_buffers() if each[0].endswith(learned)]
    for name, weight in sorted([*model.named_parameters(), *buffers]):
        is_scale = weight.ndim == 1 and name.endswith(("weight", "scale", "scalar"))
        mean = float(is_scale and (not adds_one or ".linear_attn." in name))
        spread = 0.1 if weight.ndim == 1 else config.initializer_range
        if name.endswith("A_log"):  # Slow to forget, so that a wrong state shows long after.
            mean, spread = -3.5, 1.0
        elif name.endswith("conv1d.weight"):
            spread = 0.5
        elif name.endswith("sinks"):
            mean, spread = 1.0, 1.0
        elif name.endswith("language_model.norm.weight") and "muse" in config.model_type:
            mean = 1.0
        weight.data.normal_(mean, spread, generator=generator)


def tiny_tokenizer():
    """Byte-level BPE with a ChatML template. It adds no BOS of its own."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces = SPECIAL_TOKENS + alphabet + ["".join(pair) for pair in MERGES]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, MERGES))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=BOS, eos_token=EOS, chat_template=CHAT_TEMPLATE
    )
