"""LoRA adapters through `LLM` and `AsyncLLM`, against PEFT on transformers."""

import asyncio
import shutil

import peft
import pytest
import torch

from engine import LLM, AsyncLLM, LoRARequest, RequestError, SamplingParams
from tests import pooling
from tests.adapters import adapt, error_of, load_adapted, save_adapter, scores_of
from tests.heads import speculating
from tests.models.harness import TOLERANCE, random_tokens
from tests.models.packing import pack
from tests.tiny import FAMILIES, save_tiny

SMALL = {"device": "cpu", "num_gpu_blocks_override": 256, "max_model_len": 128, "max_num_seqs": 16}
LORA = SMALL | {"enable_lora": True, "max_loras": 2, "max_lora_rank": 24}
SCORED = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0, prompt_logprobs=0)
UNSCORED_PROMPT = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
PROMPT = random_tokens(40)
OPTIONS = [
    {"r": 4, "lora_alpha": 6},
    {"r": 20, "lora_alpha": 2, "use_rslora": True},
    {"r": 2, "rank_pattern": {r".*\.1\..*": 17}, "alpha_pattern": {r".*\.0\..*": 1}},
]
USUAL = ["llama", "gpt2", "phi3", "deepseek_v3", "qwen3_next"]


def three_adapters(base, folder):
    return [
        LoRARequest(f"lora-{id}", id, save_adapter(base, folder / str(id), seed=id, **options))
        for id, options in enumerate(OPTIONS, start=1)
    ]


def assert_mixed_batch_equals_peft(llm, base, adapters):
    """All begin alike, so a page that crossed adapters would show. There are too few seats."""
    chosen = [*adapters, None] * 2
    prompts = [PROMPT[:20] + random_tokens(3 + 2 * place, place) for place in range(len(chosen))]
    params = [SCORED] * (len(adapters) + 1) + [UNSCORED_PROMPT] * (len(adapters) + 1)
    results = llm.generate(prompts, params, lora_request=chosen, use_tqdm=False)
    models = [load_adapted(base, adapter and adapter.path) for adapter in [*adapters, None]]
    errors = [error_of(result, model) for result, model in zip(results, models * 2, strict=True)]
    assert max(errors) < TOLERANCE, errors
    assert min(error_of(result, models[-1]) for result in results[: len(adapters)]) > 0.01


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    return three_adapters(base, tmp_path_factory.mktemp("adapters"))


@pytest.fixture
def llm(base):
    with LLM(base, **LORA) as llm:
        yield llm


def run(llm, adapter, params=SCORED):
    (result,) = llm.generate([PROMPT], params, lora_request=adapter, use_tqdm=False)
    return result


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name in USUAL else pytest.mark.slow) for name in FAMILIES],
)
def test_adapters_mixed_with_the_base_equal_peft(tmp_path, family):
    base = save_tiny(tmp_path / "base", family, tokenizer=False)
    with LLM(base, skip_tokenizer_init=True, max_num_batched_tokens=50, **LORA) as llm:
        assert_mixed_batch_equals_peft(llm, base, three_adapters(base, tmp_path))


@pytest.mark.parametrize("layout", ["gptq desc_act", "nvfp4"])
def test_adapters_on_a_quantized_base_equal_peft_on_its_values(tmp_path, layout):
    folder = save_tiny(tmp_path / "base", tokenizer=False)
    widened = pack(folder, layout)
    with LLM(folder, skip_tokenizer_init=True, **LORA) as llm:
        assert_mixed_batch_equals_peft(llm, widened, three_adapters(widened, tmp_path))


def test_an_adapter_reads_the_unrounded_inputs_of_an_fp8_base(base, adapters):
    with LLM(base, quantization="fp8", **LORA) as llm:
        result = run(llm, adapters[0])
    error = error_of(result, load_adapted(base, adapters[0].path))
    assert error < error_of(result, load_adapted(base, None)) / 4


def test_some_modules_of_some_layers_leave_nothing_of_the_seats_last_adapter(
    base, adapters, tmp_path
):
    options = {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]}
    few = LoRARequest("few", 9, save_adapter(base, tmp_path, **options))
    with LLM(base, **LORA | {"max_loras": 1, "max_cpu_loras": 1}) as llm:
        assert_mixed_batch_equals_peft(llm, base, [adapters[1], few])


def test_the_padding_of_a_steps_samples_leaves_its_first_token_adapted(llm, base, adapters):
    """A GPU pads them with token 0, also in a step that is too large for a graph."""
    llm._driver._workers.runner.shapes.samples = [8]
    prompts = [PROMPT[:1], PROMPT]
    result, _ = llm.generate(prompts, UNSCORED_PROMPT, lora_request=adapters[0], use_tqdm=False)
    assert error_of(result, load_adapted(base, adapters[0].path)) < TOLERANCE


def test_a_reloaded_adapter_finds_no_old_page_or_score(llm, base, adapters, tmp_path):
    shutil.copytree(adapters[0].path, tmp_path, dirs_exist_ok=True)
    policy = LoRARequest("policy", 1, tmp_path)
    again = LoRARequest("policy", 1, tmp_path, load_inplace=True)
    first = run(llm, policy)
    assert run(llm, again).num_cached_tokens > 0  # The same weights.

    shutil.copytree(adapters[1].path, tmp_path, dirs_exist_ok=True)
    torch.testing.assert_close(scores_of(run(llm, policy)), scores_of(first))
    second = run(llm, again)
    assert second.num_cached_tokens == 0
    assert error_of(second, load_adapted(base, adapters[1].path)) < TOLERANCE

    assert llm.remove_lora(1)
    assert not llm.remove_lora(1)
    assert run(llm, policy).num_cached_tokens == 0


