"""An engine in the trainer's process gives its memory back, and wakes up as it was."""

import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file

from engine import (
    LLM,
    EngineError,
    IncompleteWeightsError,
    LoRARequest,
    RequestError,
    SamplingParams,
)
from tests.heads import speculating
from tests.models.harness import random_tokens
from tests.models.packing import pack
from tests.tiny import save_tiny
from tests.transfer.harness import PROMPT, SMALL, scores

SLEEPY = SMALL | {"skip_tokenizer_init": True, "enable_sleep_mode": True}
ON_CARD = {"device": "cuda", "dtype": "bfloat16", "attention_backend": "triton"}
DEVICES = [
    pytest.param({"device": "cpu"}, id="cpu"),
    pytest.param(ON_CARD | {"max_num_batched_tokens": 64}, id="cuda", marks=pytest.mark.gpu),
]
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
DOWN = "model.layers.1.mlp.down_proj.weight"
GIB = 2**30


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = [tmp_path_factory.mktemp("sleep") for _ in range(2)]
    return [save_tiny(at, seed=seed, tokenizer=False, **WIDE) for seed, at in enumerate(made)]


@pytest.fixture(params=DEVICES)
def settings(request):
    return SLEEPY | request.param


@pytest.fixture
def llm(folders):
    with LLM(folders[0], device="cpu", **SLEEPY) as llm:
        yield llm


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


def test_a_trainers_round_gives_a_fresh_loads_scores(folders, settings):
    with LLM(folders[1], **settings | {"enable_sleep_mode": False}) as fresh:
        expected = scores(fresh)
    with LLM(folders[0], **settings) as llm:
        assert scores(llm) != expected
        llm.sleep(2)
        llm.wake_up(["weights"])
        assert llm.is_sleeping()
        assert llm.update_weights(iter(tensors_in(folders[1]).items())) == 1
        llm.wake_up(["kv_cache"])
        assert (llm.is_sleeping(), scores(llm)) == (False, expected)
        llm.sleep(1)
        llm.wake_up()
        assert scores(llm) == expected


@pytest.mark.parametrize(
    "kind", ["qwen3_5_moe_text", "qwen4_exp_text", "gpt_oss", "phi3small", "gptq desc_act", "nvfp4"]
)
def test_states_tables_windows_and_scales_come_back(tmp_path, settings, kind):
    if kind in ("gptq desc_act", "nvfp4"):
        pack(save_tiny(tmp_path, tokenizer=False, **WIDE), kind)
    else:
        save_tiny(tmp_path, kind, tokenizer=False)
    with LLM(tmp_path, **settings) as llm:
        expected = scores(llm)
        llm.sleep(1)
        llm.wake_up()
        assert scores(llm) == expected
        llm.sleep(2)
        llm.wake_up()
        llm.collective_rpc("reload_weights")
        assert (scores(llm), llm.get_weight_version()) == (expected, "0")


def test_nothing_runs_after_level_2_until_every_matrix_is_back(llm, folders):
    expected = scores(llm)
    matrices = {name: each for name, each in tensors_in(folders[0]).items() if each.ndim > 1}
    llm.sleep(2)
    assert not llm._driver._workers._decoder.embedding.any()
    assert llm.get_stats().weights_owed == len(matrices)
    with pytest.raises(EngineError, match="call wake_up"):
        scores(llm)
    for call in (llm.start_weight_update, llm.reload_weights, lambda: llm.update_weights(matrices)):
        with pytest.raises(RequestError, match="the weights are asleep"):
            call()
    llm.wake_up()
    with pytest.raises(IncompleteWeightsError, match="sleep dropped them"):
        scores(llm)
    with pytest.raises(RequestError, match=f"lacks {DOWN}"):
        llm.update_weights({name: each for name, each in matrices.items() if name != DOWN})
    llm.update_weights(matrices)
    assert scores(llm) == expected


def test_a_reload_reads_the_last_folder_and_never_passes_for_a_trainers_weights(llm, folders):
    llm.update_weights(folders[1])
    expected = scores(llm)
    llm.sleep(2)
    llm.wake_up()
    llm.reload_weights()
    assert scores(llm) == expected

    trained = {DOWN: tensors_in(folders[0])[DOWN]}
    llm.update_weights(trained)
    expected = scores(llm)
    llm.sleep(2)
    llm.wake_up()
    llm.reload_weights()
    with pytest.raises(IncompleteWeightsError, match=f"all 1 weights .* such as {DOWN}"):
        scores(llm)
    llm.update_weights(trained)
    assert scores(llm) == expected


def test_a_reload_of_a_folder_that_was_overwritten_finds_no_old_page(llm, folders, tmp_path):
    def next_scores():
        (result,) = llm.generate([random_tokens(40)], params, use_tqdm=False)
        return result.outputs[0].logprobs

    params = SamplingParams(temperature=0, max_tokens=2, logprobs=0)
    llm.update_weights(folders[1])
    expected = next_scores()
    llm.update_weights(shutil.copytree(folders[0], tmp_path / "policy"))
    assert next_scores() != expected
    shutil.copytree(folders[1], tmp_path / "policy", dirs_exist_ok=True)
    llm.reload_weights()
    assert next_scores() == expected


