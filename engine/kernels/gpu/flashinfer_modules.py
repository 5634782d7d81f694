"""Finds, builds and loads FlashInfer's compiled attention modules, and says when it can't."""

import logging
import os
import shutil
import sysconfig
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
    if setup.is_unusual:
        return "sinks, latent attention and sparse blocks run on Triton alone"
    if setup.head_dim not in HEAD_SIZES:
        return f"it has no kernel for head size {setup.head_dim}"
    if setup.heads // setup.kv_heads > LARGEST_GROUP:
        return f"the model has more than {LARGEST_GROUP} query heads to a KV head"
    if setup.dtype == torch.float32 or setup.fp8_cache:
        return "it runs only a 16-bit model and cache"
    if config.deterministic:
        return "its results depend on the batch"
    try:
        module = _module("fa2", setup)
    except ImportError as error:
        return f"it can't be imported ({error}); install quire with its 'cuda' extra"
    except (OSError, RuntimeError) as error:  # It can't write its cache, or nvcc is too old.
        return f"it can't prepare its kernels here ({error})"
    if module.is_aot:
        return None
    if tool := missing_tool():
        return f"it needs {tool} to build its kernels and to load them, and there is none"
    if not (module.is_compiled or may_compile):
        return "its kernels for this model are not built; `quire warmup MODEL` builds them"
    return None


def missing_tool() -> str | None:
    """FlashInfer runs its build even for a module that is built, to see that it is current."""
    if not shutil.which("ninja", path=_path_with_scripts()):
        return "ninja"
    return None if CUDA_HOME or shutil.which("nvcc") else "nvcc"


def load(setup: AttentionSetup) -> tuple[Any, Any | None]:
    """The `fa2` module, built if need be, and Hopper's faster `fa3` for prefills if it is built."""
    fa3 = _module("fa3", setup) if _is_hopper() else None
    return _build(_module("fa2", setup)), _build(fa3) if fa3 and fa3.is_compiled else None


def build_all(setup: AttentionSetup) -> None:
    for kernel in ("fa2", "fa3") if _is_hopper() else ("fa2",):
        _build(_module(kernel, setup))


def _is_hopper() -> bool:
    return torch.cuda.get_device_capability() == (9, 0)


def _build(module: Any) -> Any:
    if not module.is_compiled:
        log.warning("Compiling a FlashInfer kernel. This happens once, and takes a few minutes")
    if not shutil.which("ninja"):
        os.environ["PATH"] = _path_with_scripts()
    return module.build_and_load()


def _path_with_scripts() -> str:
    """pip puts ninja among the environment's scripts, which are on PATH only once it is active."""
    return os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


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
