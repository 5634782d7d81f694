"""Each Triton layer kernel against its torch twin."""

import pytest
import torch

from engine.kernels.heads import HeadNorms, LatentNorm, Rotation
from engine.kernels.ops import Ops
from engine.kernels.reference import layers as twin

pytest.importorskip("triton")
from engine.kernels.gpu import heads as gpu_heads
from engine.kernels.gpu import layers
from engine.kernels.gpu.ops import gpu_ops


@pytest.mark.parametrize("kind", ["rms", "rms_plus_one", "layer"])
@pytest.mark.parametrize("fused", [False, True])
def test_norm_equals_its_twin(random, kind, fused):
    x, weight, bias = random(3, 80), random(80), random(80) if kind == "layer" else None
    residual = random(3, 80) if fused else None
    expected_residual = residual.clone() if fused else None
    expected = twin.norm(x, weight, bias, 1e-5, kind, expected_residual)
    torch.testing.assert_close(layers.norm(x, weight, bias, 1e-5, kind, residual), expected)
    torch.testing.assert_close(residual, expected_residual)


@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh", "relu", "relu2"])
@pytest.mark.parametrize("gated", [False, True])
def test_activation_equals_its_twin(random, kind, gated):
    x = 3 * random(3, 2200)
    torch.testing.assert_close(layers.activate(x, kind, gated), twin.activate(x, kind, gated))


def test_a_norm_reads_a_slice_and_scales_the_sum(random):
    x, weight, residual, scalar = random(3, 90)[:, :80], random(80), random(3, 80), random(1)
    expected_residual = residual.clone()
    expected = twin.norm(x, weight, None, 1e-5, "rms", expected_residual, None, scalar)
    torch.testing.assert_close(
        layers.norm(x, weight, None, 1e-5, "rms", residual, None, scalar), expected
    )
    torch.testing.assert_close(residual, expected_residual)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_clamped_activation_equals_its_twin(random, interleaved):
    arguments = 3 * random(3, 2200), "clamped", True, None, 2.0, interleaved
    torch.testing.assert_close(layers.activate(*arguments), twin.activate(*arguments))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotary", "apart", "norm"),
    [(4, 2, 64, 64, 32, None), (20, 20, 80, 32, 16, None), (6, 2, 96, 72, 36, "rms"),
     (2, 2, 16, 0, 0, None), (2, 1, 32, 32, 16, "rms_plus_one"), (4, 1, 512, 128, 256, "rms"),
     (4, 0, 64, 16, 32, "rms")],
)  # fmt: skip
def test_rope_and_cache_write_equal_their_twin(
    random, kernel_device, heads, kv_heads, dim, rotary, apart, norm
):
    qkv, cache = random(3, (heads + 2 * kv_heads) * dim), random(2, 4, 4, kv_heads or 1, dim)
    rows, places = torch.tensor([[5, 0, 2], [9, 3, 15]], dtype=torch.int32, device=kernel_device)
    is_gemma4 = 2 * apart > rotary
    rotation = (
        Rotation(random(6, rotary), apart, random(6) if heads == 6 else None) if rotary else None
    )
    norms = norm and HeadNorms(random(dim), random(dim), 1e-6, norm, of_values=is_gemma4)
    rest, expected_cache = (places.clone() if kv_heads else None, norms), cache.clone()
    expected = twin.rotate_and_store(qkv.clone(), rotation, rows, expected_cache, *rest)
    queries = gpu_heads.rotate_and_store(qkv, rotation, rows, cache, *rest)
    torch.testing.assert_close(queries, expected)
    torch.testing.assert_close(cache, expected_cache)


