"""Quire's engine. Names load on first use, so that importing the package costs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.api.admin.client import AdminClient
    from engine.async_llm import AsyncLLM
    from engine.config import EngineConfig
    from engine.errors import EngineError, IncompleteWeightsError, RequestError, StartupError
    from engine.llm import LLM
    from engine.lora import LoRARequest
    from engine.outputs import (
        CompletionOutput,
        Logprob,
        PoolingRequestOutput,
        RequestOutput,
        ToolCall,
    )
    from engine.params import SamplingParams, StructuredOutputsParams
    from engine.transfer.senders import GroupSender, IpcSender

__all__ = [
    "LLM",
    "AdminClient",
    "AsyncLLM",
    "CompletionOutput",
    "EngineConfig",
    "EngineError",
    "GroupSender",
    "IncompleteWeightsError",
    "IpcSender",
    "LoRARequest",
    "Logprob",
    "PoolingRequestOutput",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StartupError",
    "StructuredOutputsParams",
    "ToolCall",
]
# The lightest first, since each is imported until one has the name.
_MODULES = (
    "errors",
    "config",
    "params",
    "lora",
    "outputs",
    "llm",
    "async_llm",
    "api.admin.client",
    "transfer.senders",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in _MODULES:
            if value := getattr(import_module(f"engine.{module}"), name, None):
                return value
    raise AttributeError(f"module 'engine' has no attribute {name!r}")
