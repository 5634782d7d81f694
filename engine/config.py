"""The engine's settings. `LLM` arguments, command-line flags and YAML keys all come from here."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import MISSING, Field, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_origin

from engine.errors import RequestError, StartupError
from engine.lora_modules import LoraModule

MAX_LOGPROBS = 255
# From about this many sequences on, a GPU's step waits on arithmetic, so each one more slows all.
FULL_BATCH = 256

Words = str | tuple[str, ...] | None  # A setting that takes one text or several.


def option(default: Any, text: str, *, at_least: int | None = None) -> Any:
    """A dataclass field that carries its help text and lower bound."""
    is_hashed = default is not None  # A JSON object has no hash, and is None by default.
    return field(default=default, hash=is_hashed, metadata={"help": text, "at_least": at_least})


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """How to load and run one model. Names follow vLLM's where it has the same setting."""

    model: str = option(MISSING, "A folder, or a model's name on the Hugging Face Hub.")
    served_model_name: Words = option(
        None, "The name that clients use, or several; replies have the first (default: the model)."
    )
    revision: str | None = option(None, "A branch, tag or commit on the Hub.")
    hf_overrides: dict[str, Any] | None = option(
        None, "A JSON object whose values replace those in the model's config.json."
    )
    runner: Literal["auto", "generate", "pooling"] = option(
        "auto", "'pooling' embeds with any model, and 'generate' reads no pooling files."
    )
    tokenizer: str | None = option(None, "A folder or Hub name for the tokenizer.")
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: token ids in, token ids out.")
    chat_template: str | None = option(None, "A Jinja chat template, or a file that holds one.")
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, "The chat template's variables, where a request doesn't set them."
    )
    tool_call_parser: str | None = option(
        None, "The format of tool calls (default: recognised from the chat template)."
    )
    generation_config: str = option(
        "auto", "Sampling defaults: 'auto' for the model's, 'vllm' for neutral ones, or a folder."
    )
    load_format: Literal["auto", "safetensors", "pt", "dummy"] = option(
        "auto", "Which weight files to read; 'dummy' draws random weights from the config alone."
    )
    device: Literal["auto", "cuda", "cpu"] = option("auto", "Where the model runs.")
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = option(
        "auto", "Type of weights and activations; 'auto' is 16-bit on a GPU and float32 on a CPU."
    )
    tensor_parallel_size: int = option(1, "Workers that share each layer.", at_least=1)
    enable_expert_parallel: bool = option(
        False, "Give each rank whole experts, instead of a slice of every expert."
    )
    ranks_per_gpu: int = option(
        1, "Ranks that share each GPU, through gloo and without graphs; for testing.", at_least=1
    )
    max_model_len: int | None = option(
        None, "Most tokens in a sequence (default: the model's limit, or what fits).", at_least=2
    )
    max_num_seqs: int | None = option(
        None,
        "Most sequences running at once (default: 256, or up to 1024 where a GPU has room).",
        at_least=1,
    )
    max_num_batched_tokens: int | None = option(
        None, "The token budget of a step (default: 8192 on a GPU, 512 on a CPU).", at_least=1
    )
    block_size: int = option(16, "Tokens in a KV page.", at_least=1)
    num_gpu_blocks_override: int | None = option(
        None,
        "The KV pool's size, in block_size tokens of all layers (default: what fits).",
        at_least=1,
    )
    gpu_memory_utilization: float = option(
        0.92, "Share of the device's memory to use. On a CPU the pool also stops at 2 GiB."
    )
    enable_prefix_caching: bool = option(True, "Reuse the KV pages of prefixes seen before.")
    kv_offloading_size: float | None = option(
        None,
        "GiB of host memory, over all ranks, for the prefix cache's second tier (default: none).",
        at_least=0,
    )
    attention_backend: Literal["auto", "flashinfer", "triton", "torch"] = option(
        "auto", "The attention kernels."
    )
    enforce_eager: bool = option(False, "Run without CUDA graphs.")
    kv_cache_dtype: Literal["auto", "fp8"] = option(
        "auto", "Type of the KV pool: the model's, or 8-bit floats on a GPU that has them."
    )
    quantization: Literal["auto", "fp8"] = option(
        "auto", "Format of the layers' weights: the checkpoint's, or 16-bit ones converted to FP8."
    )
    enable_lora: bool = option(False, "Keep room on the device for LoRA adapters.")
    max_loras: int = option(1, "Most adapters that run in one batch.", at_least=1)
    max_lora_rank: int = option(16, "The highest rank of an adapter's modules.", at_least=1)
    lora_modules: Words = option(
        None, "Adapters to load at the start, each NAME=PATH or a JSON object with those two."
    )
    max_cpu_loras: int | None = option(
        None,
        "Most adapters in host memory; others wait in files (default: 16, or max_loras if more).",
        at_least=1,
    )
    prompt_lookup: bool = option(
        False, "Speculate by copying from earlier in the sequence. It never changes the output."
    )
    speculative_config: dict[str, Any] | None = option(
        None, "A JSON object: what drafts tokens, and how many. It never changes the output."
    )
    deterministic: bool = option(
        False, "Give a seeded request the same bits whatever else is in the batch; needs a GPU."
    )
    hang_timeout_s: float = option(
        30.0,
        "Seconds until a hung worker or driver is replaced; traffic avoids it after a sixth.",
        at_least=3,
    )
    weight_update_timeout_s: float = option(
        300.0, "Seconds of a trainer's silence after which its update is abandoned.", at_least=1
    )
    enable_sleep_mode: bool = option(
        False, "Let `sleep` give the device's memory back to a trainer, until `wake_up`."
    )
    max_logprobs: int = option(20, "Most candidates that a request may score.", at_least=0)
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = option(
        "raw_logprobs", "The scores of requests that name no mode: the model's, or as sampled."
    )
    seed: int | None = option(None, "Seeds the requests that bring no seed of their own.")

    def __post_init__(self) -> None:
        for setting in fields(self):
            object.__setattr__(self, setting.name, _checked(setting, getattr(self, setting.name)))
        if not 0 < self.gpu_memory_utilization <= 1:
            raise StartupError(
                "gpu_memory_utilization must be above 0 and at most 1; "
                f"got {self.gpu_memory_utilization}"
            )
        if self.kv_offloading_size == math.inf:
            raise StartupError("kv_offloading_size must be a finite number of GiB")
        if self.kv_offloading_size and not self.enable_prefix_caching:
            raise StartupError("kv_offloading_size needs enable_prefix_caching, which is off")
        if self.max_logprobs > MAX_LOGPROBS:
            raise StartupError(f"max_logprobs can be {MAX_LOGPROBS} at most")
        if (self.max_cpu_loras or self.max_loras) < self.max_loras:
            raise StartupError(f"max_cpu_loras must be at least max_loras, {self.max_loras}")
        if self.lora_modules and not self.enable_lora:
            raise StartupError("lora_modules needs enable_lora")
        names = [*self.names, *(module.name for module in self.first_adapters)]
        if twice := repeated(names):
            raise StartupError(f"two of the model and its adapters are named {twice[0]!r}")

    @property
    def first_adapters(self) -> list[LoraModule]:
        return [LoraModule.read(entry) for entry in listed(self.lora_modules)]

    @property
    def lora_config(self) -> dict[str, int] | None:
        """The part of vLLM's that trainers read."""
        limits = {"max_lora_rank": self.max_lora_rank, "max_loras": self.max_loras}
        return limits if self.enable_lora else None

    def need_lora(self) -> None:
        if not self.enable_lora:
            raise RequestError("adapters need an engine with enable_lora set", "lora_request")

    @property
    def name(self) -> str:
        """What clients call the model."""
        return self.names[0]

    @property
    def names(self) -> tuple[str, ...]:
        return listed(self.served_model_name) or (self.model,)


