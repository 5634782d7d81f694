"""vLLM's settings that Quire has no field for, and what to tell someone who brings one."""

import difflib
import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields
from typing import Any

from engine.config import EngineConfig
from engine.errors import StartupError

log = logging.getLogger("quire")

# Those that change nothing here, and why each isn't needed.
NEEDLESS = {
    "trust_remote_code": "no code from a model's files ever runs",
    "enable_auto_tool_choice": "tool calls are always on",
    "enable_chunked_prefill": "prefill is always chunked",
    "enable_prompt_tokens_details": "usage always reports cached tokens",
    "async_scheduling": "scheduling always overlaps the model",
    "disable_log_requests": "a request's text is never logged",
    "disable_fastapi_docs": "there are no documentation pages",
    "enable_request_id_headers": "every reply has X-Request-Id",
    "language_model_only": "only a model's text part is loaded",
    "limit_mm_per_prompt": "requests are text only",
    "uvicorn_log_level": "uvicorn logs no request; Quire logs one line for each",
    "disable_log_stats": "figures go to /metrics only",
    "disable_custom_all_reduce": "ranks always use NCCL's",
    "disable_uvicorn_access_log": "uvicorn logs no request; Quire logs one line for each",
    "distributed_executor_backend": "ranks are always Ray actors",
    "guided_decoding_backend": "there is one grammar engine",
    "reasoning_parser": "thinking is recognised from the chat template",
    "swap_space": "a preempted sequence is recomputed; see kv_offloading_size",
}
# Of those, the flags that take a value. The rest are switches.
NEEDLESS_WITH_VALUE = {
    "distributed_executor_backend",
    "guided_decoding_backend",
    "limit_mm_per_prompt",
    "reasoning_parser",
    "swap_space",
    "uvicorn_log_level",
}
# Those that are taken only at the values that ask for what Quire does anyway.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "allow_credentials": (False,),
    "allowed_headers": (["*"],),
    "allowed_methods": (["*"],),
    "api_server_count": (1,),
    "calculate_kv_scales": (False,),
    "chat_template_content_format": ("auto", "string"),
    "config_format": ("auto", "hf"),
    "convert": ("auto", "none", "embed", "classify"),
    "cpu_offload_gb": (0,),
    "data_parallel_size": (1,),
    "decode_context_parallel_size": (1,),
    "disable_sliding_window": (False,),
    "enable_log_requests": (False,),
    "enable_prompt_embeds": (False,),
    "fully_sharded_loras": (False,),
    "lora_dtype": ("auto",),
    "kv_offloading_backend": ("native",),
    "model_impl": ("auto", "vllm"),
    "num_scheduler_steps": (1,),
    "pipeline_parallel_size": (1,),
    "response_role": ("assistant",),
    "return_tokens_as_token_ids": (False,),
    "scheduling_policy": ("fcfs", "priority"),
    "stream_interval": (1,),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto", "hf"),
}
VLLM_ONLY = frozenset(NEEDLESS | NEUTRAL)
INSTEAD = {
    "data_parallel_size": "min_replicas",
    "pipeline_parallel_size": "tensor_parallel_size, which can span nodes",
    "task": "runner",
    "pooler_config": "the model's sentence-transformers files",
    "speculative_model": "speculative_config",
    "num_speculative_tokens": "speculative_config",
    "download_dir": "the Hub's own variable, HF_HUB_CACHE",
}


def config_of(model: str, settings: dict[str, Any]) -> EngineConfig:
    """From a Python caller's keywords, which may hold vLLM's."""
    names = {setting.name for setting in fields(EngineConfig)}
    for name, value in settings.items():
        if name in VLLM_ONLY:
            log.warning("%s is not needed: %s", name, why_needless(name, value))
        elif name not in names:
            raise StartupError(f"unknown setting {name!r}{advice(name, names)}")
    return EngineConfig(model=model, **{name: settings[name] for name in names & settings.keys()})


def takes_value(name: str) -> bool:
    """Whether one of `VLLM_ONLY` has a value after its flag, or is a switch."""
    if name in NEEDLESS:
        return name in NEEDLESS_WITH_VALUE
    return not isinstance(NEUTRAL[name][0], bool)


def why_needless(name: str, value: Any, *, as_flags: bool = False) -> str:
    """For one of `VLLM_ONLY`. Raises StartupError for a value that Quire can't honour."""
    if name in NEEDLESS:
        return NEEDLESS[name]
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value)
    if value is None or value in NEUTRAL[name]:
        return "Quire always works that way"
    allowed = " or ".join(map(json.dumps, NEUTRAL[name]))
    exception = f", other than as {allowed}" if takes_value(name) else ""
    ending = advice(name, (), as_flags=as_flags)
    raise StartupError(f"{_spelled(name, as_flags)} is not supported{exception}{ending}")


def advice(name: str, known: Iterable[str], *, as_flags: bool = False) -> str:
    """How an error about the unknown setting `name` ends: what to use, or the nearest name."""
    if name in INSTEAD:
        first, space, rest = INSTEAD[name].partition(" ")
        return f"; use {_spelled(first, as_flags) if '_' in first else first}{space}{rest}"
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.7)
    return f"; did you mean {_spelled(close[0], as_flags)}?" if close else ""


def _spelled(name: str, as_flag: bool) -> str:
    return "--" + name.replace("_", "-") if as_flag else name
