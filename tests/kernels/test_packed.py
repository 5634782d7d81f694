"""The kernels for quantized weights against their torch twins."""

from dataclasses import replace

import pytest
import torch

from engine.kernels.packed import FP8, Rounding, rounding_for
from engine.kernels.reference import experts as twin_experts
from engine.kernels.reference import layers as twin_layers
from engine.kernels.reference import packed as twin
from engine.kernels.routing import Routing
from engine.models.formats import FORMATS
from engine.models.formats.base import Wanted
from engine.models.formats.sources import Wide
from engine.protocol.quantization import FP8_BY_ROW, Scheme

pytest.importorskip("triton")
from engine.kernels.gpu import experts, layers, rounding
from engine.kernels.gpu.packed_products import PackedProducts

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
BLOCKS = Scheme("fp8", block=(128, 128))
SCHEMES = {
    "fp8 by row": FP8_BY_ROW,
    "fp8 by block": replace(BLOCKS, rounds_inputs=True),
    "fp8 by row, weights only": Scheme("fp8"),
    "fp8 by block, weights only": BLOCKS,
    "int4": Scheme("int4", block=(1, 128)),
    "int4 by row": Scheme("int4", zero_points=True),
    "int4 reordered": Scheme("int4", block=(1, 32), zero_points=True, reordered=True),
    "int4 in the least groups": Scheme("int4", block=(1, 16), zero_points=True),
    "mxfp4": Scheme("mxfp4", block=(1, 32)),
    "nvfp4": Scheme("nvfp4", block=(1, 16)),
}
# Of a row's norm: a few roundings to the type. FP8's tensor cores add with fewer bits too.
ERRORS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
FP8_SUMS = 4e-3


def draw(*shape, device):
    generator = torch.Generator(device).manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device=device)


