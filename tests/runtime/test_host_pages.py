"""What comes back from the host tier gives the same bits as what never left the pool."""

import pytest
import torch

from engine import LLM, EngineConfig, SamplingParams, StartupError
from engine.frontend.model_info import ModelInfo
from engine.runtime.host_pages import HostPages
from tests.heads import speculating
from tests.models.harness import random_tokens
from tests.models.test_gpu_qwen4 import SIZES
from tests.models.test_qwen4 import FAMILY
from tests.models.yardstick import save
from tests.tiny import save_tiny

KINDS = {"full": "llama", "window": "gemma3", "latent": "deepseek_v3", "state": "qwen3_5"}
SETTINGS = {"skip_tokenizer_init": True, "max_num_seqs": 4, "max_model_len": 128}
SETTINGS |= {"max_num_batched_tokens": 64}
TIER = {"kv_offloading_size": 0.05}
DELAY = 60_000_000  # Cycles.
GPU = pytest.mark.gpu


def converse(llm, *, together=False):
    """Three turns of four conversations. Returns all tokens and scores, and the cache's hits."""
    prompts = [random_tokens(40, seed) for seed in range(4)]
    seen, hits = [], []
    for turn in range(3):
        scored = 2 if turn < 2 else None
        params = SamplingParams(
            max_tokens=5, ignore_eos=True, seed=turn, logprobs=2, prompt_logprobs=scored
        )
        for batch in [prompts] if together else [[prompt] for prompt in prompts]:
            outputs = llm.generate(batch, params, use_tqdm=False)
            for prompt, output in zip(batch, outputs, strict=True):
                [choice] = output.outputs
                seen.append((choice.token_ids, list(choice.logprobs), output.prompt_logprobs))
                hits.append(output.num_cached_tokens)
                prompt += choice.token_ids + random_tokens(20, len(seen))
    return seen, hits


def run(folder, blocks, *, together=False, **settings):
    with LLM(folder, num_gpu_blocks_override=blocks, **SETTINGS | settings) as llm:
        return *converse(llm, together=together), llm.get_stats()


def tight_blocks(folder, **settings):
    """For one conversation, with its snapshots."""
    config = EngineConfig(model=str(folder), **SETTINGS | settings)
    layout = ModelInfo.load(config).setup.cache_layout
    return 8 + 4 * layout.state_pages


def assert_same_as_a_large_pool(folder, **settings):
    expected, expected_hits, _ = run(folder, 400, **settings)
    seen, hits, stats = run(folder, tight_blocks(folder, **settings), **TIER | settings)
    assert hits == expected_hits
    assert stats.host_cached_tokens >= sum(hits) // 2 > 0
    assert stats.free_pages == stats.pages
    assert seen == expected, "other bits"
    return stats


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize("kind", [*KINDS, "indexer"])
def test_every_kind_of_cache_comes_back_bit_for_bit(tmp_path, kind, device):
    if kind == "indexer":
        save_tiny(tmp_path, FAMILY, tokenizer=False, **SIZES)
    else:
        save(tmp_path, KINDS[kind])
    assert_same_as_a_large_pool(tmp_path, device=device)


@GPU
def test_an_fp8_cache_comes_back_bit_for_bit(llama):
    assert_same_as_a_large_pool(llama, kv_cache_dtype="fp8")


def test_a_drafters_layers_come_back_too(llama):
    config = speculating(model=str(llama), method="draft_model")
    _, _, roomy = run(llama, 400, device="cpu", speculative_config=config)
    tight = assert_same_as_a_large_pool(llama, device="cpu", speculative_config=config)
    assert tight.accepted_tokens == roomy.accepted_tokens > 0


def test_sleep_empties_the_tier_and_it_works_again_after(llama):
    settings = SETTINGS | TIER | {"device": "cpu", "enable_sleep_mode": True}
    with LLM(llama, num_gpu_blocks_override=8, **settings) as llm:
        before = converse(llm)
        llm.sleep()
        assert llm.get_stats().host_used_pages == 0
        llm.wake_up()
        assert converse(llm) == before


def test_the_check_fails_if_nothing_is_saved(llama, monkeypatch):
    start = HostPages._start
    monkeypatch.setattr(
        HostPages, "_start", lambda self, pool, copy: copy.to_host or start(self, pool, copy)
    )
    with pytest.raises(AssertionError, match="other bits"):
        assert_same_as_a_large_pool(llama, device="cpu")


@GPU
@pytest.mark.parametrize("late", ["copies", "steps", "copies, unawaited"])
def test_copies_and_steps_wait_for_each_other(llama, monkeypatch, late):
    """Each stream in turn is held up. With `deterministic`, a hit equals a fresh computation."""
    settings = {"together": True, "deterministic": True, "max_num_batched_tokens": 32}
    expected, _, _ = run(llama, 14, **settings)
    follow = HostPages.follow

    def follow_late(self, copies, pool):
        if late != "steps":
            with torch.cuda.stream(self._stream):
                torch.cuda._sleep(DELAY * bool(copies.new))
        follow(self, copies._replace(awaited=0) if "unawaited" in late else copies, pool)
        if late == "steps":
            torch.cuda._sleep(DELAY)

    monkeypatch.setattr(HostPages, "follow", follow_late)
    seen, _, stats = run(llama, 14, **TIER | settings)
    assert stats.host_cached_tokens > 0
    assert (seen == expected) == ("unawaited" not in late)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"kv_offloading_size": 1e6}, r"needs 1000000.0 GiB of host memory and .* GiB is free"),
        ({"kv_offloading_size": 1e-9}, "holds no prefix"),
        ({"kv_offloading_size": -1}, "at least 0"),
        ({"kv_offloading_size": float("inf")}, "finite"),
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "needs enable_prefix_caching"),
    ],
)
def test_a_size_that_cannot_work_is_refused(llama, settings, reason):
    with pytest.raises(StartupError, match=reason):
        LLM(llama, device="cpu", **SETTINGS | settings)
