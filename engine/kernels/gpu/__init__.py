"""Triton and FlashInfer kernels."""
