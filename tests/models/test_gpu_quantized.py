"""Every format through the whole engine on a GPU, and what rounding costs a real model."""

import math
import shutil
from pathlib import Path

import pytest
import torch

from benchmarks.shapes import SHAPES, Shape
from engine import LLM, SamplingParams
from engine.kernels.ops import Ops
from engine.models.checkpoint.source import find_weights
from engine.models.checkpoint.weights import update_weights
from engine.models.decoder import Decoder
from engine.models.families import read_spec
from engine.models.parallel import Group
from tests.models.harness import load_decoder, random_tokens
from tests.models.packing import LAYOUTS, pack, read, write
from tests.models.scores import CANDIDATES, generate
from tests.models.yardstick import (
    ALLOWED,
    error_ratios,
    keep_routing_from_ties,
    references,
    run,
)
from tests.tiny import save_tiny

pytestmark = pytest.mark.gpu
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}
# One layer is dense and the other has experts.
EXPERTS = {"moe_intermediate_size": 256, "mlp_only_layers": [0], "attention_bias": True}


def save(folder, layout, seed=0):
    save_tiny(folder, "qwen3_moe", tokenizer=False, seed=seed, **SHAPE | EXPERTS)
    keep_routing_from_ties(folder / "model.safetensors", 8)
    return pack(folder, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scores_under_graphs_are_within_the_error_of_their_types(tmp_path, layout):
    folder = tmp_path / "model"
    models = references(save(folder, layout), "cuda")
    allowed = [ALLOWED, ALLOWED]
    if layout.startswith("fp8"):  # Rounding the inputs costs more, as it does on the CPU.
        allowed = [1.5 * ratio for ratio in error_ratios(run(folder, device="cpu"), *models)]
    ratios = error_ratios(run(folder, attention_backend="triton"), *models)
    assert all(ratio < most for ratio, most in zip(ratios, allowed, strict=True)), (ratios, allowed)


@pytest.mark.parametrize("layout", ["fp8 by row", "fp8 by block", "gptq desc_act", "nvfp4"])
def test_deterministic_gives_the_same_bits_in_any_batch_and_after_an_update(tmp_path, layout):
    first, second = tmp_path / "first", tmp_path / "second"
    save(first, layout)
    save(second, layout, seed=1)
    small = {"max_model_len": 512, "max_num_seqs": 32, "max_num_batched_tokens": 512}
    settings = {"dtype": "bfloat16", "skip_tokenizer_init": True, "max_logprobs": CANDIDATES}

    def scores(llm, others):
        llm.reset_prefix_cache()
        prompts = [random_tokens(30), *(random_tokens(9 * n + 1, n) for n in range(others))]
        result = generate(llm, prompts, max_tokens=6, temperature=1.0, seed=0)[0]
        return repr((result.prompt_logprobs, result.outputs[0].logprobs))

    with LLM(first, deterministic=True, num_gpu_blocks_override=512, **small | settings) as llm:
        alone = scores(llm, 0)
        assert {scores(llm, others) for others in (1, 5, 20, 40)} == {alone}
        llm.update_weights(second)
        assert scores(llm, 0) != alone
        llm.update_weights(read(first))
        assert scores(llm, 3) == alone


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gpu_unpacks_and_rounds_as_the_cpu_does(tmp_path, layout):
    twin = save(folder := tmp_path / "model", layout)
    decoders = [load_decoder(folder, device=device) for device in ("cpu", "cuda")]

    for pair in zip(*(decoder.shard.weights for decoder in decoders), strict=True):
        torch.testing.assert_close(
            *(weight.dequantize().cpu() for weight in pair), atol=0, rtol=1e-6
        )

    name = "model.layers.0.mlp.down_proj.weight"
    wide = torch.randn(read(twin)[name].shape, generator=torch.Generator().manual_seed(0))
    errors = []
    for decoder in decoders:  # They may break a tie differently, but neither is further off.
        update_weights(decoder, {name: wide})
        errors.append(float((decoder.layers[0].mlp.down.matrix.dequantize().cpu() - wide).norm()))
    assert errors[1] == pytest.approx(errors[0], rel=1e-3)


def test_loading_peaks_at_little_more_than_the_packed_weights(tmp_path):
    config = SHAPES["8b"] | {"num_hidden_layers": 4, "vocab_size": 1024}
    Shape("awq", config | {"quantization_config": LAYOUTS["awq"][0]}).save(tmp_path)
    expected = Decoder(read_spec(tmp_path), Ops(), Group(), "meta", torch.bfloat16, 128).shard
    tensors = {}
    for name, (stored, _) in expected.destinations.items():
        if name.endswith("proj.weight"):
            module, (rows, columns) = name.removesuffix("weight"), stored.shape
            tensors[module + "qweight"] = torch.ones(columns, rows // 8, dtype=torch.int32)
            tensors[module + "qzeros"] = torch.ones(columns // 64, rows // 8, dtype=torch.int32)
            tensors[module + "scales"] = torch.ones(columns // 64, rows, dtype=torch.float16)
        else:
            tensors[name] = torch.ones(stored.shape, dtype=torch.float16)
    write(tmp_path, tensors)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    decoder = load_decoder(tmp_path, device="cuda", dtype=torch.bfloat16)
    held = sum(tensor.nbytes for tensor in decoder.shard.tensors)
    more = torch.cuda.max_memory_allocated() - before - held
    print(f"loading: {held >> 20} MiB of weights, and {more >> 20} MiB more at the peak")
    assert more < 320 << 20  # One layer in 16 bits takes 416 MiB.


def perplexity(model, **settings):
    """On the last paragraphs of Newton's Opticks (1730, public domain), each scored alone.

    What rounding costs so small a model varies by about a percent from one text to another.
    """
    text = Path(__file__).with_name("opticks.txt").read_text()
    paragraphs = [paragraph.replace("\n", " ").strip() for paragraph in text.split("\n\n")]
    small = {"max_model_len": 1024, "max_num_seqs": 4, "max_num_batched_tokens": 256}
    with LLM(model, num_gpu_blocks_override=256, **small | settings) as llm:
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        outputs = llm.generate(paragraphs, params, use_tqdm=False)
    scores = [
        listed[token].logprob
        for output in outputs
        for token, listed in zip(output.prompt_token_ids, output.prompt_logprobs, strict=True)
        if listed is not None
    ]
    return math.exp(-sum(scores) / len(scores))


def test_fp8_weights_and_cache_raise_perplexity_by_a_few_percent_at_most(real_model):
    exact = perplexity(real_model, device="cpu")
    quantized = perplexity(real_model, quantization="fp8", kv_cache_dtype="fp8")
    print(f"perplexity: float32 {exact:.3f}, FP8 weights and cache {quantized:.3f}")
    # The bound guards against a fault, which costs far more than the format does.
    assert 0 < abs(quantized / exact - 1) < 0.04


@pytest.mark.parametrize("layout", ["fp8 by row", "fp8 by block", "awq"])
def test_perplexity_is_that_of_the_same_rounding_on_the_cpu(real_model, tmp_path, layout):
    (weights,) = find_weights(real_model)
    folder = shutil.copytree(weights.parent, tmp_path / "model")
    pack(folder, layout)
    on_cpu = perplexity(folder, device="cpu", tokenizer=real_model)
    on_gpu = perplexity(folder, tokenizer=real_model)
    print(f"perplexity: {layout}, CPU {on_cpu:.3f}, GPU {on_gpu:.3f}")
    # bfloat16 tips other inputs when they are rounded to FP8, which is worth a percent either way.
    assert abs(on_gpu / on_cpu - 1) < (0.015 if layout.startswith("fp8") else 0.005)
