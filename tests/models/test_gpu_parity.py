"""Every family in bfloat16, on both attention back ends, with and without CUDA graphs."""

import pytest
import torch

from tests.models.harness import edit_config
from tests.models.yardstick import ALLOWED, MODELS, TRITON_ONLY, error_ratios, references, run, save

CASES = [(name, backend) for name in MODELS for backend in ("triton", "flashinfer")]
CASES += [(name, "triton") for name in TRITON_ONLY]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "backend"), CASES)
def test_scores_are_within_bfloat16_error(tmp_path, name, backend):
    models = references(save(tmp_path, name), "cuda")
    ratios = {
        mode: error_ratios(run(tmp_path, attention_backend=backend, enforce_eager=eager), *models)
        for mode, eager in [("eager", True), ("graphs", False)]
    }
    assert all(ratio < ALLOWED for pair in ratios.values() for ratio in pair), ratios


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_an_mlp_that_is_fused_at_any_size_is_within_bfloat16_error(tmp_path, name, monkeypatch):
    gated = pytest.importorskip("engine.kernels.gpu.gated_products")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    monkeypatch.setattr(gated, "LEAST_WAVES", 0)
    calls, fused = [], gated.gated_product
    monkeypatch.setattr(gated, "gated_product", lambda *given: calls.append(1) or fused(*given))
    models = references(save(tmp_path, name), "cuda")
    assert max(error_ratios(run(tmp_path), *models)) < ALLOWED
    assert calls


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("gemma2-128", {"attn_logit_softcapping": None}),
        ("mistral", {"sliding_window": 13}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("gpt_oss", {"swiglu_limit": 1.0}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("nemotron_h", {"time_step_limit": [0, 0.6]}),
    ],
)
def test_the_tolerance_passes_the_torch_twins_and_catches_a_fault(tmp_path, name, fault):
    models = references(save(tmp_path, name), "cpu")
    assert max(error_ratios(run(tmp_path, device="cpu"), *models)) < ALLOWED
    assert min(error_ratios(run(edit_config(tmp_path, **fault), device="cpu"), *models)) > ALLOWED
