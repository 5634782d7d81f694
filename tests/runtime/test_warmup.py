"""`quire warmup` leaves nothing for a start or a request to compile."""

import os
import subprocess
import sys

import pytest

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
