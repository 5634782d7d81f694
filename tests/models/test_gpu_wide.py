"""A model wide enough for Hopper's thin products, on one rank and two, beside an adapter."""

import pytest
import torch

import engine.llm
from engine import LLM
from tests.models.test_gpu_lora import PARAMS, SETTINGS, merge
from tests.models.yardstick import ALLOWED, PROMPTS, error_ratios, references
from tests.processes import launch_here, on_ranks
from tests.tiny import save_tiny

WIDE = {"hidden_size": 2048, "intermediate_size": 2304, "head_dim": 64, "initializer_range": 0.03}


def ask(folder, ranks, adapter):
    """The results without the adapter and with it, and how often the MLP was thin and fused."""
    from engine.kernels.gpu import gated_products

    calls, fused = [], gated_products.thin_gated_product
    gated_products.thin_gated_product = lambda *given: calls.append(1) or fused(*given)
    if ranks > 1:
        engine.llm.find_launcher = launch_here
    with LLM(folder, tensor_parallel_size=ranks, **SETTINGS) as llm:
        results = [llm.generate(PROMPTS, PARAMS, lora_request=each) for each in (None, adapter)]
    return *results, len(calls)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_scores_are_within_bfloat16_error(tmp_path, ranks):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    folder = save_tiny(tmp_path / "base", tokenizer=False, **WIDE)
    adapter, merged = merge(folder, 4)
    base = references(folder, "cuda")
    for plain, adapted, fused_calls in on_ranks(ranks, tmp_path, ask, folder, ranks, adapter):
        assert fused_calls
        assert max(error_ratios(plain, *base)) < ALLOWED
        assert max(error_ratios(adapted, *references(merged, "cuda"))) < ALLOWED
        assert min(error_ratios(adapted, *base)) > 2 * ALLOWED