def test_tensors_are_copied_and_a_new_id_replaces_the_name(llm, base):
    model = adapt(base, r=3, target_modules="all-linear")
    tensors = peft.get_peft_model_state_dict(model)
    parts = {"peft_config": model.peft_config["default"], "lora_tensors": tensors}
    first = LoRARequest("policy", 1, **parts)
    assert llm.add_lora(first)
    assert not llm.add_lora(first)
    before = run(llm, first)
    assert error_of(before, model) < TOLERANCE

    for tensor in tensors.values():
        tensor.mul_(0.5)
    llm.reset_prefix_cache()
    assert error_of(run(llm, first), model) > 0.01
    assert error_of(run(llm, LoRARequest("policy", 2, **parts)), model) < TOLERANCE
    assert llm.list_loras() == {2}


def test_an_adapter_stays_on_new_base_weights(llm, adapters, tmp_path):
    run(llm, adapters[0])
    llm.update_weights(save_tiny(tmp_path, seed=1))
    assert error_of(run(llm, adapters[0]), load_adapted(tmp_path, adapters[0].path)) < TOLERANCE


def test_a_draft_model_guesses_without_adapters_and_changes_no_score(base, adapters):
    drafts = speculating(method="draft_model", model=str(base))
    with LLM(base, speculative_config=drafts, **LORA) as llm:
        assert_mixed_batch_equals_peft(llm, base, adapters)
        assert llm.get_stats().draft_tokens > 0


def test_an_adapter_may_be_replaced_while_the_engine_sleeps(base, adapters):
    with LLM(base, enable_sleep_mode=True, **LORA) as llm:
        run(llm, adapters[0])
        run(llm, adapters[1])
        llm.sleep(2)
        llm.remove_lora(1)
        llm.add_lora(adapters[2])
        llm.wake_up()
        llm.reload_weights()
        assert_mixed_batch_equals_peft(llm, base, adapters[1:])


def test_chat_takes_an_adapter(llm, base, adapters):
    messages = [{"role": "user", "content": "Hello there"}]
    (result,) = llm.chat(messages, SCORED, lora_request=adapters[2], use_tqdm=False)
    assert error_of(result, load_adapted(base, adapters[2].path)) < TOLERANCE


def test_embeddings_and_scores_equal_those_of_the_merged_model(tmp_path):
    base = pooling.save_embedder(tmp_path / "base")
    adapter = LoRARequest("a", 1, save_adapter(base, tmp_path / "adapter"))
    merged = shutil.copytree(base, tmp_path / "merged")
    load_adapted(base, adapter.path).merge_and_unload().model.save_pretrained(merged)
    texts = ["the rain", "in a garden", "other"]

    def answers(llm, **options):
        vectors = [each.outputs.embedding for each in llm.embed(texts, use_tqdm=False, **options)]
        scores = [
            each.outputs.score for each in llm.score("what", texts, use_tqdm=False, **options)
        ]
        return torch.cat([torch.tensor(vectors), torch.tensor(scores)[:, None]], dim=1)

    with LLM(merged, **SMALL) as llm:
        expected = answers(llm)
    with LLM(base, **LORA) as llm:
        expected[1] = answers(llm)[1]
        found = answers(llm, lora_request=[adapter, None, adapter])
    torch.testing.assert_close(found, expected, atol=TOLERANCE, rtol=0)


def test_a_mistake_is_named_and_changes_nothing(llm, base, adapters):
    first, second, _ = adapters
    before = scores_of(run(llm, first))
    mistakes = {
        "'lora-1' is loaded with id 1": LoRARequest("other", 1, second.path),
        "set load_inplace": LoRARequest(first.name, 1, second.path),
        "the model's own name": LoRARequest(str(base), 5, second.path),
        "got 2 lora_request for 1 prompts": [first, second],
        "must be an engine.LoRARequest; got str": first.path,
        "not a folder": LoRARequest(first.name, 1, "/no/such/folder", load_inplace=True),
    }
    for message, adapter in mistakes.items():
        with pytest.raises(RequestError, match=message):
            run(llm, adapter)
    with pytest.raises(RequestError, match="a name and an id of its own"):
        llm.generate([PROMPT] * 2, lora_request=[first, LoRARequest(first.name, 2, second.path)])
    assert llm.list_loras() == {1}
    torch.testing.assert_close(scores_of(run(llm, first)), before)
    with LLM(base, **SMALL) as plain, pytest.raises(RequestError, match="enable_lora"):
        run(plain, first)


@pytest.mark.slow
def test_running_requests_end_under_the_weights_that_they_began_with(base, adapters):
    old, new = (LoRARequest("policy", 1, each.path, load_inplace=True) for each in adapters[:2])
    long = SamplingParams(temperature=0, max_tokens=80, ignore_eos=True, logprobs=0)

    async def last(stream):
        return [result async for result in stream][-1]

    async def main():
        async with AsyncLLM(base, **LORA) as llm:
            running = llm.generate(PROMPT, long, lora_request=old)
            await anext(running)
            await llm.pause_generation(mode="keep")
            assert await llm.add_lora(new)
            await llm.resume_generation()
            streams = [llm.generate(PROMPT, SCORED, lora_request=a) for a in [new, *adapters[2:]]]
            results = await asyncio.gather(*map(last, [running, *streams]))
            assert await llm.remove_lora(1)
            assert await llm.list_loras() == {3}
            return results

    for result, adapter in zip(asyncio.run(main()), adapters, strict=True):
        assert error_of(result, load_adapted(base, adapter.path)) < TOLERANCE
