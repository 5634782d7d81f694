"""Convolutions and linear attention, one sequence at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from engine.arithmetic import ceil_div, next_power_of_2, round_up
from engine.kernels.attention import Shape
from engine.kernels.recurrence import NORM_EPS, Convolution, Rule, Runs, StatePool
from engine.kernels.staging import Staging
from engine.protocol.spec import STATE_ROW
from engine.protocol.steps import NO_STATE

CHUNK = 64


class TorchRecurrence:
    capturable = False

    def __init__(self, device: torch.device) -> None:
        self.pool = StatePool.empty(device)

    def plan(self, shape: Shape, runs: Runs, staging: Staging) -> None:
        self._runs = runs

    def convolve(self, row: int, x: Tensor, weights: Convolution) -> Tensor:
        taps, bias, dilation = weights
        reach = weights.reach
        channels = x.shape[1]
        out = x.new_zeros(x.shape)
        for source, stretches in self._each_run():
            held = self._read(source, row, reach, round_up(channels, STATE_ROW))
            tail = held[:, :channels]
            for tokens, state in stretches:
                seen = torch.cat([tail, x[tokens].float()])
                count = len(seen) - reach
                by_tap = enumerate(taps[:, 0].T.float())
                terms = [seen[tap * dilation :][:count] * weight for tap, weight in by_tap]
                total = torch.stack(terms).sum(0)
                out[tokens] = functional.silu(total if bias is None else total + bias)
                tail[:] = seen[count:]
                self._write(state, row, held)
        return out

    def recur(
        self, row: int, qkv: Tensor, steps: Tensor, strengths: Tensor | None, rule: Rule
    ) -> Tensor:
        key_width = rule.key_heads * rule.key_dim
        queries, keys, values = qkv.float().tensor_split([key_width, 2 * key_width], dim=1)
        queries = _by_head(queries, rule, normalised=strengths is not None)
        keys = _by_head(keys, rule, normalised=strengths is not None)
        values = values.unflatten(1, (rule.heads, -1)).transpose(0, 1)
        steps = functional.softplus(steps.float() + rule.step_bias).clamp(*rule.step_limits)
        log_decays = -rule.log_rates.exp() * steps
        if strengths is not None:
            queries = queries * rule.key_dim**-0.5
        weights = steps if strengths is None else strengths.float().sigmoid()
        inputs = queries, keys, values, log_decays.T, weights.T

        out = torch.zeros_like(values) if rule.skip is None else values * rule.skip[:, None, None]
        for source, stretches in self._each_run():
            held = self._read(
                source, row, rule.heads, rule.value_dim, next_power_of_2(rule.key_dim)
            )
            matrices = held[..., : rule.key_dim]
            for tokens, state in stretches:
                for start in range(tokens.start, tokens.stop, CHUNK):
                    chunk = slice(start, min(start + CHUNK, tokens.stop))
                    parts = (each[:, chunk] for each in inputs)
                    out[:, chunk] += _advance(matrices, *parts, is_delta=strengths is not None)
                self._write(state, row, held)
        return out.transpose(0, 1).flatten(1).to(qkv.dtype)

    def _each_run(self) -> Iterator[tuple[int, list[tuple[slice, int]]]]:
        """Its source, and for each stop the tokens since the one before, and its state."""
        runs = self._runs
        for run, first in enumerate(runs.first_tokens.tolist()):
            stops = slice(*runs.first_stops[run : run + 2])
            ends = (first + runs.stop_offsets[stops]).tolist()
            tokens = map(slice, [first, *ends], ends)
            states = runs.stop_states[stops].tolist()
            yield int(runs.sources[run]), list(zip(tokens, states, strict=True))

    def _read(self, state: int, row: int, *shape: int) -> Tensor:
        size = torch.Size(shape).numel()
        if state == NO_STATE:
            return self.pool.rows.new_zeros(shape)
        return self.pool.rows[self._locate(state, row, size)].flatten()[:size].view(shape)

    def _write(self, state: int, row: int, values: Tensor) -> None:
        if state != NO_STATE:
            size = values.numel()
            padded = functional.pad(values.flatten(), (0, -size % STATE_ROW))
            self.pool.rows[self._locate(state, row, size)] = padded.view(-1, STATE_ROW)

    def _locate(self, state: int, row: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
        planes, _, together, _ = self.pool.rows.shape
        rows = row + torch.arange(ceil_div(size, STATE_ROW), device=self.pool.rows.device)
        pages = self.pool.pages[state, rows // (together * planes)]
        return rows // together % planes, pages, rows % together


def _by_head(x: Tensor, rule: Rule, *, normalised: bool) -> Tensor:
    """Queries or keys as [heads, tokens, key_dim]."""
    x = x.unflatten(1, (rule.key_heads, -1)).transpose(0, 1)
    if normalised:
        x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + NORM_EPS)
    return x.repeat_interleave(rule.heads // rule.key_heads, dim=0)


def _advance(
    state: Tensor,  # [heads, value_dim, key_dim], changed in place
    queries: Tensor,  # [heads, tokens, key_dim]
    keys: Tensor,
    values: Tensor,  # [heads, tokens, value_dim]
    log_decays: Tensor,  # [heads, tokens]
    strengths: Tensor,
    *,
    is_delta: bool,
) -> Tensor:
    """The rule for a chunk of tokens at once. Returns their outputs."""
    since_start = log_decays.cumsum(-1)[..., None]
    between = (since_start - since_start.mT).tril().exp().tril()  # From column to row.
    written = values * strengths[..., None]
    if is_delta:  # What a token writes depends on what the earlier ones wrote.
        weighted = keys * strengths[..., None]
        written = written - since_start.exp() * (weighted @ state.mT)
        overlaps = (weighted @ keys.mT) * between
        written = torch.linalg.solve_triangular(overlaps, written, upper=False, unitriangular=True)
    out = since_start.exp() * (queries @ state.mT) + ((queries @ keys.mT) * between) @ written
    state *= since_start[:, -1:].exp()
    state += (written * between[:, -1, :, None]).mT @ keys
    return out
