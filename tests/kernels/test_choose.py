"""The choice of attention on cards and installs that the tests' machine doesn't have."""

import subprocess
import sysconfig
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
    monkeypatch.setattr(
        triton_attention, "TritonAttention", lambda spec, *_, **__: ("triton", spec.cap)
    )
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


SETUP = AttentionSetup(
    heads=2, kv_heads=1, head_dim=64, scale=1, cap=None, window=None,
    dtype=torch.float16, max_tokens=1, max_decodes=1, max_prefills=1,
)  # fmt: skip


@pytest.fixture
def scripts(tmp_path, monkeypatch):
    """The scripts of an environment that isn't active, with FlashInfer and a built module."""
    module = SimpleNamespace(
        is_aot=False, is_compiled=True, build_and_load=lambda: subprocess.check_output("ninja")
    )
    monkeypatch.setattr(flashinfer_modules, "version", lambda _: flashinfer_modules.VERSION)
    monkeypatch.setattr(flashinfer_modules, "_module", lambda *_: module)
    monkeypatch.setattr(flashinfer_modules, "CUDA_HOME", "/toolkit")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path / "elsewhere"))
    return tmp_path


def obstacle():
    return flashinfer_modules.obstacle(EngineConfig(model="m"), SETUP, may_compile=False)


def test_flashinfer_finds_the_ninja_of_an_environment_that_is_not_active(scripts):
    assert "it needs ninja" in obstacle()
    (scripts / "ninja").write_text("#!/bin/sh\necho built")
    (scripts / "ninja").chmod(0o755)
    assert obstacle() is None
    assert flashinfer_modules.load(SETUP) == (b"built\n", None)


@pytest.mark.parametrize("kind", [ImportError, PermissionError, RuntimeError])
def test_a_flashinfer_that_installed_and_does_not_load_is_passed_over(scripts, monkeypatch, kind):
    def fail(*_):
        raise kind("the cause")

    monkeypatch.setattr(flashinfer_modules, "_module", fail)
    assert "the cause" in obstacle()
