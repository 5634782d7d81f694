"""Several ranks as Ray actors give what one rank gives."""

import json
import re
import sys

import psutil
import pytest
import ray

from cluster.ray_support.embedded import embedded_ray
from engine import LLM, RequestError, SamplingParams, StartupError, StructuredOutputsParams
from tests.cluster.running import Running, greedy_tokens, quire
from tests.heads import save_with_head, speculating
from tests.models.packing import pack
from tests.models.scores import assert_right_when_crowded
from tests.runtime.test_host_pages import converse
from tests.test_lora import LORA, assert_mixed_batch_equals_peft, three_adapters
from tests.tiny import RECENT, save_tiny

pytestmark = pytest.mark.timeout(900)
SMALL = {"device": "cpu", "num_gpu_blocks_override": 128, "max_num_batched_tokens": 24}
PROMPTS = ["Hello there", "in the beginning " * 8, "{"]
SCORED = {"max_tokens": 24, "logprobs": 3, "prompt_logprobs": 2}
GRAMMAR = StructuredOutputsParams(grammar='start: "<" W ("," W)+ ">"\nW: /[a-f]{2,6}/')
PARAMS = [
    SamplingParams(temperature=0, **SCORED),
    SamplingParams(seed=1, n=2, **SCORED),
    SamplingParams(seed=2, n=2, structured_outputs=GRAMMAR, **SCORED),
]


@pytest.fixture(scope="class")
def _ray():
    with embedded_ray(8):
        yield


def ranks():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if child.name().startswith("ray::Rank")]


def answers(llm):
    """Every token, and every score."""
    tokens, rows = [], []
    for output in llm.generate(PROMPTS, PARAMS, use_tqdm=False):
        tokens += [choice.token_ids for choice in output.outputs]
        rows += output.prompt_logprobs[1:]
        rows += [row for choice in output.outputs for row in choice.logprobs]
    return tokens, [score.logprob for row in rows for score in row.values()]


def assert_same(one, other):
    assert one[0] == other[0]
    assert one[1] == pytest.approx(other[1], abs=1e-4)


