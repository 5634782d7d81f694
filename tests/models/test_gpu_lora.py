"""LoRA adapters through the whole engine on a GPU. The truth is transformers with them merged in.

These make their adapters without PEFT, which `tests/test_lora.py` compares with.
"""

import shutil
from dataclasses import replace

import pytest
import torch

from engine import LLM, LoRARequest, SamplingParams
from tests.heads import speculating
from tests.models.harness import random_tokens
from tests.models.packing import pack, read, write
from tests.models.scores import CANDIDATES
from tests.models.test_gpu_quantized import SHAPE
from tests.models.yardstick import ALLOWED, PROMPTS, error_ratios, references, save
from tests.tiny import save_tiny

SETTINGS = {
    "dtype": "bfloat16", "skip_tokenizer_init": True, "max_logprobs": CANDIDATES,
    "max_model_len": 128, "max_num_seqs": 8, "max_num_batched_tokens": 64,
    "num_gpu_blocks_override": 512, "attention_backend": "triton",
    "enable_lora": True, "max_loras": 2, "max_lora_rank": 32,
}  # fmt: skip
PARAMS = SamplingParams(
    max_tokens=12, seed=0, ignore_eos=True, logprobs=CANDIDATES, prompt_logprobs=CANDIDATES
)
ROUTING_CHANNELS = 8  # No layer may write them.


def merge(base, rank):
    """An adapter on all projections but routed experts, and a folder with it merged in."""
    generator = torch.Generator().manual_seed(rank)
    weights = read(base)
    tensors = {}
    for name, weight in weights.items():
        module = name.removesuffix(".weight")
        if "proj" in module.rpartition(".")[2] and ".experts." not in name and weight.ndim == 2:
            outputs, inputs = weight.shape
            down = (torch.randn(rank, inputs, generator=generator) * 0.1).bfloat16()
            up = (torch.randn(outputs, rank, generator=generator) * 0.2 / rank**0.5).bfloat16()
            up[:ROUTING_CHANNELS] = 0
            tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
            weights[name] = weight + up.float() @ down.float()
    merged = shutil.copytree(base, base.with_name(f"merged-{rank}"))
    write(merged, weights)
    config = {"r": rank, "lora_alpha": rank}
    return LoRARequest(f"rank-{rank}", rank, peft_config=config, lora_tensors=tensors), merged


def ratios_by_adapter(folder, wide, device, runs):
    """For each of `runs`, which are settings. There are more adapters than seats."""
    adapters, folders = zip(*(merge(wide, rank) for rank in (4, 16, 24)), (None, wide), strict=True)
    models = [references(each, device) for each in folders]
    prompts = [prompt for prompt in PROMPTS for _ in adapters]
    ratios = []
    for settings in runs:
        with LLM(folder, **SETTINGS | settings) as llm:
            results = llm.generate(prompts, PARAMS, lora_request=adapters * len(PROMPTS))
        ratios += [max(error_ratios(results[at::4], *pair)) for at, pair in enumerate(models)]
        assert min(error_ratios(results[::4], *models[-1])) > 2 * ALLOWED  # Adapters show.
    return ratios


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "phi3", "qwen3_5", "deepseek_v3"])
def test_scores_are_within_bfloat16_error_with_and_without_graphs(tmp_path, name):
    folder = save(tmp_path / "base", name)
    ratios = ratios_by_adapter(folder, folder, "cuda", [{"enforce_eager": True}, {}])
    assert max(ratios) < ALLOWED, ratios


@pytest.mark.gpu
def test_scores_on_an_int4_base_are_within_bfloat16_error(tmp_path):
    folder = save_tiny(tmp_path / "base", tokenizer=False, **SHAPE)
    ratios = ratios_by_adapter(folder, pack(folder, "gptq desc_act"), "cuda", [{}])
    assert max(ratios) < ALLOWED, ratios


@pytest.mark.gpu
@pytest.mark.parametrize("quantization", ["auto", "fp8"])
def test_deterministic_gives_the_same_bits_beside_any_adapters(tmp_path, quantization):
    folder = save_tiny(tmp_path / "base", tokenizer=False, **SHAPE | {"intermediate_size": 2304})
    adapters = [None, *(merge(folder, rank)[0] for rank in (4, 16, 24))]
    params = replace(PARAMS, prompt_logprobs=None)

    def scores(llm, adapter, others):
        llm.reset_prefix_cache()
        prompts = [random_tokens(9 * n + 1, n) for n in range(others)]
        chosen = [adapters[(n + others) % 4] for n in range(others)]
        results = llm.generate([*prompts, PROMPTS[3]], params, lora_request=[*chosen, adapter])
        return repr(results[-1].outputs[0].logprobs)

    with LLM(folder, deterministic=True, quantization=quantization, **SETTINGS) as llm:
        seen = [{scores(llm, adapter, others) for others in (0, 1, 6, 11)} for adapter in adapters]
    assert [len(each) for each in seen] == [1] * 4
    assert len(set.union(*seen)) == 4


@pytest.mark.gpu
def test_seats_outlast_sleep_and_a_draft_model_runs_beside_them(tmp_path):
    folder = save_tiny(tmp_path / "base", tokenizer=False, **SHAPE)
    (first, merged), (second, _) = merge(folder, 4), merge(folder, 24)
    drafts = speculating(method="draft_model", model=str(folder))
    with LLM(folder, enable_sleep_mode=True, speculative_config=drafts, **SETTINGS) as llm:
        llm.generate(PROMPTS, PARAMS, lora_request=first)
        llm.sleep(2)
        llm.add_lora(second)
        llm.wake_up()
        llm.reload_weights()
        results = llm.generate(PROMPTS * 2, PARAMS, lora_request=[first] * 4 + [second] * 4)
        assert llm.get_stats().draft_tokens > 0
    assert max(error_ratios(results[:4], *references(merged, "cuda"))) < ALLOWED
