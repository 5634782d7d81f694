"""Whole engines whose ranks sample on slices. Each rank has a driver, and all plan alike."""

import pytest
import torch
from torch import distributed

import engine.llm
from engine import LLM, SamplingParams, StructuredOutputsParams
from tests.pooling import save_reranker
from tests.processes import launch_here, on_ranks
from tests.tiny import save_tiny

SMALL = {
    "dtype": "float32",
    "num_gpu_blocks_override": 64,
    "max_model_len": 128,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 32,
}
PROMPT = "in the beginning " * 3
SETTINGS = [
    {"top_p": 0.8, "repetition_penalty": 1.3, "logit_bias": {7: 2, 270: 2}, "min_tokens": 6},
    {"top_k": 9, "top_p": 0.7, "frequency_penalty": 1, "logprobs": 3, "prompt_logprobs": 2},
    {"top_p": 0.6, "temperature": 0.8, "logprobs": 3, "logprobs_mode": "processed"},
    {"top_k": 257, "temperature": 9, "logprobs": 0, "logprobs_mode": "processed"},
]
PARAMS = [SamplingParams(max_tokens=8, n=2, seed=1, **each) for each in SETTINGS]
GUIDED = SamplingParams(
    max_tokens=8, seed=1, top_p=0.8, structured_outputs=StructuredOutputsParams(regex="[ -z]{30}")
)


def flatten(results):
    """Every token and rank, and every logprob."""
    outputs = [output for result in results for output in result.outputs]
    rows = [row for result in results for row in (result.prompt_logprobs or [])[1:]]
    rows += [row for output in outputs for row in output.logprobs or []]
    scores = [(token, score) for row in rows for token, score in row.items()]
    exact = [output.token_ids for output in outputs], [(t, score.rank) for t, score in scores]
    return exact, [score.logprob for _, score in scores]


def answers(llm):
    """Alone, each request has its own `Need`. Together, they have the greatest."""
    results = [llm.generate(PROMPT, each, use_tqdm=False)[0] for each in [*PARAMS, GUIDED]]
    return flatten(results + llm.generate([PROMPT] * len(PARAMS), PARAMS, use_tqdm=False))


def verdicts(llm):
    return [], [each.outputs.score for each in llm.score("rain", ["snow", "a wet day"])]


def alone_and_in_company(llm):
    (alone,) = llm.generate(PROMPT, PARAMS[1], use_tqdm=False)
    llm.reset_prefix_cache()
    others = llm.generate(["a", PROMPT, "b c", "d"], PARAMS, use_tqdm=False)
    return flatten([alone]), flatten(others[1:2])


def ask_ranks(folder, ask, settings):
    engine.llm.find_launcher = launch_here
    with LLM(folder, tensor_parallel_size=2, **SMALL, **settings) as llm:
        return ask(llm)


def assert_same(actual, expected):
    assert actual[0] == expected[0]
    assert actual[1] == pytest.approx(expected[1], abs=1e-4)


@pytest.mark.parametrize(("save", "ask"), [(save_tiny, answers), (save_reranker, verdicts)])
def test_two_ranks_answer_as_one(tmp_path, save, ask):
    folder = save(tmp_path / "model")
    first, second = on_ranks(2, tmp_path, ask_ranks, folder, ask, {})
    assert first == second
    with LLM(folder, enforce_eager=True, **SMALL) as llm:
        assert_same(first, ask(llm))


@pytest.mark.gpu
def test_deterministic_ranks_give_the_same_bits_in_company(tmp_path):
    arguments = save_tiny(tmp_path / "model"), alone_and_in_company, {"deterministic": True}
    for alone, in_company in on_ranks(2, tmp_path, ask_ranks, *arguments):
        assert alone == in_company


@pytest.mark.gpu
def test_graphs_replay_every_need_over_nccl(tmp_path, monkeypatch):
    folder = save_tiny(tmp_path)
    with LLM(folder, enforce_eager=True, **SMALL) as llm:
        expected = answers(llm)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(engine.llm, "find_launcher", launch_here)
    store = distributed.HashStore()
    card = torch.device("cuda", 0)
    distributed.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=card)
    try:
        with LLM(folder, **SMALL) as llm:
            monkeypatch.delattr("engine.runtime.vocabulary.Slices.draw")  # Only a graph can, now.
            assert_same(answers(llm), expected)
    finally:
        distributed.destroy_process_group()
