"""Layers of different shapes and windows share one pool."""

from dataclasses import replace

import pytest
import torch

from engine import LLM
from engine.models import families
from engine.models.checkpoint import weights
from engine.models.families.common import with_mixers
from tests.models.harness import TOLERANCE, decoder_logits, load_decoder, random_tokens
from tests.models.scores import CANDIDATES, as_table, generate
from tests.tiny import save_tiny


def uneven(config):
    spec = families.llama(config)
    rope = replace(spec.layers[0].mixer.rope, dim=8)
    spec = with_mixers(spec, [True, False, True], window=6, kv_heads=4)
    return with_mixers(spec, [False, True, False], heads=2, kv_heads=1, head_dim=24, rope=rope)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_engine_gives_the_logits_of_dense_attention(tmp_path, monkeypatch, device):
    monkeypatch.setitem(families.FAMILIES, "llama", uneven)
    monkeypatch.setattr(weights, "DUMMY_SPREAD", 0.7)
    save_tiny(tmp_path, tokenizer=False, num_hidden_layers=3)
    settings = {"load_format": "dummy", "device": device, "dtype": "float32", "block_size": 4}
    small = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 32}
    settings |= {"skip_tokenizer_init": True, "max_logprobs": CANDIDATES}
    with LLM(tmp_path, **settings | small) as llm:
        outputs = generate(llm, [random_tokens(length, length) for length in (7, 40)])
    decoder = load_decoder(tmp_path, device=device, load_format="dummy")
    for output in outputs:
        (choice,) = output.outputs
        tokens = output.prompt_token_ids + choice.token_ids[:-1]
        expected = decoder_logits(decoder, tokens).log_softmax(-1).cpu()
        ours = as_table(output.prompt_logprobs[1:] + choice.logprobs, expected)
        assert torch.nan_to_num(ours - expected).abs().max() < TOLERANCE
