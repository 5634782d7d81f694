"""vLLM's settings that Quire has no field for, and what to tell someone who brings one."""

import difflib
from collections.abc import Iterable

# Those that change nothing here: whether each flag takes a value, and why it isn't needed.
NEEDLESS = {
    "trust_remote_code": (False, "no code from a model's files ever runs"),
    "enable_auto_tool_choice": (False, "tool calls are always on"),
    "enable_chunked_prefill": (False, "prefill is always chunked"),
    "enable_prompt_tokens_details": (False, "usage always reports cached tokens"),
    "async_scheduling": (False, "scheduling always overlaps the model"),
    "disable_log_requests": (False, "a request's text is never logged"),
    "disable_log_stats": (False, "figures go to /metrics only"),
    "disable_custom_all_reduce": (False, "ranks always use NCCL's"),
    "disable_uvicorn_access_log": (False, "uvicorn logs no request; Quire logs one line for each"),
    "distributed_executor_backend": (True, "ranks are always Ray actors"),
    "guided_decoding_backend": (True, "there is one grammar engine"),
    "reasoning_parser": (True, "text in <think> tags is always returned as reasoning"),
    "swap_space": (True, "a preempted sequence is recomputed"),
}
INSTEAD = {
    "data_parallel_size": "min_replicas",
    "pipeline_parallel_size": "tensor_parallel_size, which can span nodes",
    "speculative_config": "prompt_lookup",
    "download_dir": "the Hub's own variable, HF_HUB_CACHE",
}


def advice(name: str, known: Iterable[str], *, as_flags: bool = False) -> str:
    """How an error about the unknown setting `name` ends: what to use, or the nearest name."""

    def spelled(word: str) -> str:
        return "--" + word.replace("_", "-") if as_flags else word

    if name in INSTEAD:
        first, space, rest = INSTEAD[name].partition(" ")
        return f"; use {spelled(first) if '_' in first else first}{space}{rest}"
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.7)
    return f"; did you mean {spelled(close[0])}?" if close else ""