@pytest.mark.usefixtures("_ray")
class TestOnOneRay:
    @pytest.mark.slow
    @pytest.mark.parametrize("size", [2, 4])
    @pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe"])
    def test_ranks_give_one_ranks_tokens_and_scores(self, family, size, tmp_path):
        folder = save_tiny(tmp_path, family)
        with LLM(folder, **SMALL) as one, LLM(folder, tensor_parallel_size=size, **SMALL) as many:
            assert_same(answers(many), answers(one))

    @pytest.mark.parametrize(
        ("family", "whole"),
        [
            ("gpt_oss", True),
            *(pytest.param(name, False, marks=pytest.mark.slow) for name in RECENT),
        ],
    )
    def test_two_ranks_equal_transformers_with_hits_and_preemption(self, family, whole, tmp_path):
        folder = save_tiny(tmp_path, family, tokenizer=False)
        assert_right_when_crowded(folder, tensor_parallel_size=2, enable_expert_parallel=whole)

    def test_two_ranks_rebuild_their_states_after_the_loss_of_one(self, tmp_path):
        folder = save_tiny(tmp_path, "qwen3_5_moe_text")
        with LLM(folder, **SMALL) as llm:
            expected = answers(llm)
        with LLM(folder, tensor_parallel_size=2, **SMALL) as llm:
            assert_same(answers(llm), expected)
            ranks()[0].kill()
            assert_same(answers(llm), expected)
            assert llm.get_stats().worker_restarts == 1

    @pytest.mark.slow
    @pytest.mark.parametrize("drafter", ["mtp", "eagle3", "draft_model"])
    def test_two_ranks_draft_as_one_does_also_after_the_loss_of_one(self, drafter, tmp_path):
        family = "qwen3_5_moe_text" if drafter == "mtp" else "llama"
        folder, config, _ = save_with_head(tmp_path, family)
        if drafter == "draft_model":  # Its ranks' slices of the vocabulary differ from the model's.
            config = {"model": save_tiny(tmp_path / "small", "qwen3", vocab_size=280)}
        with LLM(folder, **SMALL) as llm:
            expected = answers(llm)
        settings = SMALL | {"speculative_config": speculating(**config)}
        with LLM(folder, **settings) as llm:
            answers(llm)
            accepted = llm.get_stats().accepted_tokens
        with LLM(folder, tensor_parallel_size=2, **settings) as llm:
            assert_same(answers(llm), expected)
            assert llm.get_stats().accepted_tokens == accepted > 0
            ranks()[0].kill()
            assert_same(answers(llm), expected)
            assert llm.get_stats().worker_restarts == 1

    @pytest.mark.slow
    def test_two_ranks_have_a_host_tier_also_after_the_loss_of_one(self, checkpoints):
        settings = SMALL | {"tensor_parallel_size": 2}
        with LLM(checkpoints[0], **settings) as llm:
            expected = converse(llm)
        settings |= {"num_gpu_blocks_override": 8, "kv_offloading_size": 0.01}
        with LLM(checkpoints[0], **settings) as llm:
            assert converse(llm) == expected
            loaded = llm.get_stats().host_cached_tokens
            ranks()[0].kill()
            assert converse(llm)[0] == expected[0]
            stats = llm.get_stats()
        assert stats.worker_restarts == 1
        assert stats.host_cached_tokens > loaded > 0

    @pytest.mark.parametrize(
        ("family", "layout"),
        [
            ("llama", "gptq desc_act"),
            *(
                pytest.param(family, None, marks=pytest.mark.slow)
                for family in ("deepseek_v3", "qwen3_next", "gpt2", "nemotron_h")
            ),
        ],
    )
    def test_two_ranks_keep_adapters_through_the_loss_of_one(self, family, layout, tmp_path):
        folder = save_tiny(
            tmp_path / "base", family, **{"intermediate_size": 128} if layout else {}
        )
        base = pack(folder, layout) if layout else folder
        adapters = three_adapters(base, tmp_path)
        with LLM(folder, tensor_parallel_size=2, max_cpu_loras=2, **LORA) as llm:
            assert_mixed_batch_equals_peft(llm, base, adapters)
            ranks()[0].kill()
            assert_mixed_batch_equals_peft(llm, base, adapters)
            assert llm.get_stats().worker_restarts == 1

    def test_two_ranks_keep_new_weights_through_the_loss_of_one(self, checkpoints):
        with LLM(checkpoints[0], tensor_parallel_size=2, **SMALL) as many:
            with pytest.raises(RequestError, match="not a folder"):
                many.update_weights("/no/such/folder")
            with LLM(checkpoints[0], **SMALL) as one:
                assert_same(answers(many), answers(one))
            assert many.update_weights(checkpoints[1]) == 1
            first = ranks()
            first[-1].kill()
            with LLM(checkpoints[1], **SMALL) as one:
                assert_same(answers(many), answers(one))
            assert many.get_stats().worker_restarts == 1
            assert len(ranks()) == 2
            assert not set(ranks()) & set(first)

    def test_missing_gpus_are_named_instead_of_awaited(self, checkpoints):
        if ray.cluster_resources().get("GPU", 0) >= 4:
            pytest.skip("this machine has the GPUs")
        with pytest.raises(StartupError, match=r"needs 4 GPUs and the cluster has \d"):
            LLM(checkpoints[0], device="cuda", tensor_parallel_size=4)

    @pytest.mark.slow
    def test_a_ranks_start_up_error_arrives_as_one_line(self, tmp_path):
        (save_tiny(tmp_path) / "model.safetensors").write_bytes(b"damaged")
        with pytest.raises(StartupError, match=r"^can't read .*model.safetensors[^\n]*$"):
            LLM(tmp_path, tensor_parallel_size=2, **SMALL)


@pytest.mark.slow
def test_a_script_that_never_closes_its_llm_leaves_no_process(checkpoints):
    program = (
        "from engine import LLM, SamplingParams\n"
        f"llm = LLM({checkpoints[0]!r}, tensor_parallel_size=2, **{SMALL})\n"
        "params = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)\n"
        "print('tokens', llm.generate([5, 6], params)[0].outputs[0].token_ids)"
    )
    with Running([sys.executable, "-c", program]) as script:
        assert script.process.wait(600) == 0
        assert f"tokens {greedy_tokens(checkpoints[0], [5, 6], 5)}" in script.output
        assert not re.search("Traceback|Warning", script.output)
        assert script.processes() == []


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_run_batch_starts_its_own_engine(checkpoints, size):
    body = {"prompt": [5, 6], "max_tokens": 5, "temperature": 0, "return_token_ids": True}
    line = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body})
    flags = ["--model", checkpoints[0], "-tp", size, "--device", "cpu"]
    result = quire("run-batch", "-i", "-", "-o", "-", *flags, input=line)
    assert result.returncode == 0, result.stderr
    (choice,) = json.loads(result.stdout)["response"]["body"]["choices"]
    assert choice["token_ids"] == greedy_tokens(checkpoints[0], [5, 6], 5)
