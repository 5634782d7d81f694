"""Ranks in real processes, each with a slice of the logits, draw and score as one rank does."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from benchmarks.exchange import CountedGroup
from engine import SamplingParams
from engine.arithmetic import ceil_div, round_up
from engine.kernels.ops import Ops
from engine.kernels.reference.sampling import gumbel_noise
from engine.kernels.slices import PLACES, Draws
from engine.kernels.slot_table import SlotTable
from engine.protocol.messages import SCORE
from engine.protocol.steps import NO_TOKEN, Admission, Step
from engine.runtime.slots import SlotWriter
from engine.runtime.vocabulary import Slices, Whole
from tests.processes import on_ranks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB = 128256 if DEVICE == "cuda" else 8300  # Two blocks for each of two ranks.
UNSAMPLED = 7  # The last ids have no text.
POSITION = 8
K = 5
FILTERS = [
    {"temperature": 0},
    {"temperature": 0.7},
    {"temperature": 0.7, "top_p": 0.3},
    {"top_p": 0.01},
    {"top_k": 7},
    {"top_k": 7, "top_p": 0.6},
    {"min_p": 0.2},
]
WIDE = [{"top_k": 300}, {"top_k": 300, "top_p": 0.5}]
CHANGES = [
    {"temperature": 1.3, "top_k": 12, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 0.1},
    {"temperature": 0, "presence_penalty": -2, "frequency_penalty": -2},
    {"logit_bias": {1: 100, 2: 20, VOCAB - 20: 100, VOCAB - 21: 21}, "min_tokens": 9},
]


@dataclass
class Case:
    logits: torch.Tensor
    settings: list[dict]
    mode: str = "raw"
    k: int | None = K
    masks: torch.Tensor | None = None
    entries: int = 21


def cases():
    generator = torch.Generator().manual_seed(0)

    def normal(settings, spread, vocab=VOCAB, **options):
        logits = spread * torch.randn(len(settings), vocab, generator=generator)
        return Case(logits, settings, **options)

    found = {
        "peaked": normal(FILTERS + CHANGES, 4),
        "flat": normal(FILTERS, 0.01, k=None),
        "wide top-k": normal(WIDE, 1),
        "processed": normal(FILTERS[:3] + FILTERS[5:] + CHANGES[:1], 3, mode="processed"),
        "tied": normal([{"top_k": 3}, {"top_p": 0.2}, *WIDE[1:]], 1, mode="processed"),
        "equal": normal([{"top_k": 3, "top_p": 0.1}], 0),
        "masked": normal([{}, {"top_p": 0.5}, {"top_k": 9}], 1, mode="processed"),
        "spoiled": normal([{"top_p": 0.5}] * 4, 1, k=None),
        "overflowing": normal([{"temperature": 0.01, "top_p": 0.9}], 0, k=None),
        "tiny": normal(FILTERS[:6], 1, vocab=19),  # The last of three ranks has padding alone.
        "no candidates": normal([{}], 1, vocab=19, k=0, entries=1),
    }
    found["peaked"].logits[:, -1] = 20
    found["tied"].logits.round_().clamp_(max=2)
    masks = found["masked"].masks = torch.zeros(3, ceil_div(VOCAB, 32), dtype=torch.int32)
    masks[0, -2], masks[1, ::3], masks[2, [0, -3]] = -(2**31), 0x5A5A, 0b11
    spoiled = found["spoiled"].logits
    spoiled[0, -20], spoiled[1], spoiled[2, 0] = torch.nan, -torch.inf, torch.inf
    found["overflowing"].logits[:] = -2e37
    found["overflowing"].logits[0, -20] = -1e37
    return found


def key_of(row):
    return (row + 1) * 0x9E3779B97F4A7C15 % 2**64


def sample(case, ops, group=None, device="cpu"):
    """The second half of a step, from the logits on."""
    rows, vocab = case.logits.shape
    sampled = vocab - UNSAMPLED
    history = np.array([5, 9, 9, sampled - 1, 5, sampled - 2, sampled - 2, 3], np.int32)
    params = [
        SamplingParams(**each, logprobs=case.k, logprobs_mode=case.mode) for each in case.settings
    ]
    stops = [1, vocab - 20]
    admissions = [
        Admission(
            row, history, 0, [[0]], 4, each, key_of(row), stops, False, case.masks is not None
        )
        for row, each in enumerate(params)
    ]
    table = SlotTable(rows, 16, 4, device)
    changes = SlotWriter(table, 0, sampled).changes(Step(*[None] * 5, admissions))
    Ops().write(table, torch.from_numpy(changes).to(device))

    width, first, vocabulary = vocab, 0, Whole(ops)
    if group:
        width = round_up(ceil_div(vocab, group.size), 16)
        first = group.rank * width
        vocabulary = Slices(ops, group, width=width, vocab=vocab, sampled=sampled)
    count = min(max(sampled - first, 0), width)
    held = case.logits[:, first : first + width]
    planes = torch.full((2, rows, width), torch.nan, device=device)
    planes[0, :, : held.shape[1]] = held
    slots = torch.arange(rows, dtype=torch.int32, device=device)
    positions = torch.full_like(slots, POSITION)
    masks = slots.new_zeros(1, 1) if case.masks is None else case.masks.to(device)
    results = slots.new_zeros(rows, case.entries, 3)

    ops.adjust(planes, table, slots, positions, slots, masks, count, first)
    need = max(map(vocabulary.need_of, params))
    vocabulary.draw(Draws(planes, table, slots, positions, first, count), results, need)
    if case.k is not None:
        vocabulary.score(
            planes[0], table, slots, positions, torch.full_like(slots, case.k), results
        )
    assert torch.equal(results[:, 0, 0], table.tokens[:rows, POSITION])
    return results[:, : 1 + (case.k or 0)].cpu().numpy().copy().view(SCORE)[..., 0]


def with_contenders(count):
    """Logits made against the noise, so that each likelier token has a lower score."""
    high, low = divmod(key_of(0), 2**32)
    noise = torch.from_numpy(gumbel_noise(low, high, POSITION, 1000))
    tokens = noise.argsort(descending=True)[:count]
    logits = torch.full((1, 1000 + UNSAMPLED), -torch.inf)
    logits[0, tokens] = -noise[tokens] / 2
    return Case(logits, [{"top_k": 1}], k=None)


def sample_all(kernels):
    ops, device = Ops(), "cpu"
    if kernels == "triton":
        from engine.kernels.gpu.ops import gpu_ops

        ops, device = gpu_ops(), DEVICE
    results = {}
    crowded = {count: with_contenders(count) for count in (PLACES - 1, PLACES)}
    for name, case in (cases() | crowded).items():
        group = CountedGroup.current()
        results[name] = sample(case, ops, group, device), group.gathered
    return results


@pytest.fixture(scope="module", params=[("torch", 3), ("triton", 2)], ids=lambda team: team[0])
def ranks(request, tmp_path_factory):
    """Each rank's scores of each case, and the bytes of each of its exchanges."""
    kernels, size = request.param
    return on_ranks(size, tmp_path_factory.mktemp("slices"), sample_all, kernels)


