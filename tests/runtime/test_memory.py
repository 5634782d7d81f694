"""The default number of slots, at real shapes and with the memory that real cards leave."""

import json

import pytest

from benchmarks.shapes import SHAPES
from engine import EngineConfig
from engine.frontend.model_info import ModelInfo
from engine.runtime.memory import GIB, count_slots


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
