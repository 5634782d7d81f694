"""The one place that picks kernels, from the settings, the model and the card."""

import logging
from importlib.util import find_spec
from typing import Protocol

import torch
from torch import Tensor

from engine.config import EngineConfig
from engine.errors import StartupError
from engine.kernels.attention import AttentionBackend, AttentionSetup
from engine.kernels.ops import Ops
from engine.kernels.recurrence import RecurrenceBackend
from engine.kernels.reference import pages
from engine.kernels.reference.attention import TorchAttention
from engine.kernels.reference.recurrence import TorchRecurrence
from engine.kernels.reference.sparse_attention import TorchSparseAttention
from engine.kernels.slot_table import SlotTable

log = logging.getLogger("quire")
LEAST_CAPABILITY = (7, 5)  # CUDA 13 builds nothing for older cards.
FP8_CAPABILITY = (8, 9)


class CopyPagesOp(Protocol):
    def __call__(self, pool: Tensor, host: Tensor, pairs: Tensor, *, to_host: bool) -> None:
        """Copy whole pages between the KV pool and host memory."""


def choose_ops(config: EngineConfig, device: torch.device) -> Ops:
    _check_features(config, device)
    if device.type == "cpu":
        return Ops()
    if (capability := torch.cuda.get_device_capability()) < LEAST_CAPABILITY:
        raise StartupError(
            f"this GPU has compute capability {capability[0]}.{capability[1]}, and Quire needs 7.5 "
            "or more; use a newer card, or device 'cpu'"
        )
    if find_spec("triton") is None:
        raise StartupError("a GPU needs Triton; install quire with its 'cuda' extra")
    from engine.kernels.gpu.ops import gpu_ops

    return gpu_ops(deterministic=config.deterministic, multiplies_fp8=has_fp8(device))


def choose_page_copy(device: torch.device) -> CopyPagesOp:
    if device.type == "cpu":
        return pages.copy_pages
    from engine.kernels.gpu.pages import copy_pages

    return copy_pages


def choose_attention(
    config: EngineConfig, setup: AttentionSetup, table: SlotTable, *, build: bool = False
) -> AttentionBackend:
    wanted = config.attention_backend
    if not table.rows.is_cuda and wanted not in ("auto", "torch"):
        raise StartupError(f"attention_backend {wanted!r} needs a GPU; use 'auto' or 'torch'")
    if wanted == "torch" or not table.rows.is_cuda:
        return (TorchSparseAttention if setup.indexer else TorchAttention)(setup, table)
    if setup.indexer:
        return _sparse_attention(config, setup, table)
    from engine.kernels.gpu import flashinfer_modules
    from engine.kernels.gpu.flashinfer_attention import FlashInferAttention
    from engine.kernels.gpu.triton_attention import TritonAttention

    triton = TritonAttention(setup, table, deterministic=config.deterministic)
    if wanted == "triton" or (wanted == "auto" and setup.is_unusual):
        return triton
    may_compile = build or wanted == "flashinfer"
    obstacle = flashinfer_modules.obstacle(config, setup, may_compile=may_compile)
    if obstacle is None:
        if build:
            flashinfer_modules.build_all(setup)
        # On an H100, Triton's decode is the quicker and FlashInfer's prefill by far.
        return FlashInferAttention(setup, table, triton, decodes=wanted == "flashinfer")
    if wanted == "flashinfer":
        raise StartupError(f"attention_backend 'flashinfer' can't run: {obstacle}; use 'triton'")
    log.warning("Attention runs on Triton rather than FlashInfer: %s", obstacle)
    return triton


def expands_latent(config: EngineConfig, setup: AttentionSetup, device: torch.device) -> bool:
    """Whether long runs of a prompt get keys and values. That changes their bits.

    Adapters add only to the absorbed products.
    """
    if not setup.latent or config.deterministic or config.enable_lora or device.type != "cuda":
        return False
    return setup.dtype.itemsize == 2 and torch.cuda.get_device_capability() == (9, 0)


def choose_recurrence(
    config: EngineConfig, device: torch.device, dtype: torch.dtype
) -> RecurrenceBackend:
    if config.attention_backend == "torch" or device.type != "cuda":
        return TorchRecurrence(device)
    from engine.kernels.gpu.triton_recurrence import TritonRecurrence

    # Chunks multiply the state in the model's type, and it may outgrow float16.
    uses_chunks = dtype == torch.bfloat16 and not config.deterministic
    return TritonRecurrence(device, uses_chunks=uses_chunks)


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability() >= FP8_CAPABILITY


def _sparse_attention(
    config: EngineConfig, setup: AttentionSetup, table: SlotTable
) -> AttentionBackend:
    if config.attention_backend == "flashinfer":
        raise StartupError("attention_backend 'flashinfer' has no sparse attention; use 'triton'")
    from engine.kernels.gpu.triton_sparse_attention import TritonSparseAttention

    return TritonSparseAttention(setup, table, deterministic=config.deterministic)


def _check_features(config: EngineConfig, device: torch.device) -> None:
    if config.deterministic:
        if device.type != "cuda" or config.attention_backend == "torch":
            raise StartupError("deterministic needs a GPU and the Triton attention back end")
        if config.tensor_parallel_size > 2:
            raise StartupError(
                "deterministic allows 2 ranks at most, since NCCL's order of sums follows the batch"
            )
    if config.kv_cache_dtype == "fp8" and not has_fp8(device):
        raise StartupError("kv_cache_dtype 'fp8' needs a GPU of compute capability 8.9 or more")
