"""The sizes of real models, as configs for `load_format="dummy"`."""

import argparse
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.models.families import read_spec
from engine.protocol.spec import ModelSpec

TINY_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEAST_VOCABULARY = 32000


def _sizes(hidden: int, inner: int, layers: int, heads: int, kv_heads: int, dim: int) -> dict:
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": dim,
        "torch_dtype": "bfloat16",
    }


def _llama(stretch: float, tied: bool) -> dict:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128256,
        "tie_word_embeddings": tied,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
        "eos_token_id": 128001,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": stretch,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    }


_GEMMA = _sizes(3584, 14336, 42, 16, 8, 256) | {
    "model_type": "gemma2",
    "architectures": ["Gemma2ForCausalLM"],
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
SHAPES: dict[str, dict[str, Any]] = {
    "1b": _sizes(2048, 8192, 16, 32, 8, 64) | _llama(32.0, tied=True),
    "8b": _sizes(4096, 14336, 32, 32, 8, 128) | _llama(8.0, tied=False),
    # Nearly free to run, so that a CPU can time everything but the model.
    "tiny": _sizes(16, 32, 1, 1, 1, 16)
    | _llama(8.0, tied=True)
    | {"vocab_size": 49152, "eos_token_id": 2},
    "gemma2-9b": _GEMMA,
    "gemma2-9b-uncapped": _GEMMA
    | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    "gemma3-27b": _sizes(5376, 21504, 62, 32, 16, 128)
    | {
        "model_type": "gemma3_text",
        "architectures": ["Gemma3ForCausalLM"],
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "query_pre_attn_scalar": 168,
        "sliding_window": 1024,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3.5-mini": _sizes(3072, 8192, 32, 32, 32, 96)
    | {
        "model_type": "phi3",
        "architectures": ["Phi3ForCausalLM"],
        "vocab_size": 32064,
        "max_position_embeddings": 131072,
        "original_max_position_embeddings": 4096,
        "rope_scaling": {"type": "longrope", "short_factor": [1] * 48, "long_factor": [4] * 48},
    },
    "qwen3-30b-a3b": _sizes(2048, 6144, 48, 32, 4, 128)
    | {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "rope_theta": 1000000.0,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
}
_QWEN3_5 = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rope_theta": 1e7,
}
SHAPES["qwen3.5-27b"] = (
    _sizes(5120, 17408, 64, 24, 4, 256)
    | _QWEN3_5
    | {"model_type": "qwen3_5_text", "linear_num_value_heads": 48}
)
SHAPES["nemotron-3-nano"] = _sizes(2688, 1856, 52, 32, 2, 128) | {
    "model_type": "nemotron_h",
    "architectures": ["NemotronHForCausalLM"],
    "vocab_size": 131072,
    "max_position_embeddings": 262144,
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
}
_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128},
        }
    },
}
_FP8_BLOCKS = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": ["lm_head", *(f"model.layers.{n}.mlp.gate" for n in range(48))],
}
SHAPES["8b-int4"] = SHAPES["8b"] | {"quantization_config": _INT4}
SHAPES["70b-int4"] = SHAPES["8b-int4"] | _sizes(8192, 28672, 80, 64, 8, 128)
SHAPES["qwen3-30b-a3b-fp8"] = SHAPES["qwen3-30b-a3b"] | {"quantization_config": _FP8_BLOCKS}
SHAPES["qwen3.5-35b-a3b-fp8"] = (
    _sizes(2048, 512, 40, 16, 2, 256)
    | _QWEN3_5
    | {
        "model_type": "qwen3_5_moe_text",
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "num_experts": 256,
        "quantization_config": _FP8_BLOCKS,
    }
)
# Qwen4's experimental model with a quarter of its experts and 40% of its n-grams, for one card.
SHAPES["qwen4-cut-fp8"] = (
    _sizes(2560, 640, 48, 24, 2, 256)
    | _QWEN3_5
    | {
        "model_type": "qwen4_exp_text",
        "architectures": ["Qwen4ExpForCausalLM"],
        "eos_token_id": 248044,
        "linear_num_value_heads": 48,
        "output_gate_type": "sigmoid",
        "partial_rotary_factor": 0.25,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "num_experts": 128,
        "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640,
        "ple_layer_ids": [2],
        "ngram_vocab_size_base": 8_000_000,
        "split_ngram_parts": 128,
        "quantization_config": _FP8_BLOCKS
        | {"modules_to_convert": ["ple.ple_embedding.ngram_embedding"]},
    }
)
SHAPES["gpt-oss-20b"] = _sizes(2880, 2880, 24, 64, 8, 64) | {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "vocab_size": 201088,
    "max_position_embeddings": 131072,
    "num_local_experts": 32,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"],
    },
}
SHAPES["gpt-oss-120b"] = SHAPES["gpt-oss-20b"] | {"num_hidden_layers": 36, "num_local_experts": 128}
SHAPES["gemma4-26b-a4b"] = _sizes(2816, 2112, 30, 16, 8, 256) | {
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "vocab_size": 262144,
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "final_logit_softcapping": 30.0,
}
SHAPES["deepseek-v2-lite"] = _sizes(2048, 10944, 27, 16, 16, 64) | {
    "model_type": "deepseek_v2",
    "architectures": ["DeepseekV2ForCausalLM"],
    "vocab_size": 102400,
    "max_position_embeddings": 163840,
    "q_lora_rank": None,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "mscale": 0.707,
        "mscale_all_dim": 0.707,
        "original_max_position_embeddings": 4096,
    },
}
SHAPES["phi3-small"] = _sizes(4096, 14336, 32, 32, 8, 128) | {
    "model_type": "phi3small",
    "architectures": ["Phi3SmallForCausalLM"],
    "vocab_size": 100352,
}


SHAPE_HELP = f"a config.json, a folder that holds one, or one of {', '.join(SHAPES)}"


@dataclass(frozen=True)
class Shape:
    name: str
    config: dict[str, Any]

    @classmethod
    def find(cls, given: str) -> "Shape":
        """A file is named after its stem, or after its folder if that stem is "config"."""
        if given in SHAPES:
            return cls(given, SHAPES[given])
        path = Path(given).absolute()
        if path.is_dir():
            path /= "config.json"
        try:
            config = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise argparse.ArgumentTypeError(f"{error}; give {SHAPE_HELP}") from None
        return cls(path.parent.name if path.stem == "config" else path.stem, config)

    @property
    def vocab_size(self) -> int:
        """Where a config leaves it to its family's default, prompts keep to ids that all have."""
        return self._text_config.get("vocab_size", LEAST_VOCABULARY)

    @property
    def has_experts(self) -> bool:
        return any("experts" in key and value for key, value in self._text_config.items())

    @property
    def _text_config(self) -> dict[str, Any]:
        return self.config.get("text_config", self.config)

    def save(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        return folder

    def spec(self) -> ModelSpec:
        with tempfile.TemporaryDirectory() as folder:
            return read_spec(self.save(Path(folder)))


def save_shape(name: str, folder: Path) -> Path:
    return Shape.find(name).save(folder)
