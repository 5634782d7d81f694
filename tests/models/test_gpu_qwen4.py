"""Qwen4 on the GPU's kernels. The truth and the yardstick are those of `yardstick.py`."""

import math
import random

import pytest
import torch

from engine import LLM, SamplingParams
from tests.models.harness import edit_config, load_reference, random_tokens
from tests.models.packing import read, write
from tests.models.scores import CANDIDATES, generate, worst_error
from tests.models.test_qwen4 import FAMILY, FP8_TABLES, TABLE, round_table
from tests.models.yardstick import ALLOWED, DELTA_NET, SHAPE, error_ratios, references, run
from tests.tiny import save_tiny

SIZES = SHAPE | DELTA_NET | {"hc_lowrank": 32, "ple_embed_dim": 640, "indexer_budget": 24}
SIZES |= {"indexer_n_heads": 4, "indexer_head_dim": 128}
EXPERTS = 8
STEADY = EXPERTS  # The channel that is the same for all tokens.
PAIR, PAIRS = 9, 32  # RoPE turns this pair of the indexer's dimensions by 0.075 a token.
BEST_DISTANCE = 24.25
WRITERS = (".o_proj.", ".out_proj.", ".down_proj.", ".value_proj.")
SMALL = {"max_model_len": 256, "num_gpu_blocks_override": 2048, "skip_tokenizer_init": True}


def save_without_ties(folder):
    """Rounding decides a near tie between experts or bundles, and what follows is then far off.

    So routers and the indexer read channels that no layer writes. Those of the routers hold
    well-spaced values. The indexer's is constant, so that RoPE alone scores a bundle: by how near
    it is to `BEST_DISTANCE` tokens back.
    """
    tensors = read(save_tiny(folder, FAMILY, tokenizer=False, **SIZES))
    generator = torch.Generator().manual_seed(0)
    reserved = slice(STEADY + 1)
    for name, tensor in tensors.items():
        if "embed_tokens" in name:
            orders = torch.rand(len(tensor), EXPERTS, generator=generator).argsort()
            tensor[:, :EXPERTS] = torch.linspace(-0.2, 0.2, EXPERTS)[orders]
            tensor[:, STEADY] = 0.2
        elif name.endswith(".gate.weight"):
            tensor.copy_(8 * torch.eye(*tensor.shape)[torch.randperm(EXPERTS, generator=generator)])
        elif "hc_norm" in name or "mix_weight_up" in name:
            tensor.unflatten(0, (-1, SIZES["hidden_size"]))[:, reserved] = 0
        elif any(part in name for part in WRITERS):
            tensor[reserved] = 0
        elif ".indexer." in name:
            tensor.zero_()
        if "index_qk_proj" in name:
            angle = -BEST_DISTANCE * 1e4 ** (-PAIR / PAIRS)
            query, *_, key = tensor[:, STEADY].split(SIZES["indexer_head_dim"])
            query[PAIR], query[PAIR + PAIRS], key[PAIR] = math.cos(angle), math.sin(angle), 1
    write(folder, tensors)
    return folder


def test_the_tolerance_passes_the_torch_twins_and_catches_a_bundle_too_many(tmp_path):
    models = references(save_without_ties(tmp_path), "cpu")
    assert max(error_ratios(run(tmp_path, device="cpu"), *models)) < ALLOWED
    edit_config(tmp_path, indexer_budget=28)
    assert min(error_ratios(run(tmp_path, device="cpu"), *models)) > ALLOWED


@pytest.mark.gpu
def test_scores_are_within_bfloat16_error(tmp_path):
    models = references(save_without_ties(tmp_path), "cpu")
    ratios = {
        mode: error_ratios(run(tmp_path, enforce_eager=eager), *models)
        for mode, eager in [("eager", True), ("graphs", False)]
    }
    print(ratios)
    assert all(ratio < ALLOWED for pair in ratios.values() for ratio in pair), ratios


@pytest.mark.gpu
def test_float32_graphs_equal_transformers_with_hits_drafts_and_a_table_in_fp8(tmp_path):
    """In float32 the indexer can have random weights, and choose by content."""
    model = load_reference(save_tiny(tmp_path, FAMILY, tokenizer=False))
    model.get_parameter(f"{TABLE}.weight").data.copy_(round_table(tmp_path))
    edit_config(tmp_path, **FP8_TABLES["apart"])
    story = random_tokens(100)
    settings = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "max_logprobs": CANDIDATES}
    guessable = {"max_tokens": 60, "temperature": 1.0, "seed": 0, "logit_bias": {7: 100, 8: 97}}
    with LLM(tmp_path, dtype="float32", prompt_lookup=True, **SMALL | settings) as llm:
        outputs = generate(llm, [story, story[:3], random_tokens(37, seed=1)])
        outputs += generate(llm, [story], prompt_logprobs=None, **guessable)
    assert outputs[-1].num_cached_tokens >= 64
    assert worst_error(outputs, model) < 1e-3


@pytest.mark.gpu
def test_deterministic_gives_the_same_bits_alone_and_in_fifty_batches(tmp_path):
    save_tiny(tmp_path, FAMILY, tokenizer=False, **SIZES)
    draw, seen = random.Random(0), set()
    own = SamplingParams(max_tokens=24, seed=3, logprobs=3, prompt_logprobs=1, ignore_eos=True)
    settings = {"dtype": "bfloat16", "max_num_seqs": 16, "max_num_batched_tokens": 128}
    with LLM(tmp_path, deterministic=True, **SMALL | settings) as llm:
        for batch in range(51):
            others = min(batch, draw.randint(1, 15))
            prompts = [
                random_tokens(draw.randint(1, 200), draw.randrange(4)) for _ in range(others)
            ]
            params = [SamplingParams(max_tokens=draw.randint(1, 30)) for _ in prompts]
            prompts.insert(place := draw.randint(0, others), random_tokens(150))
            params.insert(place, own)
            if draw.random() < 0.5:
                llm.reset_prefix_cache()
            inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
            result = llm.generate(inputs, params, use_tqdm=False)[place]
            seen.add(repr((result.prompt_logprobs, result.outputs[0].logprobs)))
    assert len(seen) == 1
