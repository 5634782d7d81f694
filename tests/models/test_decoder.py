"""The decoder alone, with dense attention, against transformers in float32."""

from dataclasses import fields

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from engine.kernels.attention import LayerCache
from engine.kernels.ops import Ops
from tests.models.harness import (
    TOKENS,
    TOLERANCE,
    decoder_logits,
    distance,
    distance_from_transformers,
    edit_config,
    load_decoder,
    load_reference,
    long_rope,
    reference_logits,
)
from tests.tiny import FAMILIES, YARN, save_tiny

SLIDING_QWEN = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
PHIMOE_LONG = long_rope(8, short_mscale=1.1, long_mscale=1.3)
PLAIN_GEMMA4 = {
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": False,
}
VARIANTS = {
    "llama tied, with biases": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 24},
    ),
    "llama with exact gelu": ("llama", {"hidden_act": "gelu", "rms_norm_eps": 0.01}),
    "mistral with layer types": (
        "mistral",
        {"layer_types": ["full_attention", "sliding_attention"]},
    ),
    "qwen2 sliding": ("qwen2", SLIDING_QWEN),
    "qwen3 sliding, with biases": ("qwen3", SLIDING_QWEN | {"attention_bias": True}),
    "qwen3_moe unnormalised": ("qwen3_moe", SLIDING_QWEN | {"norm_topk_prob": False}),
    "qwen3_moe with a dense layer": ("qwen3_moe", {"mlp_only_layers": [1]}),
    "qwen3_moe at every other layer": ("qwen3_moe", {"decoder_sparse_step": 2}),
    "gemma2 untied": ("gemma2", {"tie_word_embeddings": False, "attention_bias": True}),
    "gemma3 capped": ("gemma3_text", {"final_logit_softcapping": 2.0}),
    "phi-2": ("phi", {"hidden_size": 80, "partial_rotary_factor": 0.4}),
    "phi3 sliding": ("phi3", {"sliding_window": 9}),
    "phi3 long": ("phi3", long_rope(8)),
    "phi3 short": ("phi3", long_rope(8, after=len(TOKENS))),
    "phi-4-mini": (
        "phi3",
        long_rope(6, partial_rotary_factor=0.75) | {"tie_word_embeddings": True},
    ),
    "phimoe long": ("phimoe", PHIMOE_LONG),
    "phimoe short": ("phimoe", long_rope(8, after=64, short_mscale=1.1, long_mscale=1.3)),
    "phimoe with wide jitter": ("phimoe", {"router_jitter_noise": 0.4, "sliding_window": 9}),
    "mixtral sliding": ("mixtral", {"sliding_window": 9, "num_experts_per_tok": 3}),
    "nemotron_h routing by groups": ("nemotron_h", {"n_group": 4, "topk_group": 2}),
    "gemma4 as 31B is": ("gemma4_text", PLAIN_GEMMA4),
    "gemma4 as E4B is": (
        "gemma4_text",
        {"attention_k_eq_v": False, "enable_moe_block": False, "use_double_wide_mlp": False},
    ),
    "gemma4 with biases": ("gemma4_text", {"attention_bias": True, "tie_word_embeddings": False}),
    "deepseek_v3 with halves rotated": (
        "deepseek_v3",
        {
            "rope_interleave": False,
            "norm_topk_prob": False,
            "n_shared_experts": 2,
            "rms_norm_eps": 0.1,
        },
    ),
    "deepseek_v2 greedy": ("deepseek_v2", {"topk_method": "greedy", "q_lora_rank": 16}),
    "glm4_moe_lite with its dense layer last": (
        "glm4_moe_lite",
        {"mlp_layer_types": ["sparse", "dense"]},
    ),
    "smollm3 sliding": ("smollm3", {"use_sliding_window": True, "sliding_window": 9}),
    "olmo3 with YaRN": (
        "olmo3",
        {"rope_parameters": {"full_attention": YARN, "sliding_attention": None}},
    ),
    "muse with two epsilons": ("muse_glimmer", {"rms_norm_eps": 0.01, "post_norm_eps": 0.3}),
    "phi3small with heads far apart": ("phi3small", {"blocksparse_vert_stride": 8}),
    "phi3small alike for all heads": (
        "phi3small",
        {
            "blocksparse_homo_head_pattern": True,
            "dense_attention_every_n_layers": None,
            "mup_use_scaling": False,
        },
    ),
    "phi3small long": ("phi3small", PHIMOE_LONG),
    "phi3small short": ("phi3small", long_rope(8, after=64, short_mscale=1.1)),
    "gpt2 unscaled": (
        "gpt2",
        {"scale_attn_weights": False, "n_inner": 48, "activation_function": "relu"},
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_transformers_logits(tmp_path, family):
    assert distance_from_transformers(save_tiny(tmp_path, family, tokenizer=False)) < TOLERANCE


@pytest.mark.parametrize("variant", VARIANTS)
def test_config_values_that_change_the_maths_are_followed(tmp_path, variant):
    family, overrides = VARIANTS[variant]
    save_tiny(tmp_path, family, tokenizer=False, **overrides)
    assert distance_from_transformers(tmp_path) < TOLERANCE


@pytest.mark.parametrize(("attention", "final"), [(None, 30.0), (50.0, None), (30.0, 50.0)])
def test_gemma2_parity_fails_when_a_cap_is_removed_or_the_two_are_swapped(
    tmp_path, attention, final
):
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    save_tiny(tmp_path, "gemma2", tokenizer=False, initializer_range=0.5, **caps)
    expected = reference_logits(load_reference(tmp_path))
    assert distance(decoder_logits(load_decoder(tmp_path)), expected) < TOLERANCE
    edit_config(tmp_path, attn_logit_softcapping=attention, final_logit_softcapping=final)
    assert distance(decoder_logits(load_decoder(tmp_path)), expected) > 1000 * TOLERANCE


def test_phimoe_long_factors_count_past_the_limit_and_only_there(tmp_path):
    before = load_decoder(save_tiny(tmp_path, "phimoe", tokenizer=False, **PHIMOE_LONG))
    changed = PHIMOE_LONG["rope_parameters"] | {"long_factor": [7.0] * 8}
    after = load_decoder(edit_config(tmp_path, rope_parameters=changed))
    assert torch.equal(decoder_logits(before, TOKENS[:32]), decoder_logits(after, TOKENS[:32]))
    assert distance(decoder_logits(before, TOKENS[:33]), decoder_logits(after, TOKENS[:33])) > 0.1


@pytest.mark.parametrize("family", ["gemma2", "phi", "qwen3_moe"])
def test_the_last_mlp_runs_for_the_wanted_tokens_alone(tmp_path, family):
    decoder = load_decoder(save_tiny(tmp_path, family, tokenizer=False))
    mixer = decoder.spec.layers[0].mixer
    rows = torch.arange(6, dtype=torch.int32)
    pages = torch.zeros(2, 1, 6, mixer.kv_heads, mixer.head_dim)
    caches = [LayerCache(pages, rows, lambda queries, scales: queries.cumsum(0))] * 2
    wanted = torch.tensor([5, 2, 2], dtype=torch.int32)
    some = decoder.forward(rows + 9, rows, caches, wanted)
    assert distance(some, decoder.forward(rows + 9, rows, caches)[wanted]) < TOLERANCE


class Launches(TorchDispatchMode):
    """Lists the kernels called, and any torch operation outside them that is not a view."""

    def __init__(self):
        super().__init__()
        self.names, self.inside = [], False

    def record(self, name, kernel):
        def recorded(*args, **options):
            self.names.append(name)
            self.inside = True
            result = kernel(*args, **options)
            self.inside = False
            return result

        return recorded

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not self.inside and not operation.is_view:
            self.names.append(operation.__name__)
        return operation(*args, **kwargs or {})


def test_a_llama_layer_is_eight_ops_and_no_other_launch(tmp_path):
    launches = Launches()
    ops = Ops(**{op.name: launches.record(op.name, op.default) for op in fields(Ops)})
    decoder = load_decoder(save_tiny(tmp_path, tokenizer=False), ops=ops)
    rows, cache = torch.arange(3, dtype=torch.int32), torch.zeros(2, 1, 4, 2, 16)
    attend = launches.record("attend", lambda queries, scales: queries.contiguous())
    logits = torch.empty(3, decoder.spec.vocab_size)
    with launches:
        decoder.logits(decoder.forward(rows, rows, [LayerCache(cache, rows, attend)] * 2), logits)
    attention = ["norm", "linear", "rotate_and_store", "attend", "linear"]
    mlp = ["norm", "gated_linear", "linear"]
    assert launches.names == ["embedding.default", *(attention + mlp) * 2, "norm", "head"]
