"""Tiny models at sizes that a GPU's kernels take, and how far their bfloat16 scores may be off.

The truth is transformers in float32 on the same rounded weights. The yardstick is how far
transformers' own bfloat16 pass lands from it, and we may be twice as far. A position's error is the
root mean square over its logprobs. The worst positions are compared, in prefill and in decode.
"""

import re

import torch
from safetensors.torch import load_file, save_file

from engine import LLM
from tests.models.harness import load_reference, long_rope, random_tokens
from tests.models.packing import read, write
from tests.models.scores import CANDIDATES, as_table, expected_scores, generate
from tests.tiny import FAMILIES, save_tiny

ALLOWED = 2.0
SHAPE = {"hidden_size": 256, "initializer_range": 0.05}  # Four heads of 64.
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
DELTA_NET = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4, "head_dim": 256}
MAMBA = {"ssm_state_size": 128, "mamba_head_dim": 64, "n_groups": 2, "head_dim": 128}
ROUTED = {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}  # Groups would often tie.
LATENT = ROUTED | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64}
MODELS = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "gemma3": ("gemma3_text", {"head_dim": 64}),
    "gemma2-128": ("gemma2", {"head_dim": 128}),
    "gemma2-256": ("gemma2", {"head_dim": 256}),
    "mixtral": ("mixtral", EXPERTS),
    "qwen3_moe": ("qwen3_moe", {"head_dim": 64, "moe_intermediate_size": 96} | EXPERTS),
    "phimoe": ("phimoe", EXPERTS | long_rope(32, short_mscale=1.1, long_mscale=1.3)),
    "phi3": ("phi3", long_rope(24, partial_rotary_factor=0.75)),
    "phi": ("phi", {}),
    "gpt2": ("gpt2", {}),
    "qwen3_5": ("qwen3_5_text", DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_NET),
    "qwen3_next": ("qwen3_next", DELTA_NET),
    "nemotron_h": ("nemotron_h", MAMBA),
    "glm4_moe": ("glm4_moe", ROUTED | {"head_dim": 64}),
    "minimax_m2": ("minimax_m2", ROUTED | {"head_dim": 64}),
    "ministral3": ("ministral3", {"head_dim": 64}),
    "muse_glimmer": ("muse_glimmer", {"head_dim": 64}),
    "smollm3": ("smollm3", {}),
    "olmo3": ("olmo3", {}),
}
TRITON_ONLY = {
    "phi3-96": ("phi3", {"hidden_size": 384, "num_key_value_heads": 4} | long_rope(48)),
    "phi-80": ("phi", {"hidden_size": 320, "partial_rotary_factor": 0.4}),
    # transformers 5.17 knows no other limit.
    "gpt_oss": ("gpt_oss", ROUTED | {"head_dim": 64, "swiglu_limit": 7.0}),
    "gemma4": ("gemma4_text", {"head_dim": 256, "global_head_dim": 512, "top_k_experts": 2}),
    "deepseek_v2": ("deepseek_v2", LATENT),
    "deepseek_v3": ("deepseek_v3", LATENT),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT),
    "phi3small": ("phi3small", long_rope(32) | {"mup_attn_multiplier": 8.0}),
}
# One stays under LongRoPE's limit of 32, two cross it, and one is prefilled in chunks.
PROMPTS = [random_tokens(length, length) for length in (5, 29, 32, 70)]


def save(folder, name):
    family, overrides = (MODELS | TRITON_ONLY)[name]
    save_tiny(folder, family, tokenizer=False, **SHAPE | overrides)
    if {"num_experts_per_tok", "top_k_experts"} & (FAMILIES[family] | overrides).keys():
        keep_routing_from_ties(folder / "model.safetensors", EXPERTS["num_local_experts"])
    if family == "gemma4_text":  # Its scores have no scale, so its norms must keep them small.
        write(folder, {name: t / 16 if "q_norm" in name else t for name, t in read(folder).items()})
    # The truth has rounded weights, and we would keep a recurrence's rates as they are stored.
    write(folder, {name: tensor.bfloat16().float() for name, tensor in read(folder).items()})
    return folder


def keep_routing_from_ties(path, experts):
    """Rounding decides a near tie between experts, and the tokens that follow are then far off.

    So routers read only a few channels that no layer writes, where each token's embedding holds
    well-spaced values in an order of its own.
    """
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    generator = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if "embed_tokens." in name or "embeddings" in name:
            orders = torch.rand(len(tensor), experts, generator=generator).argsort()
            tensor[:, :experts] = torch.linspace(-0.2, 0.2, experts)[orders]
        elif name.endswith((".gate.weight", ".router.weight", ".router.proj.weight")):
            order = torch.randperm(experts, generator=generator)
            tensor.copy_(8 * torch.eye(*tensor.shape)[order])
        elif name.endswith(("correction_bias", "router.bias")):
            tensor.zero_()
        elif name.endswith("router.scale"):
            tensor.fill_(len(tensor) ** 0.5)
        elif name.endswith(("experts.down_proj", "down_proj_bias")):
            outputs_first = name.endswith("proj") and tensor.shape[1] == SHAPE["hidden_size"]
            tensor.narrow(1 if outputs_first else -1, 0, experts).zero_()
        elif re.search(r"post_attention_layernorm|\d\.norm\.", name):
            tensor[:experts] = name.endswith("weight")
        elif any(
            part in name
            for part in (".o_proj.", ".out_proj.", ".down_proj.", ".w2.", ".per_layer_projection.")
        ):
            tensor[:experts] = 0
    save_file(tensors, path, {"format": "pt"})


def references(folder, device):
    """The truth and the yardstick."""
    return [
        load_reference(folder, torch.bfloat16).float().to(device),
        load_reference(folder, torch.bfloat16).to(device),
    ]


def run(folder, **settings):
    small = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 64}
    common = {"dtype": "bfloat16", "skip_tokenizer_init": True, "max_logprobs": CANDIDATES}
    with LLM(folder, num_gpu_blocks_override=512, **small | common | settings) as llm:
        return generate(llm, PROMPTS, max_tokens=24, temperature=1.0, seed=0)


def error_ratios(outputs, truth, yardstick):
    """Our error over the yardstick's, in prefill and in decode."""
    errors = ([], [])
    for output in outputs:
        choice = output.outputs[0]
        tokens = (output.prompt_token_ids, choice.token_ids)
        ours = (output.prompt_logprobs[1:], choice.logprobs)
        exact, rounded = expected_scores(truth, *tokens), expected_scores(yardstick, *tokens)
        for phase, rows in enumerate(errors):
            table = as_table(ours[phase], exact[phase])
            both = torch.stack([table, rounded[phase].masked_fill(table.isnan(), torch.nan)])
            rows.append((both - exact[phase]).square().nanmean(-1).sqrt())
    return [torch.div(*torch.cat(rows, 1).amax(1)).item() for rows in errors]
