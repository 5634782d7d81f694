"""Every family through the public API, on the CPU in float32, against transformers."""

import pytest
import torch

from engine import LLM, SamplingParams
from tests.models.harness import TOLERANCE, edit_config, load_reference, long_rope, random_tokens
from tests.models.scores import CANDIDATES, assert_right_when_crowded, generate, worst_error
from tests.tiny import FAMILIES, RECENT, save_tiny

L = 32
LONG_ROPE = {
    "phi3": ("phi3", long_rope(8, L)),
    "phi-4-mini": ("phi3", long_rope(6, L, partial_rotary_factor=0.75)),
    "phimoe": ("phimoe", long_rope(8, L, short_mscale=1.1, long_mscale=1.3)),
    "phi3small": ("phi3small", long_rope(8, L)),
}


def start(folder, **settings):
    small = {"max_model_len": 128, "max_num_seqs": 8, "num_gpu_blocks_override": 64}
    common = {"device": "cpu", "skip_tokenizer_init": True, "max_logprobs": CANDIDATES}
    return LLM(folder, **common | small | settings)


@pytest.mark.parametrize("family", RECENT)
def test_recent_families_give_transformers_scores_with_hits_and_preemption(tmp_path, family):
    assert_right_when_crowded(save_tiny(tmp_path, family, tokenizer=False))


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in RECENT])
def test_every_family_gives_transformers_scores_in_prefill_and_decode(tmp_path, family):
    save_tiny(tmp_path, family, tokenizer=False)
    with start(tmp_path, max_num_batched_tokens=24) as llm:
        outputs = generate(llm, [random_tokens(length, length) for length in (2, 9, 40)])
    assert worst_error(outputs, load_reference(tmp_path)) < TOLERANCE


@pytest.mark.parametrize(("attention", "final"), [(None, 2.0), (1.0, None), (2.0, 1.0)])
def test_gemma2_scores_are_wrong_without_each_cap_in_its_place(tmp_path, attention, final):
    model = load_reference(save_tiny(tmp_path, "gemma2", tokenizer=False))
    edit_config(tmp_path, attn_logit_softcapping=attention, final_logit_softcapping=final)
    with start(tmp_path) as llm:
        assert worst_error(generate(llm, [random_tokens(40)]), model) > 1000 * TOLERANCE


def test_real_gpt2_gives_transformers_greedy_tokens():
    name = "openai-community/gpt2"
    with LLM(
        name, device="cpu", max_num_seqs=2, num_gpu_blocks_override=8, max_model_len=64
    ) as llm:
        params = SamplingParams(temperature=0, max_tokens=12)
        prompts = ["The lighthouse keeper opened the door and", "Two plus two is"]
        outputs = llm.generate(prompts, params, use_tqdm=False)
    model = load_reference(name)
    for output in outputs:
        prompt = torch.tensor([output.prompt_token_ids])
        expected = model.generate(prompt, do_sample=False, max_new_tokens=12)[0, prompt.shape[1] :]
        assert output.outputs[0].token_ids == expected.tolist()


@pytest.fixture(scope="module")
def long_models(tmp_path_factory):
    """By name, a LongRoPE checkpoint and its reference."""
    folders = {
        name: save_tiny(tmp_path_factory.mktemp(name), family, tokenizer=False, **overrides)
        for name, (family, overrides) in LONG_ROPE.items()
    }
    return {name: (folder, load_reference(folder)) for name, folder in folders.items()}


@pytest.fixture
def phi3(long_models):
    return long_models["phi3"]


AROUND_THE_LIMIT = [random_tokens(length, length) for length in (L - 3, L - 1, L, L + 1)]


@pytest.mark.parametrize("name", LONG_ROPE)
def test_each_sequence_of_a_batch_has_its_own_regime(long_models, name):
    folder, model = long_models[name]
    with start(folder) as llm:
        assert worst_error(generate(llm, AROUND_THE_LIMIT), model) < TOLERANCE


@pytest.mark.parametrize("budget", [3, 7, L])
def test_chunked_prefill_holds_across_the_limit(phi3, budget):
    folder, model = phi3
    with start(folder, max_num_batched_tokens=budget, block_size=5) as llm:
        assert worst_error(generate(llm, AROUND_THE_LIMIT, max_tokens=6), model) < TOLERANCE


def test_choices_that_share_a_prompt_each_cross_the_limit(phi3):
    folder, model = phi3
    with start(folder, block_size=4) as llm:
        outputs = generate(llm, AROUND_THE_LIMIT, n=3, temperature=1.0, seed=1, max_tokens=6)
    assert all(len({tuple(c.token_ids) for c in output.outputs}) == 3 for output in outputs)
    assert worst_error(outputs, model) < TOLERANCE


def test_preemption_holds_across_the_limit(phi3):
    folder, model = phi3
    prompts = [random_tokens(length, length) for length in (20, 24, 29, 31)]
    with start(folder, block_size=4, num_gpu_blocks_override=28, max_model_len=64) as llm:
        outputs = generate(llm, prompts, max_tokens=20)
        stats = llm.get_stats()
    assert stats.preemptions > 0
    assert stats.free_pages == stats.pages
    assert worst_error(outputs, model) < TOLERANCE


def test_a_long_neighbour_with_the_same_start_changes_nothing(phi3):
    folder, model = phi3
    long = random_tokens(60)
    with start(folder) as llm:
        alone = generate(llm, [long[:24]], max_tokens=24)
        together = generate(llm, [long[:24], long], max_tokens=24)
    assert together[0].outputs[0].token_ids == alone[0].outputs[0].token_ids
    assert worst_error(alone + together, model) < TOLERANCE


@pytest.mark.parametrize("lengths", [(24, 60), (60, 24), (L, L + 1), (L + 1, L)])
@pytest.mark.parametrize("prompt_logprobs", [None, CANDIDATES])
def test_the_prefix_cache_serves_each_regime_only_its_own_pages(phi3, lengths, prompt_logprobs):
    folder, model = phi3
    with start(folder, block_size=4) as llm:
        outputs = [
            generate(llm, [random_tokens(60)[:n]], max_tokens=1, prompt_logprobs=prompt_logprobs)[0]
            for n in lengths * 2
        ]
    assert worst_error(outputs, model) < TOLERANCE
    assert [output.num_cached_tokens for output in outputs[:2]] == [0, 0]
    if prompt_logprobs is None:
        assert all(output.num_cached_tokens >= 20 for output in outputs[2:])


def test_a_sequence_is_recomputed_once_and_its_long_pages_serve_the_next_turn(phi3):
    folder, model = phi3
    with start(folder, block_size=4) as llm:
        [first] = generate(llm, [random_tokens(24)], max_tokens=24, prompt_logprobs=None)
        assert llm.get_stats().computed_tokens == L + 47
        history = first.prompt_token_ids + first.outputs[0].token_ids
        [second] = generate(llm, [history], prompt_logprobs=None)
    assert second.num_cached_tokens == 44
    assert worst_error([first, second], model) < TOLERANCE


def test_a_lower_max_model_len_leaves_the_scale_alone(phi3):
    folder, model = phi3
    with start(folder, max_model_len=L - 8) as llm:
        assert worst_error(generate(llm, [random_tokens(16)]), model) < TOLERANCE
