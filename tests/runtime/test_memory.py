"""The default number of slots, at real shapes and with the memory that real cards leave."""

import json

import pytest
import torch

from benchmarks.shapes import SHAPES
from engine import EngineConfig
from engine.frontend.model_info import ModelInfo
from engine.runtime.memory import GIB, Memory, count_slots


@pytest.mark.parametrize(
    ("shape", "changes", "settings", "unused_gib", "slots"),
    [
        ("8b", {}, {}, 57, 1024),
        ("8b", {}, {}, 18.5, 512),
        ("8b", {}, {"max_model_len": 131072}, 18.5, 256),
        ("8b", {}, {}, 6, 256),
        ("8b", {}, {}, 0, 256),
        ("qwen3-30b-a3b", {}, {}, 15, 512),
        ("8b", {}, {"num_gpu_blocks_override": 4096}, 57, 256),
        ("8b", {}, {"max_num_batched_tokens": 600}, 57, 512),
        ("1b", {}, {}, 18, 768),  # Its pool could fill more, but they would cost too much of it.
        ("8b", {"max_position_embeddings": 10**7}, {}, 57, 256),
    ],
)
def test_slots_follow_what_the_pool_can_fill_and_afford(
    tmp_path, shape, changes, settings, unused_gib, slots
):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape] | changes))
    config = EngineConfig(model=tmp_path, skip_tokenizer_init=True, **settings)
    assert count_slots(ModelInfo.load(config, "cuda").setup, int(unused_gib * GIB)) == slots


def pool_on_a_card(tmp_path, monkeypatch, *, used_at_start, uses_nccl):
    """Of 80 GiB, with 20 of weights and no activations."""
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["8b"]))
    config = EngineConfig(model=tmp_path, skip_tokenizer_init=True, gpu_memory_utilization=0.75)
    free = 80 * GIB - used_at_start
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, 80 * GIB))
    for name in ("empty_cache", "max_memory_allocated", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    memory = Memory(ModelInfo.load(config, "cuda").setup, uses_nccl=uses_nccl)
    free -= 20 * GIB
    return memory.pool_bytes(graphs=False)


@pytest.mark.parametrize(
    ("uses_nccl", "used_at_start_mib", "kept_back_mib"),
    [
        (False, 500, 500 + 256),
        (False, 9000, 640 + 256),  # The rest belongs to another program.
        (True, 500 + 800, 500 + 800 + 256 + 512),
        (True, 9000, 640 + 1024 + 256 + 512),
    ],
)
def test_the_pool_leaves_room_for_nccls_buffers(
    tmp_path, monkeypatch, uses_nccl, used_at_start_mib, kept_back_mib
):
    used = used_at_start_mib << 20
    pool = pool_on_a_card(tmp_path, monkeypatch, used_at_start=used, uses_nccl=uses_nccl)
    assert pool == 40 * GIB - (kept_back_mib << 20)
