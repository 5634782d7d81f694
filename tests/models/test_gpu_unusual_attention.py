"""Sinks, shared KV, the latent and sparse blocks on a GPU, with the engine's features together."""

import random

import pytest
import torch

from engine import LLM, SamplingParams
from engine.runtime import long_runs
from tests.models.harness import TOLERANCE, edit_config, load_reference, random_tokens
from tests.models.scores import CANDIDATES, generate, worst_error
from tests.models.yardstick import ALLOWED, error_ratios, references, save

pytestmark = pytest.mark.gpu
each_model = pytest.mark.parametrize("name", ["gpt_oss", "gemma4", "deepseek_v3", "phi3small"])
STORY = random_tokens(300)


def start(folder, **settings):
    small = {"max_model_len": 512, "max_num_seqs": 16, "max_num_batched_tokens": 128}
    common = {"skip_tokenizer_init": True, "max_logprobs": CANDIDATES, "dtype": "bfloat16"}
    return LLM(folder, **{"num_gpu_blocks_override": 1024} | small | common | settings)


@each_model
def test_in_float32_hits_and_preemption_equal_transformers(tmp_path, name):
    model = load_reference(save(tmp_path, name))
    with start(tmp_path, dtype="float32", num_gpu_blocks_override=12, enforce_eager=True) as llm:
        outputs = generate(llm, [STORY[:70]], n=2, temperature=1.0, seed=0)
        outputs += generate(llm, [STORY[:90]])
        assert outputs[-1].num_cached_tokens >= 48
        outputs += generate(llm, [random_tokens(40, seed) for seed in range(12)], max_tokens=30)
        assert llm.get_stats().preemptions > 0
    assert worst_error(outputs, model) < TOLERANCE


@each_model
def test_deterministic_gives_the_same_bits_in_twenty_batches(tmp_path, name):
    draw, seen = random.Random(0), set()
    own = SamplingParams(max_tokens=24, seed=3, logprobs=3, prompt_logprobs=1, ignore_eos=True)
    with start(save(tmp_path, name), deterministic=True) as llm:
        for batch in range(20):
            others = [random_tokens(draw.randint(1, 90), seed) for seed in range(batch)]
            params = [SamplingParams(max_tokens=draw.randint(1, 30)) for _ in others]
            llm.reset_prefix_cache()
            result = llm.generate([*others, STORY], [*params, own], use_tqdm=False)[-1]
            seen.add(repr((result.prompt_logprobs, result.outputs[0].logprobs)))
    assert len(seen) == 1


@each_model
def test_fp8_weights_and_cache_in_float16_cost_what_they_cost_the_twins(tmp_path, name):
    def scores(**settings):
        with start(tmp_path, enforce_eager=True, **settings) as llm:
            params = SamplingParams(max_tokens=0, prompt_logprobs=0)
            [output] = llm.generate([STORY], params, use_tqdm=False)
        rows = output.prompt_logprobs[1:]
        return torch.tensor([next(iter(row.values())).logprob for row in rows])

    save(tmp_path, name)
    exact = scores(device="cpu", dtype="float32")
    narrow = {"quantization": "fp8", "kv_cache_dtype": "fp8", "dtype": "float16"}
    ours, twins = (scores(attention_backend=each, **narrow) for each in ("triton", "torch"))
    assert 0.7 < (ours - exact).norm() / (twins - exact).norm() < 1.3
    assert (ours - exact).abs().mean() < 0.2


@pytest.mark.parametrize("cache_type", ["auto", "fp8"])
def test_long_runs_on_the_expanded_latent_are_within_bfloat16_error(
    tmp_path, cache_type, monkeypatch
):
    monkeypatch.setattr(long_runs, "LEAST_QUERIES", 1)
    edit_config(save(tmp_path, "deepseek_v3"), max_position_embeddings=4096)
    limits = {"max_model_len": 4096, "max_num_batched_tokens": 2560, "enforce_eager": True}
    prompts = [random_tokens(length, length) for length in (20, 1100, 2700, 1300)]
    with start(tmp_path, kv_cache_dtype=cache_type, **limits) as llm:
        outputs = generate(llm, prompts, max_tokens=4)
    ratios = error_ratios(outputs, *references(tmp_path, "cuda"))
    assert max(ratios) < (ALLOWED if cache_type == "auto" else 8 * ALLOWED)
