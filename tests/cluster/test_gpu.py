"""What only a GPU can show. The same bodies run on the CPU, as slow tests."""

import pytest
import torch
import torch.distributed as dist

from cluster.ranks.workers import launch_workers
from cluster.ray_support.embedded import embedded_ray
from engine import LLM, SamplingParams
from engine.models.parallel import Group
from engine.runtime.worker import Worker
from tests.cluster.running import metric, quire_serve, streams_through
from tests.tiny import save_tiny

pytestmark = [
    pytest.mark.timeout(900),
    pytest.mark.parametrize(
        "device",
        [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)],
    ),
]
SMALL = {"num_gpu_blocks_override": 512, "max_num_seqs": 8, "max_num_batched_tokens": 256}
PROMPTS = [list(range(5, 5 + length)) for length in (3, 40, 170)]
BF16_ERROR = 0.15


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Four query heads for each KV head, of size 64, as FlashInfer has them."""
    sizes = {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 512}
    return save_tiny(tmp_path_factory.mktemp("wide"), initializer_range=0.05, **sizes)


def assert_scores_agree(llm, reference):
    """`reference` scores the tokens that `llm` decoded, so a near tie can't part the two."""
    decode = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True, logprobs=0)
    for output in llm.generate(PROMPTS, decode, use_tqdm=False):
        (choice,) = output.outputs
        rescore = SamplingParams(max_tokens=0, prompt_logprobs=0)
        whole = output.prompt_token_ids + choice.token_ids
        wanted = reference.generate(whole, rescore, use_tqdm=False)[0].prompt_logprobs[-16:]
        ours, theirs = (
            [row[token].logprob for row, token in zip(rows, choice.token_ids, strict=True)]
            for rows in (choice.logprobs, wanted)
        )
        assert ours == pytest.approx(theirs, abs=BF16_ERROR)


def test_real_weights_answer_through_ray_serve_and_outlive_their_worker(device, real_model):
    flags = ["--device", device, "--served-model-name", "small", "--max-num-seqs", 16]
    with quire_serve(real_model, *flags, "--max-model-len", 4096) as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        ask = {"model": "small", "messages": question, "temperature": 0, "max_tokens": 16}
        chunks = server.openai.chat.completions.create(**ask, stream=True)
        answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        print("answer:", answer)
        assert "Paris" in answer

        length = 3000 if device == "cuda" else 30
        (rank,) = server.running.processes("ray::Rank")
        results = streams_through(server, [{"prompt": "One", "max_tokens": length}] * 2, rank.kill)
        assert [(ending, len(tokens)) for ending, tokens in results] == [("finished", length)] * 2
        assert set(metric(server, "quire_worker_restarts_total").values()) == {1}
        assert server.running.stop() == 0
        assert server.running.processes() == []


def test_two_ranks_on_one_device_give_one_ranks_scores(device, folder, monkeypatch):
    # In place of the entry point, which a checkout that isn't installed lacks.
    monkeypatch.setattr(
        "engine.llm.find_launcher", lambda c: launch_workers if c.ranks_per_gpu > 1 else Worker
    )
    settings = SMALL | {"device": device, "dtype": "bfloat16", "enforce_eager": True}
    with (
        embedded_ray(2),
        LLM(folder, tensor_parallel_size=2, ranks_per_gpu=2, **settings) as two,
        LLM(folder, **settings) as one,
    ):
        assert_scores_agree(two, one)


def test_graphs_capture_the_collectives_of_a_one_rank_group(device, folder, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    on_gpu, captured, all_reduce = device == "cuda", [], dist.all_reduce

    def watched(*arguments, **options):
        captured.append(on_gpu and torch.cuda.is_current_stream_capturing())
        return all_reduce(*arguments, **options)

    settings = SMALL | {"device": device, "dtype": "bfloat16"}
    with LLM(folder, enforce_eager=True, **settings) as plain:
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=dist.HashStore(),
            rank=0,
            world_size=1,
            device_id=torch.device("cuda", 0) if on_gpu else None,
        )
        monkeypatch.setattr(dist, "all_reduce", watched)
        monkeypatch.setattr(
            "engine.llm.find_launcher", lambda _: lambda s: Worker(s, Group.current())
        )
        try:
            with LLM(folder, **settings) as grouped:
                assert_scores_agree(grouped, plain)
        finally:
            dist.destroy_process_group()
    assert captured
    assert any(captured) == on_gpu
