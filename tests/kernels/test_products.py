"""The products of 16-bit and 32-bit weights against their torch twins."""

import pytest
import torch

from engine.kernels.reference import layers as twin

pytest.importorskip("triton")
from engine.kernels.gpu import gated_products, products


@pytest.mark.parametrize("linear", [products.linear, products.invariant_linear])
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"), [(1, 1100, 37), (1, 64, 8), (70, 200, 70)]
)
def test_products_equal_their_twin(random, linear, tokens, inputs, outputs):
    x, weight, bias = random(tokens, inputs), random(outputs, inputs), random(outputs)
    expected = twin.linear(x, weight, bias)
    torch.testing.assert_close(linear(x, weight, bias), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("head", [products.head, products.invariant_head])
@pytest.mark.parametrize("tokens", [1, 5])
def test_the_head_keeps_float32_precision(random, head, tokens):
    x, weight, out = (
        random(tokens, 512).bfloat16(),
        random(1001, 512).bfloat16(),
        random(tokens, 1001),
    )
    head(x, weight, out)
    torch.testing.assert_close(out, x.float() @ weight.float().T, atol=1e-3, rtol=1e-4)


@pytest.mark.gpu
def test_an_invariant_product_gives_a_row_the_same_bits_in_any_batch(random):
    x, weight = random(3000, 2048).bfloat16(), random(4096, 2048).bfloat16()
    alone = products.invariant_linear(x[:1], weight)
    for tokens in (64, 100, 256, 500, 3000):
        assert torch.equal(products.invariant_linear(x[:tokens], weight)[:1], alone), tokens


@pytest.mark.parametrize("outputs", [40, 2056])
def test_a_few_tokens_product_equals_its_twin(random, outputs):
    """One is narrow, as a router's is, and the other has enough tiles."""
    x, weight, bias = (random(*shape).half() for shape in [(5, 200), (outputs, 200), (outputs,)])
    expected = x.float() @ weight.float().T
    out = expected.new_zeros(5, outputs + 8)
    products.head(x, weight, out[:, :outputs])
    torch.testing.assert_close(out[:, :outputs], expected, atol=1e-3, rtol=0)
    assert not out[:, outputs:].any()
    torch.testing.assert_close(products.linear(x, weight, bias), (expected + bias).half())


@pytest.mark.parametrize("tokens", [9, 20, 41])
def test_each_thin_tile_equals_its_twin_past_every_edge(random, tokens):
    x, weight = random(tokens, 608).half()[:, :600], random(4100, 600).half()
    out = random(tokens, 4100)
    assert products.thin_tile(x, weight)
    products.head(x, weight, out)
    torch.testing.assert_close(out, x.float() @ weight.float().T, atol=1e-3, rtol=0)
    assert products.thin_tile(x[:, 1:], weight) is None


@pytest.mark.gpu
@pytest.mark.parametrize("inputs", [96, 256])
def test_a_bias_leaves_a_shallow_product_invariant(random, inputs):
    x, weight, bias = (
        random(*shape).bfloat16() for shape in [(3000, inputs), (4096, inputs), (4096,)]
    )
    outs = [random(tokens, 4096) for tokens in (44, 100, 3000)]
    for out in outs:
        products.tiled_product(x[: len(out)], weight, bias, out)
    assert all(torch.equal(out[:44], outs[0]) for out in outs)


@pytest.mark.parametrize(("kind", "limit"), [("silu", None), ("gelu_tanh", None), ("clamped", 1.5)])
def test_a_gated_product_equals_its_twin_past_every_edge(random, kind, limit):
    x, weight = random(150, 208).half()[:, :200], (random(2 * 136, 200) / 10).half()
    out = gated_products.gated_product(x, weight, kind, limit)
    expected = twin.gated_linear(x.float(), weight.float(), kind, limit)
    torch.testing.assert_close(out, expected.half())


@pytest.mark.parametrize("tokens", [33, 64])
def test_a_thin_gated_product_equals_its_twin_past_every_edge(random, tokens, monkeypatch):
    x, weight = random(tokens, 608).half()[:, :600], (random(2 * 1030, 600) / 20).half()
    if not products.thin_tile(x, weight):
        pytest.skip("needs Hopper")
    monkeypatch.delattr(gated_products, "activate")  # Which only the other way calls.
    expected = twin.gated_linear(x.float(), weight.float(), "silu")
    torch.testing.assert_close(gated_products.gated_linear(x, weight, "silu"), expected.half())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_gated_product_of_many_waves_equals_its_twin(random, dtype):
    """It has two whole bands of tokens and a part of one."""
    x, weight = random(4500, 1000).to(dtype), (random(2 * 3000, 1000) / 30).to(dtype)
    if not gated_products.suits_fusing(x, weight):
        pytest.skip("needs Hopper")
    expected = twin.gated_linear(x.float(), weight.float(), "silu")
    torch.testing.assert_close(gated_products.gated_linear(x, weight, "silu"), expected.to(dtype))


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "dtype", "fuses"),
    [
        (2048, 2048, 8192, torch.bfloat16, True),
        (1024, 2048, 8192, torch.bfloat16, False),
        (2048, 4096, 8192, torch.bfloat16, False),
        (2048, 2048, 8196, torch.bfloat16, False),
        (2048, 2048, 8192, torch.float32, False),
    ],
)
def test_only_large_shallow_aligned_products_of_16_bits_are_fused(
    tokens, inputs, outputs, dtype, fuses
):
    x, weight = (torch.empty(rows, inputs, dtype=dtype) for rows in (tokens, 2 * outputs))
    assert gated_products.suits_fusing(x, weight) == fuses