@pytest.mark.parametrize("name", cases())
def test_every_rank_draws_and_scores_as_one_rank_does(ranks, name):
    case = cases()[name]
    actual, _ = ranks[0][name]
    assert all(rank[name][0].tobytes() == actual.tobytes() for rank in ranks)
    if name == "overflowing":
        assert actual["token"].tolist() == [[VOCAB - 20]]
        return
    expected = sample(case, Ops())
    np.testing.assert_array_equal(actual["token"][:, 0], expected["token"][:, 0])
    np.testing.assert_array_equal(actual["rank"], expected["rank"])
    np.testing.assert_allclose(actual["logprob"], expected["logprob"], atol=3e-5)
    is_untied = expected["rank"][:, 1:] == np.arange(1, expected.shape[1])
    is_untied[:, 1:] &= is_untied[:, :-1]
    np.testing.assert_array_equal(*(each["token"][:, 1:][is_untied] for each in (actual, expected)))
    assert all(len(set(row)) == len(row) for row in actual["token"][:, 1:].tolist())


def test_too_many_contenders_give_no_token_rather_than_a_wrong_one(ranks):
    assert ranks[0][PLACES - 1][0]["token"] == with_contenders(PLACES - 1).logits.argmax().item()
    assert ranks[0][PLACES][0]["token"] == NO_TOKEN


def test_exchanges_are_few_and_their_size_does_not_depend_on_the_vocabulary(ranks):
    gathered = {name: sizes for name, (_, sizes) in ranks[0].items()}
    counts = {name: len(gathered[name]) for name in ("flat", "peaked", "processed", "wide top-k")}
    assert counts == {"flat": 2, "peaked": 4, "processed": 12, "wide top-k": 20}
    a_row = [sum(gathered[name]) / len(cases()[name].settings) for name in ("peaked", "tiny")]
    assert a_row[0] == a_row[1] < 2400 * len(ranks)
