"""The sampling and scoring kernels against their twins, and the twins against transformers."""

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from engine import SamplingParams
from engine.kernels.ops import Ops
from engine.kernels.reference.sampling import gumbel_noise
from engine.kernels.slot_table import SlotTable
from engine.protocol.messages import SCORE
from engine.protocol.steps import NO_TOKEN, Admission, Step
from engine.runtime.slots import SlotWriter

HISTORY = np.array([5, 9, 9, 700, 5, 3, 3, 3], np.int32)  # The first four are the prompt.
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.7},
    {"temperature": 0.7, "top_p": 0.3},
    {"top_k": 7},
    {"top_k": 7, "top_p": 0.6},
    {"top_k": 300, "top_p": 0.9},
    {"min_p": 0.2},
    {"temperature": 1.3, "top_k": 40, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.7},
    {"temperature": 0, "presence_penalty": 0.5, "frequency_penalty": -2},
    {"logit_bias": {1: 100, 2: 99, 8: -3}, "min_tokens": 9},
]


@pytest.fixture(scope="module")
def gpu(kernel_device):
    from engine.kernels.gpu.ops import gpu_ops

    return gpu_ops()


@pytest.fixture(scope="module")
def width(kernel_device):
    return 128256 if kernel_device == "cuda" else 4500