def matrix_of(name, shape, device, dtype):
    """Its rows and its groups differ in size, so that a wrong scale shows."""
    scheme = SCHEMES[name]
    held = FORMATS[scheme.format].allocate(Wanted(name, shape, scheme, torch.device(device), dtype))
    values = draw(*shape, device=device).flatten(0, -2) * shape[-1] ** -0.5
    rows, columns = (torch.arange(size, device=device) for size in values.shape)
    values *= (1 + rows[:, None] // 50 % 3) * (1 + columns // 16 % 11) / 12
    if held.order is not None:
        held.order.copy_(draw(*held.order.shape, device=device).argsort())
    for start in range(0, len(values), shape[-2]):
        held.fill(start, Wide(values), slice(start, start + shape[-2]), slice(0, None))
    return held.matrix


def inputs_for(matrix, tokens, device, dtype):
    """Rounded once for kernel and twin, where the matrix wants that."""
    x = draw(tokens, matrix.shape[-1], device=device).to(dtype)
    return rounding.round_to_fp8(x, wanted) if (wanted := rounding_for(matrix)) else x


def relative_error(ours, expected):
    errors = (ours.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1)
    return errors.nan_to_num(torch.inf).max()


def allowed_error(matrix, dtype):
    return max(ERRORS[dtype], FP8_SUMS if matrix.rounds_inputs and matrix.codes.is_cuda else 0)


def check_product(name, tokens, shape, device, dtype, products=None):
    matrix = matrix_of(name, shape, device, dtype)
    x = inputs_for(matrix, tokens, device, dtype)
    bias = draw(shape[0], device=device).to(dtype) / 8
    ours = (products or PackedProducts())(x, matrix, bias)
    assert ours.is_contiguous()
    assert relative_error(ours, twin.packed_linear(x, matrix, bias)) < allowed_error(matrix, dtype)


@pytest.mark.parametrize("group", [688, 16])
def test_each_group_is_rounded_as_by_the_twin(kernel_device, group):
    sizes = torch.tensor([1, 1e4, 1e-12, 0, torch.nan], device=kernel_device)
    x = (draw(5, 700, device=kernel_device) * sizes[:, None])[:, :688]
    ours = rounding.round_to_fp8(x, Rounding(group))
    expected = twin.round_to_fp8(x, Rounding(group))
    values, wanted = ours.values[:4].float(), expected.values[:4].float()
    torch.testing.assert_close(ours.scales[:, :4], expected.scales[:, :4], atol=0, rtol=1e-6)
    assert not values[3].any()
    if kernel_device == "cpu":  # Triton's interpreter rounds some values to FP8 wrongly.
        assert (values == wanted).float().mean() > 0.9
    else:
        torch.testing.assert_close(values, wanted, atol=2**-9, rtol=1 / 7)
        assert (values == wanted).float().mean() > 0.999
        assert ours.values[4].float().isnan().all()


@pytest.mark.parametrize("group", [1152, 128])
@pytest.mark.parametrize("kernel", ["norm", "activate"])
def test_a_norm_or_an_activation_rounds_its_own_result(kernel_device, kernel, group):
    x = draw(3, 2 * 1152 if kernel == "activate" else 1152, device=kernel_device)
    arguments = (x, "silu", True) if kernel == "activate" else (x, x[0], None, 1e-5, "rms", None)
    fused = getattr(layers, kernel)(*arguments, Rounding(group, keeps_wide=True))
    torch.testing.assert_close(fused.wide, getattr(twin_layers, kernel)(*arguments))
    apart = rounding.round_to_fp8(fused.wide, Rounding(group))
    assert fused.values.dtype == FP8
    assert torch.equal(fused.values[:3].float(), apart.values[:3].float())
    assert torch.equal(fused.scales[:, :3], apart.scales[:, :3])


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize(
    ("tokens", "shape", "dtype"),
    [
        (1, (48, 1152), torch.float32),  # FP8's vector product.
        (5, (128, 2304), torch.float16),  # Split, with a short last share.
        (70, (144, 352), torch.float32),  # Ragged every way, with blocks cut smaller.
        (1024, (32, 96), torch.float16),  # Widened for cuBLAS.
    ],
)
def test_a_product_equals_its_twin(kernel_device, name, tokens, shape, dtype):
    check_product(name, tokens, shape, kernel_device, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SCHEMES)
def test_every_tile_equals_its_twin_at_a_real_size_in_bfloat16(name):
    products = PackedProducts()
    for outputs in (1024, 18432):
        for tokens in (1, 9, 31, 64, 200, 1101):
            check_product(name, tokens, (outputs, 2048), "cuda", torch.bfloat16, products)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8 by row", "fp8 by block", "int4"])
def test_a_split_product_replays_in_a_graph_with_the_same_bits_each_time(name):
    products = PackedProducts()
    matrix = matrix_of(name, (1024, 2048), "cuda", torch.bfloat16)
    x = torch.zeros(9, 2048, device="cuda", dtype=torch.bfloat16)
    products(x, matrix)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [products(x, matrix) for _ in range(8)]
    for _ in range(200):
        x.normal_()
        graph.replay()
        expected = products(x, matrix)
        assert all(torch.equal(result, expected) for result in results)
    assert relative_error(expected, twin.packed_linear(x, matrix)) < 0.015


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8 by row", "fp8 by block", "int4", "nvfp4"])
def test_a_deterministic_product_gives_a_token_the_same_bits_in_every_tile(name):
    products = PackedProducts(deterministic=True)
    matrix = matrix_of(name, (4096, 2048), "cuda", torch.bfloat16)
    x = draw(2100, 2048, device="cuda").bfloat16()
    whole = products(x, matrix)
    for tokens in (1, 20, 50, 128, 400):
        assert torch.equal(products(x[7 : 7 + tokens], matrix), whole[7 : 7 + tokens])


def test_a_product_can_end_in_float32_columns_of_a_wider_tensor(kernel_device):
    matrix = matrix_of("nvfp4", (40, 64), kernel_device, torch.float16)
    x = inputs_for(matrix, 3, kernel_device, torch.float16)
    logits = torch.zeros(3, 48, device=kernel_device)
    PackedProducts()(x, matrix, None, logits[:, :40])
    assert relative_error(logits[:, :40], twin.packed_linear(x.float(), matrix)) < 1e-5
    assert not logits[:, 40:].any()


def check_experts(name, tokens, count, sizes, device, dtype):
    """Two more experts are on other ranks, one on each side."""
    hidden, width = sizes
    gate_up = matrix_of(name, (count, 2 * width, hidden), device, dtype)
    down = matrix_of(name, (count, hidden, width), device, dtype)
    weights, ids = twin_experts.route(
        draw(tokens, count + 2, device=device), Routing(3, "top_softmax")
    )
    ids -= 1
    x = inputs_for(gate_up, tokens, device, dtype)
    ours = experts.experts(x, gate_up, down, weights, ids, "silu")
    if not down.rounds_inputs:
        expected = twin_experts.experts(x, gate_up, down, weights, ids, "silu")
        assert relative_error(ours, expected) < 2 * ERRORS[dtype]
        return

    # A last bit can change a group's scale, and so how all of it rounds. So the twin checks the
    # first product, and then goes on from the kernel's own result.
    first = experts.Routed(weights, ids, count, deterministic=False).multiply(x, gate_up)
    inner = layers.activate(first, "silu", True, rounding_for(down))
    total = torch.zeros(tokens, hidden, device=device)
    for expert in set(ids.flatten().tolist()) & set(range(count)):
        token, choice = torch.where(ids == expert)
        pair = 3 * token + choice
        expected = twin.packed_linear(x, gate_up[expert])[token]
        assert relative_error(first[pair], expected) < allowed_error(down, dtype)
        total[token] += twin.packed_linear(inner, down[expert])[pair] * weights[token, choice, None]
    assert relative_error(ours, total) < allowed_error(down, dtype)


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("tokens", [1, 30])
def test_experts_equal_their_twin(kernel_device, name, tokens):
    check_experts(name, tokens, 2, (256, 128), kernel_device, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SCHEMES)
def test_every_tiling_of_experts_equals_its_twin_in_bfloat16(name):
    for tokens in (1, 20, 70, 200, 900):
        check_experts(name, tokens, 16, (2048, 768), "cuda", torch.bfloat16)