def test_a_reload_from_a_folder_that_is_gone_is_refused(tmp_path):
    with LLM(save_tiny(tmp_path, tokenizer=False), device="cpu", **SLEEPY) as llm:
        expected = scores(llm)
        (tmp_path / "model.safetensors").unlink()
        with pytest.raises(RequestError):
            llm.reload_weights()
        assert scores(llm) == expected


def test_wrong_calls_are_refused_by_name(llm, folders):
    with pytest.raises(RequestError, match="level must be one of 1, 2; got 3"):
        llm.sleep(3)
    with pytest.raises(RequestError, match="tags must be one of weights, kv_cache; got 'kv'"):
        llm.wake_up(["kv"])
    with pytest.raises(RequestError, match="the only method is 'reload_weights'"):
        llm.collective_rpc("load_model")
    llm.start_weight_update()
    with pytest.raises(RequestError, match="an update is open"):
        llm.sleep()
    llm.abort_weight_update()
    llm.wake_up()
    llm.sleep()
    llm.sleep()
    with pytest.raises(RequestError, match="the weights sleep at level 1"):
        llm.sleep(2)
    refusal = pytest.raises(RequestError, match="start it with enable_sleep_mode")
    with LLM(folders[0], **SLEEPY | {"enable_sleep_mode": False}) as plain, refusal:
        plain.sleep()


def test_the_host_tier_forgets_and_goes_on(folders, settings):
    prompts = [random_tokens(100 + extra)[extra:] for extra in range(6)]
    greedy = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)

    def answers():
        results = [llm.generate(prompt, greedy, use_tqdm=False)[0] for prompt in prompts * 2]
        return [(each.num_cached_tokens, each.outputs[0].token_ids) for each in results]

    tier = {"kv_offloading_size": 0.01, "num_gpu_blocks_override": 16}
    with LLM(folders[0], **settings | tier) as llm:
        expected = answers()
        assert [cached for cached, _ in expected] == [0] * 6 + [96] * 6
        llm.sleep()
        llm.wake_up()
        assert answers() == expected


def test_a_seated_adapter_and_a_draft_model_survive_level_2(folders, settings):
    def run():
        before = llm.get_stats().accepted_tokens
        results = llm.generate([PROMPT] * 2, greedy, lora_request=[adapter, None], use_tqdm=False)
        return [
            each.outputs[0].logprobs for each in results
        ], llm.get_stats().accepted_tokens - before

    generator = torch.Generator().manual_seed(0)
    shapes = {"A": (8, WIDE["intermediate_size"]), "B": (WIDE["hidden_size"], 8)}
    tensors = {
        DOWN.replace("weight", f"lora_{side}.weight"): torch.randn(shape, generator=generator)
        for side, shape in shapes.items()
    }
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 1, "target_modules": ["down_proj"]}
    adapter = LoRARequest("a", 1, peft_config=config, lora_tensors=tensors)
    greedy = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, logprobs=0)
    drafts = speculating(method="draft_model", model=str(folders[0]))
    with LLM(folders[0], enable_lora=True, speculative_config=drafts, **settings) as llm:
        expected = (adapted, plain), accepted = run()
        assert (adapted != plain, accepted > 4) == (True, True)
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(tensors_in(folders[0]))
        assert run() == expected


def test_a_cpu_gives_its_pool_back(folders):
    with LLM(folders[0], device="cpu", **SLEEPY | {"num_gpu_blocks_override": 4096}) as llm:
        with torch.inference_mode():
            pool = llm._driver._workers.runner.cache.pool.fill_(torch.nan)
        before = psutil.Process().memory_info().rss
        llm.sleep()
        assert before - psutil.Process().memory_info().rss > 0.9 * pool.nbytes
        assert not pool.any()


@pytest.mark.gpu
def test_a_trainer_has_the_card_meanwhile_and_a_full_card_only_delays_waking(folders):
    def free():
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    pool = {"num_gpu_blocks_override": 2**19, "max_num_batched_tokens": 64}  # 8 GiB.
    greedy = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
    with LLM(folders[0], **SLEEPY | ON_CARD | pool) as llm:
        expected = llm.generate(random_tokens(30), greedy)[0].outputs[0].token_ids
        awake = free()
        llm.sleep()
        assert free() - awake > 8 * GIB
        ones = torch.ones(512, 512, device="cuda")
        for _ in range(64):  # Each of torch's streams has a workspace of cuBLAS's.
            with torch.cuda.stream(torch.cuda.Stream()):
                assert (ones @ ones).max() == 512
        trainers = torch.empty(free() - 4 * GIB, dtype=torch.uint8, device="cuda").fill_(255)
        with pytest.raises(EngineError, match=r"kv_cache can't wake up: it needs 8\.\d GiB"):
            llm.wake_up()
        assert llm.is_sleeping()
        del trainers
        llm.wake_up()
        assert llm.generate(random_tokens(30), greedy)[0].outputs[0].token_ids == expected
        awake = free()
    assert free() - awake > 8 * GIB
