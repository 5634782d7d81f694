"""`quire warmup`: builds a model's kernels ahead of time, so that no start waits for a compiler."""

from typing import Any

from cluster.logs import logger, show_logs
from cluster.settings import load_settings
from engine.frontend.launch import build_kernels


def run(options: dict[str, Any]) -> None:
    show_logs()
    build_kernels(load_settings(options).models[0].engine)
    logger.info("The kernels are in Triton's and FlashInfer's caches")