def listed(words: Words) -> tuple[str, ...]:
    return (words,) if words and isinstance(words, str) else tuple(dict.fromkeys(words or ()))


def repeated(names: Iterable[str]) -> list[str]:
    """Those that occur more than once."""
    return [name for name, count in Counter(names).items() if count > 1]


def is_object(setting: Field) -> bool:
    """Whether it takes a JSON object."""
    return any(get_origin(kind) is dict for kind in get_args(setting.type))


def _checked(setting: Field, value: Any) -> Any:
    """The value as a plain one of the setting's type. As in vLLM, None stands for the default."""
    if value is None and setting.default is not MISSING:
        return setting.default
    kinds = get_args(setting.type) or (setting.type,)
    least = setting.metadata["at_least"]
    if get_origin(setting.type) is Literal:
        if (name := str(value).removeprefix("torch.")) in kinds:
            return name
        wanted = f"one of {', '.join(kinds)}"
    elif is_object(setting):
        with suppress(TypeError, ValueError):
            text = value if isinstance(value, str) else json.dumps(value, default=os.fspath)
            copy = json.loads(text)
            if isinstance(copy, dict):
                return copy
        wanted = "a JSON object"
    elif setting.type == Words and isinstance(value, list | tuple):
        if setting.name == "lora_modules":  # YAML spells its JSON objects as mappings.
            value = [json.dumps(x, default=str) if isinstance(x, dict) else x for x in value]
        if value and all(isinstance(word, str) and word for word in value):
            return value[0] if len(value) == 1 else tuple(value)
        wanted = "one name or more"
    elif bool in kinds:
        if isinstance(value, Integral) and value in (0, 1):
            return bool(value)
        wanted = "true or false"
    elif str in kinds:
        if isinstance(value, str | os.PathLike):
            return os.fsdecode(value)
        wanted = "text"
    else:
        is_number = isinstance(value, Integral if int in kinds else Real)
        if is_number and not isinstance(value, bool) and (least is None or value >= least):
            return kinds[0](value)
        wanted = "a whole number" if int in kinds else "a number"
        wanted += "" if least is None else f", at least {least}"
    raise StartupError(f"{setting.name} must be {wanted}; got {value!r:.60}")
