"""Each fast path of the GPU against the plain one, with real weights."""

import json
import random

import numpy as np
import pytest
import torch

from benchmarks.shapes import save_shape
from engine import LLM, SamplingParams, StartupError

pytestmark = pytest.mark.gpu
SMALL = {"num_gpu_blocks_override": 4096, "max_model_len": 2048, "max_num_seqs": 64}
STORY = (
    "The lighthouse keeper woke before dawn, as he had for thirty years, and climbed the stairs "
    "to trim the lamp. Below him the harbour lay still, and the boats rocked at their moorings. "
)
PROMPTS = [STORY * count + "Then" for count in (0, 1, 2, 5, 20)]


def own_scores(entries):
    return np.array([next(iter(entry.values())).logprob for entry in entries])


@pytest.fixture(scope="module")
def rescore(real_model):
    """Scores of outputs in float32, on the torch reference, with no graphs."""
    with LLM(real_model, dtype="float32", attention_backend="torch", **SMALL) as plain:

        def differences(results):
            pairs = [(result, output) for result in results for output in result.outputs]
            whole = [result.prompt_token_ids + output.token_ids for result, output in pairs]
            again = plain.generate(whole, SamplingParams(max_tokens=0, prompt_logprobs=0))
            ours = [own_scores(output.logprobs) for _, output in pairs]
            exact = [own_scores(result.prompt_logprobs[1:]) for result in again]
            return np.concatenate([a - b[-len(a) :] for a, b in zip(ours, exact, strict=True)])

        yield differences


def assert_within_bf16_error(differences):
    print(f"mean {np.abs(differences).mean():.4f}, largest {np.abs(differences).max():.4f}")
    assert np.abs(differences).mean() < 0.05
    assert np.abs(differences).max() < 0.6


@pytest.mark.parametrize("backend", ["auto", "flashinfer", "triton"])
@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
def test_scores_match_the_float32_reference(real_model, rescore, backend, eager):
    settings = {"attention_backend": backend, "enforce_eager": eager, "max_num_batched_tokens": 256}
    params = [
        SamplingParams(
            max_tokens=10 + 15 * n, n=1 + n, seed=n, top_p=0.9, logprobs=2, ignore_eos=True
        )
        for n in range(len(PROMPTS))
    ]
    with LLM(real_model, **SMALL, **settings) as llm:
        assert_within_bf16_error(rescore(llm.generate(PROMPTS, params)))
        (answer,) = llm.chat([{"role": "user", "content": "What is the capital of Italy?"}],
                             SamplingParams(temperature=0))  # fmt: skip
        assert "Rome" in answer.outputs[0].text


def test_a_shared_prefix_read_once_gives_the_same_scores(real_model, rescore):
    params = SamplingParams(n=24, max_tokens=12, seed=0, logprobs=0, ignore_eos=True)
    with LLM(real_model, max_num_batched_tokens=512, **SMALL) as llm:
        results = llm.generate([STORY * 20, "Listen. " + STORY * 30], params)
        assert len(llm._driver._workers.runner._sharing._lengths) == 2
    assert_within_bf16_error(rescore(results))


@pytest.mark.parametrize("backend", ["auto", "flashinfer", "triton"])
def test_a_shared_prefix_is_read_once_while_others_arrive(
    real_model, rescore, backend, monkeypatch
):
    prompts = [f"{STORY * 20}Day {n}. {STORY}" for n in range(128)]
    params = [
        SamplingParams(max_tokens=5 + n % 17, seed=n, logprobs=0, ignore_eos=True)
        for n in range(128)
    ]
    with LLM(real_model, max_num_batched_tokens=256, attention_backend=backend, **SMALL) as llm:
        attention, shapes = llm._driver._workers.runner.cache, []
        plan = attention.plan
        monkeypatch.setattr(attention, "plan", lambda *a: (shapes.append(a[1].shape), plan(*a)))
        results = llm.generate(prompts, params)
    assert sum(bool(shape.shares and shape.prefills) for shape in shapes) >= 5
    assert_within_bf16_error(rescore(results))


def test_prompt_lookup_saves_steps_and_keeps_the_scores(real_model, rescore):
    params = SamplingParams(temperature=0, max_tokens=100, logprobs=0, ignore_eos=True)
    with LLM(real_model, prompt_lookup=True, max_num_batched_tokens=256, **SMALL) as llm:
        results = llm.generate(STORY * 3 + "The lighthouse", params)
        assert llm.get_stats().steps < 40
    assert_within_bf16_error(rescore(results))


@pytest.mark.parametrize("deterministic", [True, False])
def test_only_deterministic_gives_the_same_bits_in_fifty_batches(real_model, deterministic):
    draw, seen = random.Random(0), set()
    own = SamplingParams(
        max_tokens=24, seed=3, top_p=0.9, logprobs=3, prompt_logprobs=1, min_tokens=24
    )
    with LLM(real_model, deterministic=deterministic, max_num_batched_tokens=192, **SMALL) as llm:
        for batch in range(51):
            others = [draw.choice(PROMPTS)[: draw.randint(1, 1500)] for _ in range(batch)]
            params = [SamplingParams(max_tokens=draw.randint(1, 30)) for _ in others]
            others.insert(place := draw.randint(0, batch), STORY * 8)
            params.insert(place, own)
            if draw.random() < 0.5:
                llm.reset_prefix_cache()
            result = llm.generate(others, params, use_tqdm=False)[place]
            seen.add(repr((result.prompt_logprobs, result.outputs[0].logprobs)))
    assert (len(seen) == 1) == deterministic


def test_scoring_a_long_prompt_with_a_large_vocabulary_adds_little_memory(tmp_path):
    config = json.loads((save_shape("1b", tmp_path) / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"vocab_size": 256000, "num_hidden_layers": 1})
    )
    settings = {"load_format": "dummy", "skip_tokenizer_init": True, "enforce_eager": True}
    with LLM(tmp_path, num_gpu_blocks_override=2100, max_model_len=32768, **settings) as llm:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        (result,) = llm.generate(
            list(range(32768)), SamplingParams(max_tokens=0, prompt_logprobs=5)
        )
        added = torch.cuda.max_memory_allocated() - before
    print(f"added {added / 2**20:.0f} MiB")
    assert len(result.prompt_logprobs) == 32768
    assert added < 1 << 30


def test_flashinfer_is_refused_by_name_where_it_cannot_run(real_model):
    with pytest.raises(StartupError, match="16-bit"):
        LLM(real_model, attention_backend="flashinfer", dtype="float32", **SMALL)
