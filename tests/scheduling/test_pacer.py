"""The length of drafts, on simulated devices."""

import numpy as np
import pytest

from engine.scheduling.pacer import DraftPacer

COSTS = {
    "cheap": lambda length: 1 + 0.1 * length,
    "dear": lambda length: 1 + 0.9 * length,
    "a cliff": lambda length: 1 + 0.05 * length + (length > 2),
}


def speed(pacer, rate, cost, sequences=1, steps=3000):
    """Tokens for each sequence, in the time of a plain step."""
    draw = np.random.default_rng(0)
    tokens = seconds = 0.0
    for _ in range(steps):
        length = pacer.choose(sequences, longest=4)
        held = (draw.random((sequences, length)) < rate).cumprod(1).sum(1)
        pacer.note_guesses(np.full(sequences, length), held)
        pacer.note_time(sequences, length, cost(length) * draw.uniform(0.99, 1.01))
        tokens += 1 + held.mean()
        seconds += cost(length)
    return tokens / seconds


def best_speed(rate, cost):
    return max(sum(rate**depth for depth in range(n + 1)) / cost(n) for n in range(5))


@pytest.mark.parametrize("sequences", [1, 16])
@pytest.mark.parametrize("rate", [0, 0.3, 0.8])
@pytest.mark.parametrize("cost", COSTS)
def test_it_comes_near_the_best_length_and_never_loses_two_percent(cost, rate, sequences):
    achieved = speed(DraftPacer(), rate, COSTS[cost], sequences)
    assert achieved > max(0.98, 0.95 * best_speed(rate, COSTS[cost]))


def test_it_follows_a_change_of_acceptance_or_of_load():
    pacer, cheap = DraftPacer(), COSTS["cheap"]
    assert speed(pacer, 0.9, cheap, steps=1000) > 0.95 * best_speed(0.9, cheap)
    assert speed(pacer, 0.5, COSTS["dear"], sequences=64, steps=1000) > 0.98
    assert speed(pacer, 0, cheap, steps=2000) > 0.97
    assert speed(pacer, 0.9, cheap, steps=1000) > 0.85 * best_speed(0.9, cheap)