def sample(ops, logits, settings, *, mode="raw", k=5, masks=None, seed=0):
    """One step's second half. The last 40 ids have no text."""
    (rows, width), device = logits.shape, logits.device
    table = SlotTable(rows, 16, 4, device)
    admissions = [
        Admission(
            row, HISTORY, 0, [[0]], 4, SamplingParams(**each, logprobs=k, logprobs_mode=mode),
            (seed * 1000 + row) * 0x9E3779B97F4A7C15 % 2**64, [1], False, masks is not None,
        )
        for row, each in enumerate(settings)
    ]  # fmt: skip
    changes = SlotWriter(table, 0, width - 40).changes(Step(*[None] * 5, admissions))
    ops.write(table, torch.from_numpy(changes).to(device))
    slots = torch.arange(rows, dtype=torch.int32, device=device)
    positions, ks = torch.full_like(slots, len(HISTORY)), torch.full_like(slots, k)
    if masks is None:
        masks = slots.new_zeros(1, -(-(width - 40) // 32))
    planes, results = torch.stack([logits, logits * torch.nan]), slots.new_zeros(rows, 21, 3)
    ops.adjust(planes, table, slots, positions, slots, masks, width - 40)
    ops.draw(planes, table, slots, positions, results, width - 40)
    ops.score(planes[0], table, slots, positions, ks, results)
    return results[:, : 1 + k].cpu().numpy().copy().view(SCORE)[..., 0], planes[0]


def random_logits(rows, width, device, seed=0):
    return 2 * torch.randn(rows, width, generator=torch.Generator().manual_seed(seed)).to(device)


def assert_same_scores(actual, expected):
    np.testing.assert_array_equal(actual["token"][:, 0], expected["token"][:, 0])
    np.testing.assert_array_equal(actual["rank"], expected["rank"])
    np.testing.assert_allclose(actual["logprob"], expected["logprob"], atol=2e-5)


@pytest.mark.parametrize(("mode", "seed"), [("raw", 0), ("raw", 1), ("processed", 2)])
def test_kernels_draw_and_score_as_their_twins(gpu, kernel_device, width, mode, seed):
    settings = SETTINGS * (8 if kernel_device == "cuda" else 1)
    logits = random_logits(len(settings), width, kernel_device, seed)
    actual, expected = (
        sample(ops, logits, settings, mode=mode, seed=seed)[0] for ops in (gpu, Ops())
    )
    if mode == "processed":
        # Rounding may move the last token of a large nucleus in or out.
        np.testing.assert_array_equal(actual["token"][:, 0], expected["token"][:, 0])
        np.testing.assert_allclose(actual["logprob"], expected["logprob"], atol=3e-4)
    else:
        assert_same_scores(actual, expected)
        np.testing.assert_array_equal(actual["token"], expected["token"])


def test_tied_logits_share_the_lowest_rank_of_their_group(gpu, kernel_device, width):
    logits = random_logits(3, width, kernel_device).round().clamp(max=4)
    logits[0, [7, 7 + 4096]] = 9
    logits[2] = 0
    actual, expected = (sample(ops, logits, [{"top_k": 3}] * 3)[0] for ops in (gpu, Ops()))
    assert_same_scores(actual, expected)
    assert actual["rank"][0, 1:3].tolist() == [2, 2]
    assert actual["rank"][2].tolist() == [width] * 6
    assert all(len(set(row[1:])) == 5 for row in actual["token"].tolist())


def test_a_mask_bans_tokens_and_leaves_raw_scores_alone(gpu, kernel_device, width):
    logits = random_logits(2, width, kernel_device)
    masks = torch.zeros(2, -(-(width - 40) // 32), dtype=torch.int32, device=kernel_device)
    masks[0, 3], masks[1, 130] = -(2**31), 0b110
    actual, expected = (sample(ops, logits, [{}] * 2, masks=masks)[0] for ops in (gpu, Ops()))
    assert_same_scores(actual, expected)
    assert actual["token"][0, 0] == 127
    assert actual["token"][1, 0] in (4161, 4162)
    assert actual["logprob"][0, 0] == pytest.approx(logits[0].log_softmax(0)[127].item(), abs=1e-4)


def test_ids_without_text_are_scored_and_never_drawn(gpu, kernel_device, width):
    logits = random_logits(2, width, kernel_device)
    logits[:, -1] = 50
    for ops in (gpu, Ops()):
        table, _ = sample(ops, logits, [{"temperature": 0}, {"top_k": 1}])
        assert table["token"][:, 1].tolist() == [width - 1] * 2
        assert table["token"][:, 0].tolist() == logits[:, :-40].argmax(1).tolist()


def test_a_row_with_a_nan_or_no_choice_gives_no_token(gpu, kernel_device, width):
    logits = random_logits(4, width, kernel_device)
    logits[0, 4200], logits[1], logits[2, 0] = torch.nan, -torch.inf, torch.inf
    for ops in (gpu, Ops()):
        tokens = sample(ops, logits, [{"top_p": 0.5}] * 4)[0]["token"][:, 0]
        assert (tokens == NO_TOKEN).tolist() == [True, True, True, False]


def test_the_sampled_distribution_is_that_of_transformers():
    logits, ids = random_logits(1, 900, "cpu"), torch.tensor(HISTORY[None]).long()
    _, processed = sample(Ops(), logits, [SETTINGS[7]], mode="processed")
    expected = logits[:, :-40].clone()
    for step in (
        RepetitionPenaltyLogitsProcessor(1.7),
        TemperatureLogitsWarper(1.3),
        TopKLogitsWarper(40),
        TopPLogitsWarper(0.9),
        MinPLogitsWarper(0.05),
    ):
        expected = step(ids, expected)
    torch.testing.assert_close(processed[:, :-40], expected)


def test_presence_and_frequency_count_the_output_alone():
    _, processed = sample(Ops(), torch.zeros(1, 900), [SETTINGS[8]], mode="processed")
    assert processed[0, [9, 5, 3]].tolist() == [0, 1.5, 5.5]


@pytest.mark.parametrize("varying", ["key", "position"])
def test_gumbel_noise_gives_each_token_its_odds(varying):
    odds, draws = np.array([0.5, 0.25, 0.15, 0.07, 0.03]), 4000
    keys = [(n, 7, 3) if varying == "key" else (1, 7, n) for n in range(draws)]
    counts = np.bincount([np.argmax(np.log(odds) + gumbel_noise(*key, 5)) for key in keys])
    chi_square = ((counts - draws * odds) ** 2 / (draws * odds)).sum()
    assert chi_square < 18.5  # The 99.9th percentile at four degrees of freedom.


def test_logits_that_overflow_when_scaled_still_give_an_allowed_token(gpu, kernel_device, width):
    logits = torch.full((1, width), -2e37, device=kernel_device)
    logits[0, 77] = -1e37
    table, _ = sample(gpu, logits, [{"temperature": 0.01, "top_p": 0.9, "min_p": 0.05}])
    assert table["token"][0, 0] == 77
