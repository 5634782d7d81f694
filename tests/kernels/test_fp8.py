"""The FP8 kernels against their torch twins."""

import pytest
import torch

from engine.kernels.reference import fp8 as twin


def draw(*shape, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_each_token_is_quantized_as_by_the_twin(kernel_device):
    from engine.kernels.gpu.fp8 import quantize

    sizes = torch.tensor([1, 1e4, 1e-12, 0, torch.nan], device=kernel_device)
    x = (draw(5, 700, device=kernel_device) * sizes[:, None])[:, :688]
    (values, scales), (expected, expected_scales) = quantize(x), twin.quantize(x)
    torch.testing.assert_close(scales[:4], expected_scales[:4], atol=0, rtol=1e-6)
    assert not values[3].float().any()
    if kernel_device == "cpu":  # Triton's interpreter rounds some values to FP8 wrongly.
        assert (values[:4].float() == expected[:4].float()).float().mean() > 0.9
    else:
        torch.testing.assert_close(values[:4].float(), expected[:4].float(), atol=2**-9, rtol=1 / 7)
        assert (values[:4].float() == expected[:4].float()).float().mean() > 0.999
        assert values[4].float().isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("with_bias", [False, True])
def test_the_product_replays_in_a_graph_at_any_token_count(with_bias):
    from engine.kernels.gpu.fp8 import fp8_linear

    weight, scales = twin.quantize(draw(592, 1040, device="cuda") / 32)
    bias = draw(592, device="cuda").bfloat16() if with_bias else None
    for tokens in (1, 3, 16, 17, 255, 1001):
        x = torch.zeros(tokens, 1040, device="cuda", dtype=torch.bfloat16)
        fp8_linear(x, weight, bias, scales)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = fp8_linear(x, weight, bias, scales)
        x.copy_(draw(*x.shape, device="cuda"))
        graph.replay()
        expected = twin.fp8_linear(x.float(), weight, bias, scales)
        # A quarter of what quantizing costs: bfloat16 inputs often fall on ties between FP8 values.
        assert ((result - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.01
        assert result.is_contiguous()
