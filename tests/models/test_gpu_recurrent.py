"""Recurrent layers on a GPU, under CUDA graphs, with the engine's features together."""

import random

import pytest
import torch

from engine import LLM, SamplingParams
from tests.models.harness import TOLERANCE, load_reference, random_tokens
from tests.models.scores import CANDIDATES, generate, worst_error
from tests.models.yardstick import ALLOWED, error_ratios, references, save

pytestmark = pytest.mark.gpu
each_mixer = pytest.mark.parametrize("name", ["qwen3_5_moe", "nemotron_h"])
STORY = random_tokens(300)


def start(folder, **settings):
    small = {"max_model_len": 512, "max_num_seqs": 16, "max_num_batched_tokens": 192}
    common = {"skip_tokenizer_init": True, "max_logprobs": CANDIDATES}
    return LLM(folder, **{"num_gpu_blocks_override": 2048} | small | common | settings)


def exercise(llm):
    """Shared prefixes, scores from the cache, guesses and a next turn, on pages full of NaN."""
    with torch.inference_mode():
        llm._driver._workers.runner.cache.states.backend.pool.rows[:, 2:].view(torch.int32).fill_(
            -1
        )
    sampled = {"temperature": 1.0, "seed": 0}
    prompts = [STORY[:200] + random_tokens(30, seed) for seed in range(4)]
    outputs = generate(llm, prompts, max_tokens=12, **sampled)
    steps = llm.get_stats().steps
    outputs += generate(llm, [STORY[:30]], max_tokens=110, logit_bias={7: 100, 8: 97}, **sampled)
    assert llm.get_stats().steps - steps < 100
    history = STORY[:30] + outputs[-1].outputs[0].token_ids
    [following] = generate(llm, [history], prompt_logprobs=None)
    assert [output.num_cached_tokens for output in outputs[1:4]] == [176] * 3
    assert following.num_cached_tokens == 128
    return outputs, following


@each_mixer
def test_in_float32_the_kernels_equal_transformers(tmp_path, name):
    model = load_reference(save(tmp_path, name))
    with start(tmp_path, dtype="float32", prompt_lookup=True) as llm:
        outputs, following = exercise(llm)
    assert worst_error([*outputs, following], model) < TOLERANCE


@each_mixer
@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
def test_in_bfloat16_they_are_within_its_error(tmp_path, name, backend):
    models = references(save(tmp_path, name), "cpu")
    with start(tmp_path, dtype="bfloat16", prompt_lookup=True, attention_backend=backend) as llm:
        outputs, _ = exercise(llm)
    assert max(error_ratios(outputs, *models)) < ALLOWED


@each_mixer
def test_fp8_weights_give_what_the_torch_twins_give(tmp_path, name):
    def scores(**settings):
        with start(tmp_path, dtype="bfloat16", **settings) as llm:
            params = SamplingParams(max_tokens=0, prompt_logprobs=0)
            [output] = llm.generate([STORY], params, use_tqdm=False)
        return torch.tensor(
            [next(iter(row.values())).logprob for row in output.prompt_logprobs[1:]]
        )

    save(tmp_path, name)
    exact = scores(device="cpu")
    errors = [(scores(quantization="fp8", device=each) - exact).norm() for each in ("cuda", "cpu")]
    assert 0.7 < errors[0] / errors[1] < 1.3


@each_mixer
@pytest.mark.parametrize("deterministic", [True, False])
def test_only_deterministic_gives_the_same_bits_in_fifty_batches(tmp_path, name, deterministic):
    draw, seen, cached = random.Random(0), set(), set()
    own = SamplingParams(max_tokens=24, seed=3, logprobs=3, prompt_logprobs=1, ignore_eos=True)
    with start(save(tmp_path, name), dtype="bfloat16", deterministic=deterministic) as llm:
        for batch in range(51):
            others = [
                STORY[: draw.randint(0, 200)] + random_tokens(draw.randint(1, 60), seed)
                for seed in range(batch)
            ]
            params = [SamplingParams(max_tokens=draw.randint(1, 30)) for _ in others]
            others.insert(place := draw.randint(0, batch), STORY)
            params.insert(place, own)
            if draw.random() < 0.5:
                llm.reset_prefix_cache()
            result = llm.generate(others, params, use_tqdm=False)[place]
            seen.add(repr((result.prompt_logprobs, result.outputs[0].logprobs)))
            cached.add(result.num_cached_tokens)
    assert len(cached) > 1
    assert (len(seen) == 1) == deterministic
