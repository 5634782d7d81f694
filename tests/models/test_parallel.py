"""Tensor parallelism: ranks in real processes give one rank's logits."""

import multiprocessing
import os
from datetime import timedelta
from functools import partial

import pytest
import torch
from torch import distributed

from engine.errors import RequestError
from engine.kernels.attention import LayerCache
from engine.models.checkpoint.weights import update_weights
from engine.models.parallel import Group
from tests.models import harness
from tests.models.harness import TOLERANCE, WEIGHT_ONLY, decoder_logits, distance, long_rope
from tests.models.packing import LAYOUTS, pack
from tests.tiny import FAMILIES, UNUSUAL_ATTENTION, save_tiny

# Most have 2 KV heads, fewer than 4 ranks, and no vocabulary divides.
MODELS = {family: (family, {}) for family in FAMILIES} | {
    "one KV head, biases": ("llama", {"num_key_value_heads": 1, "mlp_bias": True}),
    "a rank with padding alone": ("phi", {"vocab_size": 33}),
    "longrope": ("phi3", long_rope(8)),
    "whole experts with biases": ("gpt_oss", {"num_local_experts": 6}),
    "whole experts beside an MLP": ("gemma4_text", {}),
    "whole experts in groups": ("deepseek_v3", {}),
}
# A dense layer, and one of experts. Four ranks cut the blocks of both, and two cut some.
PACKED = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "moe_intermediate_size": 256,
    "num_experts": 6,
    "mlp_only_layers": [0],
}
NAMES = [*MODELS, *LAYOUTS]
load_decoder = partial(harness.load_decoder, ops=WEIGHT_ONLY)  # Ranks would round other groups.
TOKENS = [0, 32, *range(3, 33), 1, 2]


def logits_of(decoder):
    size = decoder.spec.vocab_size
    return decoder_logits(decoder, [(token * 37) % size for token in TOKENS] + [size - 1], 2).cpu()


def run_rank(rank, root, names, sizes, device):
    """Join a group of each size in turn, and save what this rank computes in it."""
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    results = {}
    for size in (size for size in sizes if rank < size):
        store = f"file://{root}/store-{device}-{size}"
        distributed.init_process_group("gloo", store, timedelta(seconds=120), size, rank)
        group = Group.current()
        for name in names:
            results[size, name] = logits_of(
                load_decoder(
                    root / name,
                    group,
                    device=device,
                    enable_expert_parallel=name.startswith("whole"),
                )
            )

        decoder = load_decoder(root / "llama", group, device=device)
        with pytest.raises(RequestError):
            update_weights(decoder, root / ("absent" if rank == 1 else "new"))
        results[size, "refused"] = logits_of(decoder)
        update_weights(decoder, root / "new")
        results[size, "new"] = logits_of(decoder)

        group.broadcast(first := torch.tensor([rank + 5], device=device))
        results[size, "collectives"] = (int(first), group.minimum(10 - rank), group.capturable)
        distributed.destroy_process_group()
    torch.save(results, root / f"{device}-{rank}.pt")


def run_ranks(root, names, sizes, device):
    # Forked ranks share one import of torch, but CUDA may not survive a fork.
    context = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
    multiprocessing.set_forkserver_preload([__name__])
    ranks = [
        context.Process(target=run_rank, args=(rank, root, names, sizes, device), daemon=True)
        for rank in range(max(sizes))
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * len(ranks)
    return [torch.load(root / f"{device}-{rank}.pt") for rank in range(len(ranks))]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    for name, (family, overrides) in MODELS.items():
        save_tiny(root / name, family, tokenizer=False, **overrides)
    for layout in LAYOUTS:
        pack(save_tiny(root / layout, "qwen3_moe", tokenizer=False, **PACKED), layout)
    save_tiny(root / "new", seed=1, tokenizer=False)
    return root


@pytest.fixture(scope="module")
def results(root):
    return run_ranks(root, NAMES, (4, 2), "cpu")


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", NAMES)
def test_every_rank_has_one_ranks_logits(root, results, size, name):
    first = results[0][size, name]
    assert distance(first, logits_of(load_decoder(root / name))) < TOLERANCE
    assert all(torch.equal(rank[size, name], first) for rank in results[:size])


@pytest.mark.parametrize("size", [2, 4])
def test_an_update_reaches_every_rank_or_none(root, results, size):
    assert torch.equal(results[0][size, "refused"], results[0][size, "llama"])
    assert distance(results[0][size, "new"], logits_of(load_decoder(root / "new"))) < TOLERANCE


def test_collectives_agree_on_every_rank(results):
    assert [rank[4, "collectives"] for rank in results] == [(5, 7, False)] * 4


@pytest.mark.gpu
def test_two_ranks_share_a_card_through_gloo(root):
    names = ["llama", "gemma2", "qwen3_moe", "gpt2", "fp8 by block", "gptq desc_act"]
    names += ["qwen3_5_moe_text", "nemotron_h", *UNUSUAL_ATTENTION, "minimax_m2"]
    names += ["whole experts with biases"]
    for rank in run_ranks(root, names, (2,), "cuda"):
        for name in [*names, "new"]:
            assert distance(rank[2, name], logits_of(load_decoder(root / name))) < TOLERANCE


@pytest.mark.gpu
def test_nccl_collectives_replay_inside_a_graph(root, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    graph = torch.cuda.CUDAGraph()
    try:
        decoder = load_decoder(root / "llama", Group.current(), device="cuda")
        assert decoder.group.capturable
        tokens, rows = (torch.arange(4, dtype=torch.int32, device="cuda") for _ in range(2))
        cache = LayerCache(torch.zeros(2, 1, 4, 2, 16, device="cuda"), rows, lambda q, scales: q)

        def run():
            logits = torch.empty(4, decoder.spec.vocab_size, device="cuda")
            states = decoder.forward(tokens, rows, [cache] * 2)
            decoder.logits(states, logits)
            return logits

        before = run()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            replayed = run()
        tokens += 50
        graph.replay()
        assert distance(replayed, run()) < TOLERANCE < distance(replayed, before)
    finally:
        graph.reset()  # NCCL waits for the graphs that use it.
        distributed.destroy_process_group()
