"""Sharded checkpoints from a Hub on loopback, through the real `huggingface_hub`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.hub import local_hub
from tests.models.harness import decoder_logits, load_decoder, load_reference
from tests.tiny import save_tiny

NAME = "someone/sharded"
FETCH = f"""
from engine.models.checkpoint.source import find_model, find_weights
find_weights({NAME!r})
print(find_model({NAME!r}))
"""


@pytest.fixture
def hub():
    with local_hub() as hub:
        yield hub


def test_one_copy_of_the_shards_is_fetched_once_and_then_loads_offline(hub, tmp_path):
    whole = save_tiny(tmp_path / "whole", tokenizer=False)
    expected = decoder_logits(load_decoder(whole))
    published = tmp_path / "published"
    load_reference(whole).save_pretrained(published, max_shard_size="90KB")
    needed = sorted(file.name for file in published.iterdir())
    assert sum(name.endswith(".safetensors") for name in needed) > 2
    for name in ("consolidated.safetensors", "pytorch_model.bin"):
        (published / name).write_text("another copy of the weights")
    hub.push(NAME, published)

    # The Hub's client reads these at import, so each fetch is a process of its own.
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home")}
    for offline in "001":
        command = [sys.executable, "-c", FETCH]
        folder = subprocess.check_output(command, env=env | {"HF_HUB_OFFLINE": offline}, text=True)
        assert sorted(hub.downloads) == needed
        assert torch.equal(decoder_logits(load_decoder(Path(folder.strip()))), expected)
