"""Recurrent layers on Triton. Short runs go token by token, and prefills in chunks."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from engine.arithmetic import ceil_div, enumerate_parts
from engine.kernels.attention import Shape
from engine.kernels.gpu import convolution, linear_attention
from engine.kernels.gpu.card import LEAST_DOT, describe_card
from engine.kernels.gpu.overlap import overlapped
from engine.kernels.gpu.state_rows import STOP, pool_arguments
from engine.kernels.recurrence import Convolution, Rule, Runs, StatePool
from engine.kernels.staging import Staging
from engine.protocol.spec import LONGEST_REACH, STATE_ROW

CHUNK = linear_attention.CHUNK.value
SPAN_TOKENS = LONGEST_REACH  # So that only a run's first span reads its source.
# Programs along a grid's second axis. More would mostly find no work in a padded batch.
MOST_STEPPERS = 32  # Of `linear_attention.step`.
MOST_SCANNERS = 16  # Of `linear_attention.scan`.
MOST_TAKERS = 256  # Of the kernels that take spans or chunks.
DEEP_PIPELINE_BYTES = 200 << 10  # Of shared memory.


class RecurrenceTile(NamedTuple):
    rows: int  # Of a head's matrix; or for a convolution, tokens.
    warps: int


STEP_TILE = RecurrenceTile(rows=8, warps=1)
SCAN_TILE = RecurrenceTile(rows=32, warps=4)
SHORT_SPAN_TILE = RecurrenceTile(rows=1, warps=1)
LONG_SPAN_TILE = RecurrenceTile(rows=16, warps=4)


class Table(NamedTuple):
    entries: Tensor  # int32, flat: a header that holds their number, and then each entry
    programs: int  # That take turns at them.


@dataclass(frozen=True, slots=True)
class Work:
    """The runs that go token by token, or those that go in chunks."""

    runs: Table
    spans: Table  # For the convolution.
    chunks: Table | None = None


class TritonRecurrence:
    capturable = True

    def __init__(self, device: torch.device, *, uses_chunks: bool) -> None:
        """Without chunks, a token's bits don't depend on where its run begins or ends."""
        self.pool = StatePool.empty(device)
        self._uses_chunks = uses_chunks
        self._work: list[Work] = []

    def plan(self, shape: Shape, runs: Runs, staging: Staging) -> None:
        owners = np.repeat(np.arange(len(runs.sources)), np.diff(runs.first_stops))
        stop_tokens = runs.first_tokens[owners] + runs.stop_offsets
        starts = np.roll(stop_tokens, 1)
        starts[runs.first_stops[:-1]] = runs.first_tokens
        stops = np.column_stack([starts, stop_tokens, runs.stop_states])
        # A token has a snapshot and a target after it at most.
        self._stops = staging.put(stops, 2 * shape.tokens * STOP.value)
        entries = np.column_stack(
            [runs.first_tokens, runs.sources, runs.first_stops[:-1], runs.first_stops[1:]]
        )
        long_runs = shape.prefills if self._uses_chunks else 0
        short_runs = shape.decodes + shape.prefills - long_runs
        is_long = ~runs.is_short & self._uses_chunks
        counts = runs.counts
        self._work = []
        if short_runs:
            short = entries[~is_long]
            table = _stage(short, short_runs, MOST_STEPPERS, staging)
            most = short_runs + shape.tokens // SPAN_TOKENS
            spans = _stage(_spans(short, counts[~is_long]), most, MOST_TAKERS, staging)
            self._work.append(Work(table, spans))
        if long_runs:
            longest_first = np.flatnonzero(is_long)[np.argsort(-counts[is_long])]
            table = _stage(entries[longest_first], long_runs, MOST_SCANNERS, staging)
            most = long_runs + shape.tokens // SPAN_TOKENS
            spans = _stage(_spans(entries[is_long], counts[is_long]), most, MOST_TAKERS, staging)
            _, *bounds = _cut(starts[is_long[owners]], stop_tokens[is_long[owners]], CHUNK)
            takers = min(long_runs + shape.tokens // CHUNK, MOST_TAKERS)
            chunks = _stage(np.column_stack(bounds), shape.tokens, takers, staging)
            self._work.append(Work(table, spans, chunks))

    def convolve(self, row: int, x: Tensor, weights: Convolution) -> Tensor:
        channels, _, taps = weights.taps.shape
        out = x.new_empty(x.shape)
        for work in self._work:
            tile = SHORT_SPAN_TILE if work.chunks is None else LONG_SPAN_TILE
            convolution.convolve[ceil_div(channels, STATE_ROW), work.spans.programs](
                x, x.stride(0), weights.taps, weights.bias, out, work.spans.entries, self._stops,
                *pool_arguments(self.pool, row), channels, taps, weights.dilation,
                triton.next_power_of_2(max(weights.reach, 1)), tile.rows,
                num_warps=tile.warps, num_stages=1, **overlapped(x.device),
            )  # fmt: skip
        return out

    def recur(
        self, row: int, qkv: Tensor, steps: Tensor, strengths: Tensor | None, rule: Rule
    ) -> Tensor:
        """`strengths` has the stride of `steps`."""
        tokens = len(qkv)
        out = qkv.new_empty(tokens, rule.heads * rule.value_dim)
        key_up = triton.next_power_of_2(rule.key_dim)
        sizes: dict[str, Any] = {
            "HEADS": rule.heads,
            "KEY_HEADS": rule.key_heads,
            "KEY_DIM": rule.key_dim,
            "VALUE_DIM": rule.value_dim,
            "KEYS": max(key_up, LEAST_DOT),
            **overlapped(qkv.device),
        }
        controls = steps, strengths, steps.stride(0), rule.log_rates, rule.step_bias
        low, high = (min(limit, torch.finfo().max) for limit in rule.step_limits)
        pool = pool_arguments(self.pool, row)
        for work in self._work:
            common = qkv, out, rule.skip, work.runs.entries, self._stops
            tile = STEP_TILE if work.chunks is None else SCAN_TILE
            grid = rule.heads * ceil_div(rule.value_dim, tile.rows), work.runs.programs
            options = sizes | {"KEY_UP": key_up, "ROWS": tile.rows, "num_warps": tile.warps}
            if work.chunks is None:
                linear_attention.step[grid](*common, *controls, low, high, *pool, **options)
                continue
            reads = qkv.new_empty(tokens, rule.heads, CHUNK)
            # Where keys repeat its terms cancel, which bfloat16 is too coarse for.
            fine = torch.float16 if qkv.itemsize == 2 else qkv.dtype
            writes = None if strengths is None else torch.empty_like(reads, dtype=fine)
            factors = rule.log_rates.new_empty(rule.heads, linear_attention.FACTORS.value, tokens)
            prepared = reads, writes, factors, tokens
            linear_attention.prepare[rule.heads, work.chunks.programs](
                qkv, *prepared, work.chunks.entries, *controls, low, high, num_stages=1, **sizes
            )
            stages = _scan_stages(qkv)
            linear_attention.scan[grid](
                *common, *prepared, *pool, STAGES=stages, num_stages=stages, **options
            )
        return out


def _scan_stages(qkv: Tensor) -> int:
    has_room = describe_card(qkv.device).shared_bytes >= DEEP_PIPELINE_BYTES
    return 3 if has_room and qkv.itemsize == 2 else 1


def _stage(entries: np.ndarray, most: int, programs: int, staging: Staging) -> Table:
    count, width = entries.shape
    header = np.full((1, width), count)
    staged = staging.put(np.concatenate([header, entries]), (most + 1) * width)
    return Table(staged, min(most, programs))


def _spans(entries: np.ndarray, counts: np.ndarray) -> np.ndarray:
    owners, *bounds = _cut(entries[:, 0], entries[:, 0] + counts, SPAN_TOKENS)
    return np.column_stack([entries[owners], *bounds])


def _cut(starts: np.ndarray, ends: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
    """Ranges into parts of `size` at most: each one's range, start and end."""
    owners, numbers = enumerate_parts(ceil_div(ends - starts, size))
    firsts = starts[owners] + numbers * size
    return owners, firsts, np.minimum(firsts + size, ends[owners])
