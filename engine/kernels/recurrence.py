"""The interface of a recurrence back end: plan once a step, then convolve and recur once a layer.

Gated DeltaNet and Mamba-2 are one rule. A head's state is a matrix S, and each token does

    S = decay * S + strength * (value - [decay * S @ key]) * key^T,    output = S @ query

with the bracket only in the delta rule. `decay` is `exp(-exp(log_rate) * step)`, and `step` is the
softplus of a number that the token gives, plus a bias.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from engine.kernels.attention import Shape
from engine.kernels.staging import Staging
from engine.protocol.spec import STATE_ROW

NORM_EPS = 1e-6  # Of the delta rule's queries and keys.


class StatePool(NamedTuple):
    """The KV pool, seen as states. A state's rows fill its first page, then its second, and on."""

    rows: Tensor  # [planes, pages, rows of a page in one plane, STATE_ROW] float32
    pages: Tensor  # [states, pages of one] int32

    @classmethod
    def empty(cls, device: torch.device) -> "StatePool":
        rows = torch.zeros(1, 1, 1, STATE_ROW, device=device)
        return cls(rows, rows.new_zeros(1, 1, dtype=torch.int32))


@dataclass(frozen=True, slots=True)
class Runs:
    """A batch's rows. Each reads one state, and has stops at which it writes others.

    A run's last stop is at its end. A stop's state may be `NO_STATE`, and so may a source.
    """

    first_tokens: np.ndarray  # [runs] In the batch.
    sources: np.ndarray  # [runs]
    is_short: np.ndarray  # [runs] Whether it is laid out among the decodes.
    first_stops: np.ndarray  # [runs + 1]
    stop_offsets: np.ndarray  # [stops] How many of the run's tokens come before it.
    stop_states: np.ndarray  # [stops]

    @property
    def counts(self) -> np.ndarray:
        return self.stop_offsets[self.first_stops[1:] - 1]


class Convolution(NamedTuple):
    """Causal, channel by channel, and followed by SiLU."""

    taps: Tensor  # [channels, 1, taps]: the last multiplies the token itself.
    bias: Tensor | None = None
    dilation: int = 1

    @property
    def reach(self) -> int:
        """How many earlier tokens the state must keep."""
        return (self.taps.shape[-1] - 1) * self.dilation


@dataclass(frozen=True, kw_only=True)
class Rule:
    """One layer's heads on one rank. Its tensors are [heads] float32."""

    key_heads: int
    key_dim: int
    value_dim: int
    log_rates: Tensor
    step_bias: Tensor
    step_limits: tuple[float, float] = (0.0, math.inf)
    skip: Tensor | None = None  # So much of a token's value is added to its output.

    @property
    def heads(self) -> int:
        return len(self.log_rates)


class RecurrenceBackend(Protocol):
    """`row` is where in a state that part of it begins."""

    capturable: bool
    pool: StatePool

    def plan(self, shape: Shape, runs: Runs, staging: Staging) -> None:
        """The host's work, which is all that happens before a graph replays."""

    def convolve(self, row: int, x: Tensor, weights: Convolution) -> Tensor:
        """[tokens, channels]. The state keeps the last inputs, in `tail_rows`."""

    def recur(
        self, row: int, qkv: Tensor, steps: Tensor, strengths: Tensor | None, rule: Rule
    ) -> Tensor:
        """From all queries, keys and values to [tokens, heads * value_dim], in `matrix_rows`.

        `steps` and `strengths` are [tokens, heads]. With `strengths`, which pass through a sigmoid,
        it is the delta rule, and queries and keys are normalised. Else the step is the strength.
        """


class LayerState(NamedTuple):
    """What a recurrent layer has of the cache during one step."""

    backend: RecurrenceBackend
    first_row: int
