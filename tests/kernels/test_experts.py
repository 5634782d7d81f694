"""The Triton expert kernels against their torch twins."""

from types import SimpleNamespace

import pytest
import torch

from engine.kernels.reference import experts as twin
from engine.kernels.routing import Routing

KINDS = ["softmax", "top_softmax", "sparsemixer"]
# Triton's interpreter computes with NumPy, which warns about infinities.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def kernels(kernel_device):
    from engine.kernels.gpu import experts, routing

    return SimpleNamespace(experts=experts.experts, route=routing.route)


def draw(*shape, device, dtype=torch.float32, spread=1.0):
    generator = torch.Generator(device).manual_seed(sum(shape))
    return torch.empty(shape, device=device, dtype=dtype).normal_(0, spread, generator=generator)


def mixture(tokens, count, top_k, hidden, width, device, dtype=torch.float32, skew=0.0):
    """The arguments of `experts`, but for the activation. `skew` favours the first expert."""
    like = {"device": device, "dtype": dtype}
    scores = draw(tokens, count, device=device)
    scores[:, 0] += skew
    return (
        draw(tokens, hidden, **like),
        draw(count, 2 * width, hidden, spread=hidden**-0.5, **like),
        draw(count, hidden, width, spread=width**-0.5, **like),
        *twin.route(scores, Routing(top_k, "top_softmax")),
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("count", "top_k"), [(128, 8), (6, 3)])
def test_routing_equals_its_twin_ties_included(kernels, kernel_device, kind, count, top_k):
    scores = (draw(7, count + 2, device=kernel_device) * 4).round()[:, :count] / 4
    torch.testing.assert_close(
        kernels.route(scores, Routing(top_k, kind, 0.3)),
        twin.route(scores, Routing(top_k, kind, 0.3)),
    )


@pytest.mark.parametrize("kind", ["sigmoid", "top_sigmoid"])
def test_a_bias_steers_the_choice_and_leaves_the_weights_alone(kernels, kernel_device, kind):
    scores, bias = draw(7, 24, device=kernel_device), draw(24, device=kernel_device, spread=0.3)
    weights, ids = kernels.route(scores, Routing(5, kind, bias=bias, scale=2.5))
    torch.testing.assert_close(
        (weights, ids), twin.route(scores, Routing(5, kind, bias=bias, scale=2.5))
    )
    assert not torch.equal(ids, twin.route(scores, Routing(5, "softmax"))[1])


