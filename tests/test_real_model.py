"""Greedy tokens of a real model against transformers', in float32 on the CPU."""

import pytest
import torch
import transformers

from engine import LLM, SamplingParams

TEXTS = [
    "The capital of France is",
    "Once upon a time, in a village by the sea, there lived an old fisherman who had never once",
    "def fibonacci(n):",
]
GREEDY = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)


@pytest.fixture(scope="module")
def expected(real_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    model = transformers.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    outputs = []
    for text in TEXTS:
        inputs = tokenizer(text, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=16, do_sample=False, eos_token_id=None)[
            0, -16:
        ]
        outputs.append((ids.tolist(), tokenizer.decode(ids, skip_special_tokens=True)))
    return outputs


def complete(llm, texts):
    results = llm.generate(texts, GREEDY)
    return [(result.outputs[0].token_ids, result.outputs[0].text) for result in results]


def test_alone_in_a_batch_and_from_the_cache(real_model, expected):
    with LLM(real_model, device="cpu") as llm:
        assert complete(llm, TEXTS[1]) == expected[1:2]
        assert complete(llm, TEXTS) == expected
        assert llm.get_stats().cached_tokens == 16
        (answer,) = llm.chat([{"role": "user", "content": "What is the capital of Italy?"}], GREEDY)
        assert "Rome" in answer.outputs[0].text


def test_tiny_chunks_and_preemption_leave_the_tokens_alone(real_model, expected):
    tight = {"max_num_batched_tokens": 3, "block_size": 4, "num_gpu_blocks_override": 11}
    with LLM(real_model, device="cpu", **tight) as llm:
        assert complete(llm, TEXTS) == expected
        assert llm.get_stats().preemptions > 0