def test_norms_over_all_heads_equal_their_twin(random):
    x, weight = random(3, 200), random(160)
    results = []
    for ops in gpu_ops(), Ops():
        results.append(x.clone())
        part = results[-1][:, :160]
        ops.norm_by_squares(part, 96, ops.mean_squares(part, 96) + 0.5, 2, weight, 1e-3)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_by_head_equals_its_twin(random, transposed):
    x, weights = (
        random(70, 3, 100)[..., :80],
        random(3, 72, 80).mT if transposed else random(3, 80, 72),
    )
    outs = x.new_zeros(2, 70, 3, 90)
    for ops, out in zip((gpu_ops(), Ops()), outs, strict=True):
        ops.by_head(x, weights, out[..., :72])
    torch.testing.assert_close(*outs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((24, 8, 40), torch.float32),
        pytest.param((128, 64, 128), torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param((192, 64, 256), torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("length", [150, 333])
def test_a_run_on_expanded_keys_equals_its_twin(random, sizes, dtype, length):
    key_dim, rotated, value_dim = sizes
    queries = random(150, 3, key_dim + rotated).to(dtype)[:, 1:].split([key_dim, rotated], dim=2)
    keys = random(length, 2, key_dim + value_dim).to(dtype), random(length, rotated).to(dtype)
    outs = keys[0].new_zeros(2, 150, 3, value_dim)
    for ops, out in zip((gpu_ops(), Ops()), outs, strict=True):
        ops.attend_run(*queries, *keys, 0.2, out[:, :2])
    torch.testing.assert_close(*outs, atol=2e-5 if dtype == torch.float32 else 0.04, rtol=0)


@pytest.mark.parametrize("adjacent", [False, True])
def test_the_latent_is_stored_as_by_the_twin(random, kernel_device, adjacent):
    compressed, queries = random(3, 70)[:, 10:], random(3, 5, 20)[..., 8:]
    rows, places = torch.tensor([[5, 0, 2], [9, 3, 15]], dtype=torch.int32, device=kernel_device)
    norm, table = LatentNorm(random(48), 1e-3), random(6, 12)
    outs, caches = table.new_zeros(2, 3, 5, 60), table.new_zeros(2, 2, 4, 4, 1, 30)
    for ops, out, cache in zip((gpu_ops(), Ops()), outs, caches, strict=True):
        ops.store_latent(
            compressed, queries, out[..., 48:], norm, table, rows, adjacent, cache, places
        )
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*caches)


def store(kernels, qkv, cache, locations):
    places = torch.tensor(locations, dtype=torch.int32, device=qkv.device)
    kernels.rotate_and_store(qkv.clone(), None, torch.zeros_like(places), cache, places)


def test_an_fp8_cache_is_written_as_by_the_twin_and_saturates(random, kernel_device):
    # Values that FP8 holds exactly, since Triton's interpreter rounds others wrongly.
    qkv = (3 * random(3, 4 * 32)).to(torch.float8_e4m3fn).float()
    qkv[qkv.abs() < 2**-5] = 1
    qkv[0, -2:] = torch.tensor([1e4, -1e4])
    caches = torch.zeros(2, 2, 4, 4, 1, 32, dtype=torch.float8_e4m3fn, device=kernel_device)
    for kernels, cache in zip((gpu_heads, twin), caches, strict=True):
        store(kernels, qkv, cache, [9, 3, 15])
    assert torch.equal(*caches.float())
    assert caches[0, 1, 2, 1, 0, -2:].tolist() == [448, -448]


def test_keys_and_values_are_stored_divided_by_their_heads_scales(random, kernel_device):
    qkv, scales = random(3, 6 * 32), random(2, 2).exp()
    caches = torch.zeros(2, 2, 4, 4, 2, 32, device=kernel_device)
    places = torch.tensor([9, 3, 15], dtype=torch.int32, device=kernel_device)
    for kernels, cache in zip((gpu_heads, twin), caches, strict=True):
        kernels.rotate_and_store(qkv.clone(), None, places * 0, cache, places, kv_scales=scales)
    torch.testing.assert_close(*caches)
    torch.testing.assert_close(caches[0, 1, 2, 1, 1] * scales[1, 1], qkv[0, -32:])


def test_a_cache_whose_pages_lie_apart_is_written_only_inside_them(random):
    qkv, pool = random(3, 4 * 32), random(2, 4, 3 * 4 * 32)
    pools = [pool.clone(), pool.clone()]
    for kernels, own in zip((gpu_heads, twin), pools, strict=True):
        store(kernels, qkv, own[..., : 4 * 32].unflatten(-1, (4, 1, 32)), [9, 3, 15])
    assert torch.equal(*pools)
    assert (pools[0] != pool).sum() == 3 * 2 * 32


@pytest.mark.gpu
def test_pages_past_two_to_the_31_elements_are_written(random):
    pages, qkv = 2**31 // (16 * 8 * 128) + 2, random(1, 24 * 128).bfloat16()
    cache = qkv.new_zeros(2, pages, 16, 8, 128)
    store(gpu_heads, qkv, cache, [pages * 16 - 1])
    assert torch.equal(cache[:, -1, -1].flatten(), qkv[0, 8 * 128 :])
