"""Finds, builds and loads FlashInfer's compiled attention modules, and says when it can't."""

import logging
import shutil
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from torch.utils.cpp_extension import CUDA_HOME

from engine.config import EngineConfig
from engine.kernels.attention import AttentionSetup

log = logging.getLogger("quire")
VERSION = "0.7.8"
HEAD_SIZES = (64, 128, 256)  # Others compile, and then read out of bounds.
LARGEST_GROUP = 16


def obstacle(config: EngineConfig, setup: AttentionSetup, *, may_compile: bool) -> str | None:
    """Why FlashInfer can't run this model here, if it can't."""
    try:
        installed = version("flashinfer-python")
    except PackageNotFoundError:
        return "it is not installed"
    cap = " or apply the model's soft cap" if setup.cap else ""
    if installed != VERSION:
        return f"version {installed} is installed, and only {VERSION} is known to run{cap}"
    if torch.cuda.get_device_capability() < (8, 0):
        return f"below compute capability 8.0 it can't run these kernels{cap}"
    if setup.head_dim not in HEAD_SIZES:
        return f"it has no kernel for head size {setup.head_dim}"
    if setup.heads // setup.kv_heads > LARGEST_GROUP:
        return f"the model has more than {LARGEST_GROUP} query heads to a KV head"
    if setup.dtype == torch.float32 or setup.fp8_cache:
        return "it runs only a 16-bit model and cache"
    if config.deterministic:
        return "its results depend on the batch"
    if _module("fa2", setup).is_compiled:
        return None
    if not (CUDA_HOME or shutil.which("nvcc")):
        return "its kernels for this model are not built, and there is no nvcc"
    if not may_compile:
        return "its kernels for this model are not built; `quire warmup MODEL` builds them"
    return None


def load(setup: AttentionSetup) -> tuple[Any, Any | None]:
    """The `fa2` module, built if need be, and Hopper's faster `fa3` for prefills if it is built."""
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    fa3 = _module("fa3", setup) if is_hopper else None
    return _build(_module("fa2", setup)), _build(fa3) if fa3 and fa3.is_compiled else None


def build_all(setup: AttentionSetup) -> None:
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    for kernel in ("fa2", "fa3") if is_hopper else ("fa2",):
        _build(_module(kernel, setup))


def _build(module: Any) -> Any:
    if not module.is_compiled:
        log.warning("Compiling a FlashInfer kernel. This happens once, and takes a few minutes")
    return module.build_and_load()


def _module(kernel: str, setup: AttentionSetup) -> Any:
    from flashinfer.jit.attention import modules

    describe = {
        "fa2": modules._gen_batch_prefill_primary_module,
        "fa3": modules.gen_batch_prefill_module,
    }[kernel]
    types = setup.dtype, setup.dtype, setup.dtype, torch.int32
    sizes = setup.head_dim, setup.head_dim
    return describe(
        kernel,
        *types,
        *sizes,
        pos_encoding_mode=0,
        use_sliding_window=setup.window is not None,
        use_logits_soft_cap=setup.cap is not None,
        use_fp16_qk_reduction=False,
    )
