"""Warming up leaves nothing for a request to compile, and changes no output."""

import os
import subprocess
import sys

import pytest

from engine import LLM, LoRARequest, SamplingParams
from engine.runtime.warmup import run_largest_steps
from engine.runtime.worker import Worker
from tests.adapters import save_adapter
from tests.heads import save_with_head, speculating
from tests.tiny import save_tiny

EVERY_FEATURE = """
import sys
from engine import LLM, SamplingParams, StructuredOutputsParams

features = [
    {"temperature": 0},
    {"n": 24, "top_k": 9, "top_p": 0.9, "logprobs": 5},
    {"prompt_logprobs": 3, "presence_penalty": 1, "logit_bias": {7: 1}, "min_tokens": 3},
    {"structured_outputs": StructuredOutputsParams(regex="yes, it is [a-z]+")},
]
with LLM(sys.argv[1], num_gpu_blocks_override=2048) as llm:
    params = [SamplingParams(**each) for each in features]
    for each in params:
        llm.generate("Hello", each)
    llm.generate([f"{n} " + "word " * 3000 for n in range(len(params))], params)
"""


@pytest.mark.gpu
def test_nothing_compiles_after_warmup(real_model, tmp_path):
    def kernels_after(*arguments):
        environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
        subprocess.run([sys.executable, *arguments], check=True, env=environment)
        return set(tmp_path.rglob("*.cubin"))

    warmed = kernels_after("-m", "cluster", "warmup", real_model, "--num-gpu-blocks-override=2048")
    assert len(warmed) > 10
    assert kernels_after("-c", EVERY_FEATURE, real_model) == warmed


@pytest.mark.gpu
def test_without_graphs_no_batch_size_compiles_attention(tmp_path, monkeypatch):
    knobs = pytest.importorskip("triton").knobs
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    folder = save_tiny(tmp_path, tokenizer=False, **heads)
    small = {"max_num_seqs": 4, "num_gpu_blocks_override": 64, "attention_backend": "triton"}
    with LLM(folder, skip_tokenizer_init=True, enforce_eager=True, **small) as llm:
        compiled = []
        monkeypatch.setattr(
            knobs.runtime, "jit_cache_hook", lambda fn, **_: compiled.append(fn.name)
        )
        for requests in range(1, 5):
            prompts = [{"prompt_token_ids": [requests] * 9}] * requests
            llm.generate(prompts, SamplingParams(max_tokens=3, ignore_eos=True), use_tqdm=False)
    assert not {name.rpartition(".")[2] for name in compiled} & {"attend", "merge"}


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "deepseek_v3"])
def test_warming_up_without_graphs_changes_no_output(tmp_path, monkeypatch, family):
    """A CPU start skips these steps, so they are put in where a GPU's start has them."""
    folder, head, _ = save_with_head(tmp_path, family)
    adapter = LoRARequest("lora", 1, save_adapter(folder, tmp_path / "lora"))
    settings = {"device": "cpu", "enable_lora": True, "speculative_config": speculating(**head)}
    small = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "num_gpu_blocks_override": 64}
    params = SamplingParams(seed=1, max_tokens=6, ignore_eos=True, logprobs=0)

    def outputs():
        with LLM(folder, **settings, **small) as llm:
            prompts = [list(range(10, 31))] * 2
            results = llm.generate(prompts, params, lora_request=[adapter, None], use_tqdm=False)
        return [(each.outputs[0].token_ids, each.outputs[0].cumulative_logprob) for each in results]

    load = Worker._load

    def load_and_warm_up(worker, setup, drafter):
        load(worker, setup, drafter)
        run_largest_steps(worker.runner, setup)

    expected = outputs()
    monkeypatch.setattr(Worker, "_load", load_and_warm_up)
    assert outputs() == expected
