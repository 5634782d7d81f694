"""Published configs build, and expect the tensors that transformers has."""

import json

import pytest
import torch
import transformers

from benchmarks.shapes import save_shape
from engine.kernels.ops import Ops
from engine.models.checkpoint.matching import match
from engine.models.decoder import Decoder
from engine.models.families import read_spec
from engine.models.parallel import Group
from engine.protocol.quantization import UNQUANTIZED
from tests.outside import outside_text

CONFIGS = [
    "Qwen3.5-27B",
    "Qwen3.5-35B-A3B",
    "Qwen3.5-122B-A10B",
    "Qwen3.6-35B-A3B-NVFP4",
    "bench-Qwen3.5-35B-A3B-FP8",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
    "NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4",
    "gpt-oss-20b",
    "gemma-4-26B-A4B",
    "Gemma-4-31B-IT-NVFP4",
    "DeepSeek-V2-Lite",
]


def folder_of(name, folder):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(outside_text(f"models/{name}.json"))
    return folder


@pytest.mark.parametrize("name", CONFIGS)
def test_it_builds_and_takes_transformers_names_and_shapes(tmp_path, name):
    spec = read_spec(folder_of(name, tmp_path))
    decoder = Decoder(spec, Ops(), Group(), "meta", torch.bfloat16, 128)
    given = json.loads((tmp_path / "config.json").read_text())
    given.pop("quantization_config", None)
    with torch.device("meta"):
        model_class = getattr(transformers, given["architectures"][0])
        model = model_class(transformers.AutoConfig.for_model(**given))
    zero = torch.zeros(())
    tensors = {name: zero.expand(tensor.shape) for name, tensor in model.state_dict().items()}
    matched = match(decoder.shard, tensors, UNQUANTIZED, complete=True)
    assert len(matched.sources) > 10 * len(spec.layers)


def test_a_mixed_checkpoint_gives_each_product_its_own_format(tmp_path):
    spec = read_spec(folder_of("Qwen3.6-35B-A3B-NVFP4", tmp_path))
    decoder = Decoder(spec, Ops(), Group(0, 2), "meta", torch.bfloat16, 128)
    mixer, mlp = decoder.layers[0].mixer, decoder.layers[0].mlp
    held = mixer.inputs.matrix, mixer.controls.matrix, mlp.experts.up, mlp.shared.up.matrix
    assert [each.name for each in (*held, decoder.head)] == ["fp8", "plain", *["nvfp4"] * 3]


@pytest.mark.parametrize(
    ("shape", "name"),
    [
        ("qwen3.5-27b", "Qwen3.5-27B"),
        ("qwen3.5-35b-a3b-fp8", "bench-Qwen3.5-35B-A3B-FP8"),
        ("nemotron-3-nano", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
        ("gpt-oss-20b", "gpt-oss-20b"),
        ("gemma4-26b-a4b", "gemma-4-26B-A4B"),
        ("deepseek-v2-lite", "DeepSeek-V2-Lite"),
        ("phi3-small", "Phi-3-small-8k-instruct"),
    ],
)
def test_the_benchmarks_shapes_are_the_published_ones(tmp_path, shape, name):
    def weights(spec):
        decoder = Decoder(spec, Ops(), Group(), "meta", torch.bfloat16, 128)
        return [(weight.name, weight.shape) for weight in decoder.shard.weights]

    ours = read_spec(save_shape(shape, tmp_path / "ours"))
    theirs = read_spec(folder_of(name, tmp_path / "theirs"))
    assert (ours.layers, ours.max_positions) == (theirs.layers, theirs.max_positions)
    assert weights(ours) == weights(theirs)
