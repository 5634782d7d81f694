"""The choice of attention on cards and installs that the tests' machine doesn't have."""

from types import SimpleNamespace

import pytest
import torch

from engine import EngineConfig, StartupError
from engine.kernels.attention import AttentionSetup
from engine.kernels.choose import choose_attention

pytest.importorskip("triton")
from engine.kernels.gpu import flashinfer_attention, flashinfer_modules, triton_attention


@pytest.mark.parametrize(
    ("version", "capability", "head_dim", "reason"),
    [
        ("0.1.0", (9, 0), 256, "version 0.1.0 .* soft cap"),
        ("0.7.8", (7, 5), 256, "compute capability 8.0 .* soft cap"),
        ("0.7.8", (9, 0), 96, "head size 96"),
    ],
)
def test_what_flashinfer_cannot_run_goes_to_triton_aloud_or_is_refused(
    monkeypatch, caplog, version, capability, head_dim, reason
):
    monkeypatch.setattr(flashinfer_modules, "version", lambda _: version)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(triton_attention, "TritonAttention", lambda spec, *_: ("triton", spec.cap))
    monkeypatch.setattr(flashinfer_attention, "FlashInferAttention", None)
    monkeypatch.setattr(flashinfer_modules.log, "handlers", [caplog.handler])
    table = SimpleNamespace(rows=SimpleNamespace(is_cuda=True))
    spec = AttentionSetup(
        heads=2, kv_heads=1, head_dim=head_dim, scale=1, cap=50, window=None,
        dtype=torch.float16, max_tokens=1, max_decodes=1, max_prefills=1,
    )  # fmt: skip
    assert choose_attention(EngineConfig(model="m"), spec, table) == ("triton", 50)
    with pytest.raises(StartupError, match=reason) as refusal:
        choose_attention(EngineConfig(model="m", attention_backend="flashinfer"), spec, table)
    assert caplog.messages[0].partition(": ")[2] in str(refusal.value)