@pytest.mark.parametrize("kind", ["softmax", "top_sigmoid"])
@pytest.mark.parametrize(("count", "groups", "kept"), [(256, 8, 4), (18, 3, 2)])
def test_only_the_best_groups_are_chosen_from(kernels, kernel_device, kind, count, groups, kept):
    scores = (draw(9, count, device=kernel_device) * 4).round() / 4
    scores[0], scores[1], scores[2, ::2] = 0, torch.nan, torch.inf
    scales = draw(count, device=kernel_device)
    routing = Routing(8, kind, expert_scales=scales, sharpness=0.5, groups=groups, kept_groups=kept)
    weights, ids = kernels.route(scores, routing)
    for row in ids.tolist():
        assert len(set(row) & set(range(count))) == 8
        assert len({expert * groups // count for expert in row}) <= kept
    expected = [each[[0, *range(3, 9)]] for each in twin.route(scores, routing)]
    torch.testing.assert_close([each[[0, *range(3, 9)]] for each in (weights, ids)], expected)


@pytest.mark.parametrize("tokens", [1, 20])
def test_biases_and_the_clamped_activation_equal_their_twin(kernels, kernel_device, tokens):
    biases = draw(6, 80, device=kernel_device), draw(6, 64, device=kernel_device)
    arguments = *mixture(tokens, 6, 2, 64, 40, kernel_device), "clamped", 0.7, *biases
    expected = twin.experts(*arguments)
    torch.testing.assert_close(kernels.experts(*arguments), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("tokens", [1, 20])
def test_experts_without_gates_equal_their_twin(kernels, kernel_device, tokens):
    x, gate_up, *rest = mixture(tokens, 6, 2, 64, 40, kernel_device)
    arguments = x, gate_up[:, :40].contiguous(), *rest, "relu2"
    expected = twin.experts(*arguments)
    torch.testing.assert_close(kernels.experts(*arguments), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("tokens", "count", "top_k", "skew", "activation"),
    [
        (1, 8, 3, 0, "silu"),  # Ungrouped.
        (2, 16, 2, 9, "gelu"),  # Ungrouped, with an expert that two tokens chose.
        (20, 6, 2, 9, "gelu_tanh"),  # Small tiles, two of them for one expert.
        (70, 5, 3, -9, "relu"),  # Medium tiles, and an expert that nobody chose.
        (530, 3, 2, 9, "silu"),  # Large tiles, and more tokens than `_group` reads at once.
    ],
)
def test_experts_equal_their_twin(kernels, kernel_device, tokens, count, top_k, skew, activation):
    arguments = mixture(tokens, count, top_k, 64, 40, kernel_device, skew=skew)
    expected = twin.experts(*arguments, activation)
    torch.testing.assert_close(kernels.experts(*arguments, activation), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("implementation", ["triton", "torch"])
def test_rows_of_garbage_get_real_experts_and_harm_no_other_row(
    kernels, kernel_device, kind, implementation
):
    ops = kernels if implementation == "triton" else twin
    x, gate_up, down, *_ = mixture(7, 6, 3, 32, 16, kernel_device)
    scores = draw(7, 6, device=kernel_device)
    clean = ops.experts(x, gate_up, down, *ops.route(scores, Routing(3, kind, 0.01)), "silu")
    for row, garbage in enumerate([torch.nan, torch.inf, -torch.inf]):
        x[row], scores[row] = garbage, garbage
    scores[3, ::2] = torch.nan
    weights, ids = ops.route(scores, Routing(3, kind, 0.01))
    assert all(len(set(row) & set(range(6))) == 3 for row in ids.tolist())
    torch.testing.assert_close(ops.experts(x, gate_up, down, weights, ids, "silu")[4:], clean[4:])


@pytest.mark.gpu
def test_a_graph_follows_new_routing_at_the_qwen3_30b_shape_in_bfloat16(kernels):
    x, gate_up, down, *_ = mixture(2000, 128, 8, 2048, 768, "cuda", torch.bfloat16)
    wide = (gate_up.float(), down.float())

    def run(scores):
        routing = kernels.route(scores, Routing(8, "top_softmax"))
        return kernels.experts(x[: len(scores)], gate_up, down, *routing, "silu")

    for tokens in (1, 3, 50, 256, 2000):
        scores = torch.zeros(tokens, 128, device="cuda", dtype=torch.bfloat16)
        run(scores)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = run(scores)
        scores.copy_(draw(tokens, 128, device="cuda"))
        graph.replay()
        routing = twin.route(scores, Routing(8, "top_softmax"))
        expected = twin.experts(x[:tokens].float(), *wide, *routing, "silu")
        # Three roundings to 8 bits: the inner values, the terms and their sum.
        assert ((result - expected).norm(dim=1) / expected.norm(dim=1)).max() < 3 * 2**-8
        assert torch.equal(result, run(scores))


def test_a_fixed_tiling_gives_a_token_the_same_bits_in_any_batch(kernels, kernel_device):
    on_gpu = kernel_device == "cuda"
    shape, dtype = (
        ((32, 4, 512, 256), torch.bfloat16) if on_gpu else ((4, 2, 64, 32), torch.float16)
    )
    x, gate_up, down, weights, ids = mixture(900 if on_gpu else 40, *shape, kernel_device, dtype)

    def run(rows):
        return kernels.experts(
            x[rows], gate_up, down, weights[rows], ids[rows], "silu", deterministic=True
        )

    whole = run(slice(None))
    for rows in (slice(4, 5), slice(8, 20)):
        assert torch.equal(run(rows), whole[rows])
