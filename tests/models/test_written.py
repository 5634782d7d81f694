"""Checkpoints that each quantizer's own library packed, against what that library unpacks."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from engine import LLM, SamplingParams
from engine.errors import StartupError
from engine.kernels.packed import FP8
from engine.models.formats.plain import Plain
from tests.models.harness import (
    TOLERANCE,
    WEIGHT_ONLY,
    decoder_logits,
    distance,
    edit_config,
    load_decoder,
)
from tests.models.packing import read, write

WRITTEN = Path(__file__).with_name("written")
NAMES = sorted(path.parent.name for path in WRITTEN.glob("*/config.json"))


def expected(name):
    saved = load_file(WRITTEN / name / "expected.safetensors")
    return saved["tokens"].tolist(), saved["logits"]


def error(name, folder):
    tokens, logits = expected(name)
    return distance(decoder_logits(load_decoder(folder, ops=WEIGHT_ONLY), tokens), logits)


def copied(name, tmp_path):
    return shutil.copytree(WRITTEN / name, tmp_path / name)


@pytest.mark.parametrize("name", NAMES)
def test_logits_equal_transformers_on_the_writers_own_dequantized_weights(name):
    assert error(name, WRITTEN / name) < TOLERANCE


@pytest.mark.parametrize("name", NAMES)
def test_weights_take_about_the_room_that_the_file_does(name):
    shard = load_decoder(WRITTEN / name, dtype=torch.bfloat16).shard
    assert not all(isinstance(weight, Plain) for weight in shard.weights)
    stored = sum(tensor.nbytes for tensor in read(WRITTEN / name).values())
    assert sum(tensor.nbytes for tensor in shard.tensors) < 1.1 * stored


@pytest.mark.parametrize("name", NAMES)
def test_a_missing_scale_is_named(name, tmp_path):
    tensors = read(WRITTEN / name)
    module = next(key for key in tensors if "down_proj" in key).rpartition(".")[0]
    needed = [
        key
        for key in tensors
        if key.startswith(module) and any(part in key for part in ("scale", "zero"))
        if "input" not in key
    ]
    assert needed
    folder = copied(name, tmp_path)
    for key in needed:
        write(folder, {other: tensor for other, tensor in tensors.items() if other != key})
        with pytest.raises(StartupError, match=f"lacks {module}.weight_scale|lacks {key}"):
            load_decoder(folder)


@pytest.mark.parametrize("name", ["awq", "ct-fp8-block", "gptq-desc-act", "modelopt-mixed"])
def test_a_checkpoint_needs_no_setting_to_score_and_generate(name):
    tokens, logits = expected(name)
    with LLM(WRITTEN / name, device="cpu", skip_tokenizer_init=True) as llm:
        params = SamplingParams(max_tokens=2, prompt_logprobs=0, ignore_eos=True)
        (result,) = llm.generate([tokens], params, use_tqdm=False)
    scored = zip(tokens[1:], result.prompt_logprobs[1:], strict=True)
    ours = torch.tensor([listed[token].logprob for token, listed in scored])
    theirs = logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
    rounds_inputs = "fp8" in name or "mixed" in name
    assert (ours - theirs).abs().mean() < (0.1 if rounds_inputs else TOLERANCE)
    assert len(result.outputs[0].token_ids) == 2


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("modelopt")])
@pytest.mark.parametrize("kept", ["config.json", "hf_quant_config.json"])
def test_either_of_modelopts_files_is_enough(name, kept, tmp_path):
    folder = copied(name, tmp_path)
    if kept == "config.json":
        (folder / "hf_quant_config.json").unlink()
    else:
        edit_config(folder, drop=["quantization_config"])
    assert error(name, folder) < TOLERANCE


def test_reading_gptq_as_its_other_version_would_be_noticed(tmp_path):
    folder = copied("gptq", tmp_path)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=config | {"checkpoint_format": "gptq_v2"})
    assert error("gptq", folder) > 100 * TOLERANCE


@pytest.mark.parametrize("name", ["ct-fp8-tensor", "modelopt-fp8"])
def test_the_checkpoints_kv_scales_are_held(name):
    tensors = read(WRITTEN / name)
    stored = [next(t for key, t in tensors.items() if key.endswith(f"{k}_scale")) for k in "kv"]
    decoder = load_decoder(WRITTEN / name, ops=WEIGHT_ONLY)
    assert decoder.layers[0].mixer.kv_scales.tolist() == [[float(scale)] * 2 for scale in stored]
    tokens, logits = expected(name)
    assert TOLERANCE < (decoder_logits(decoder, tokens, cache_type=FP8) - logits).abs().mean() < 0.1
