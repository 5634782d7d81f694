"""Runs a small model on several ranks, as a server would, and compares its scores with one's."""

import json
import tempfile
import threading
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tqdm import tqdm

from cluster.trials.deadline import Begin, TrialFailed, run_together
from engine import LLM, SamplingParams
from engine.config import EngineConfig
from engine.frontend.model_info import ModelInfo
from engine.outputs import RequestOutput

LAYERS = 2
HIDDEN_SIZE = 256
HEAD_SIZE = 64
VOCAB_SIZE = 1024
PROMPT_LENGTHS = (3, 40, 170)
OUTPUT_LENGTH = 16
# Well above rounding, and well below what a sum does that lacks a rank's share.
TOLERANCES = {"float32": 0.001, "float16": 0.05, "bfloat16": 0.2}
FP8_TOLERANCE = 0.6


def try_scores(config: EngineConfig, ranks: int, *, timeout_s: float) -> float:
    """The largest difference of a log-probability. `config` gives the settings, and not the model.

    A model that needs several ranks doesn't fit on one, so this makes its own.
    """
    with tempfile.TemporaryDirectory(prefix="quire-") as folder:
        write_model(Path(folder), ranks)
        config = _for_small_model(config, folder, ranks)
        job = partial(compare_scores, config)
        (difference,) = run_together({"the engine": job}, timeout_s=timeout_s)
        return difference


def compare_scores(config: EngineConfig, begin: Begin) -> float:
    """One rank scores the tokens that the others decoded, so a near tie can't part the two."""
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed process leaks.
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(VOCAB_SIZE, [n], generator=generator).tolist() for n in PROMPT_LENGTHS]
    ranks = config.tensor_parallel_size
    begin(f"starting {ranks} ranks")
    with LLM(**asdict(config)) as several:
        begin(f"generating on {ranks} ranks")
        decode = SamplingParams(
            temperature=0, max_tokens=OUTPUT_LENGTH, logprobs=0, prompt_logprobs=0
        )
        decoded = several.generate(prompts, decode, use_tqdm=False)
        begin(f"stopping {ranks} ranks")
    begin("scoring on one rank")
    with LLM(**asdict(replace(config, tensor_parallel_size=1, ranks_per_gpu=1))) as one:
        texts = [each.prompt_token_ids + each.outputs[0].token_ids for each in decoded]
        rescore = SamplingParams(max_tokens=0, prompt_logprobs=0)
        scored = one.generate(texts, rescore, use_tqdm=False)
    begin("comparing the scores")
    difference = float((_scores(decoded) - _scores(scored)).abs().max())
    if not difference <= (tolerance := _tolerance(config)):
        raise TrialFailed(f"they differ by {difference:.3g}, and rounding explains {tolerance}")
    return difference


def write_model(folder: Path, ranks: int) -> None:
    """A Llama that splits over `ranks`, with random weights that give every branch a say."""
    queries = 2 * ranks * HEAD_SIZE
    keys = ranks * HEAD_SIZE
    inner = 128 * ranks
    layer = {
        "input_layernorm": [HIDDEN_SIZE],
        "self_attn.q_proj": [queries, HIDDEN_SIZE],
        "self_attn.k_proj": [keys, HIDDEN_SIZE],
        "self_attn.v_proj": [keys, HIDDEN_SIZE],
        "self_attn.o_proj": [HIDDEN_SIZE, queries],
        "post_attention_layernorm": [HIDDEN_SIZE],
        "mlp.gate_proj": [inner, HIDDEN_SIZE],
        "mlp.up_proj": [inner, HIDDEN_SIZE],
        "mlp.down_proj": [HIDDEN_SIZE, inner],
    }
    shapes = {f"model.layers.{i}.{name}": layer[name] for i in range(LAYERS) for name in layer}
    shapes["model.norm"] = [HIDDEN_SIZE]
    shapes["model.embed_tokens"] = shapes["lm_head"] = [VOCAB_SIZE, HIDDEN_SIZE]
    generator = torch.Generator().manual_seed(0)

    def draw(shape: list[int]) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape)
        return torch.randn(shape, generator=generator) * shape[1] ** -0.5

    weights = {f"{name}.weight": draw(shape) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    description = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": LAYERS,
        "hidden_size": HIDDEN_SIZE,
        "intermediate_size": inner,
        "num_attention_heads": queries // HEAD_SIZE,
        "num_key_value_heads": keys // HEAD_SIZE,
        "head_dim": HEAD_SIZE,
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": 256,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(description))


def _for_small_model(config: EngineConfig, folder: str, ranks: int) -> EngineConfig:
    """Keeps the settings that choose kernels and collectives."""
    return EngineConfig(
        model=folder,
        skip_tokenizer_init=True,
        tensor_parallel_size=ranks,
        max_num_seqs=4,
        max_num_batched_tokens=128,
        num_gpu_blocks_override=64,
        device=config.device,
        dtype=config.dtype,
        ranks_per_gpu=config.ranks_per_gpu,
        attention_backend=config.attention_backend,
        enforce_eager=config.enforce_eager,
        kv_cache_dtype=config.kv_cache_dtype,
        deterministic=config.deterministic,
    )


def _tolerance(config: EngineConfig) -> float:
    if config.kv_cache_dtype == "fp8":
        return FP8_TOLERANCE
    return TOLERANCES[ModelInfo.load(config).setup.dtype]


def _scores(outputs: list[RequestOutput]) -> torch.Tensor:
    """Of each token but the first of a prompt. A position holds only its own token's."""
    positions: list[Any] = []
    for output in outputs:
        positions += (output.prompt_logprobs or [])[1:] + (output.outputs[0].logprobs or [])
    return torch.tensor([score.logprob for position in positions for score in position.values()])
