"""Quire's engine. Names load on first use, so that importing the package costs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.config import EngineConfig
    from engine.errors import EngineError, RequestError, StartupError
    from engine.llm import LLM
    from engine.outputs import (
        CompletionOutput,
        Logprob,
        PoolingRequestOutput,
        RequestOutput,
        ToolCall,
    )
    from engine.params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineConfig",
    "EngineError",
    "Logprob",
    "PoolingRequestOutput",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StartupError",
    "StructuredOutputsParams",
    "ToolCall",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in ("errors", "config", "params", "outputs", "llm"):
            if value := getattr(import_module(f"engine.{module}"), name, None):
                return value
    raise AttributeError(f"module 'engine' has no attribute {name!r}")
