"""The recurrent states on one device. They lie in the pages of the KV pool."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from engine.kernels.attention import Layout
from engine.kernels.choose import choose_recurrence
from engine.kernels.recurrence import LayerState, Runs, StatePool
from engine.kernels.staging import Staging
from engine.protocol.spec import STATE_ROW
from engine.protocol.steps import NO_STATE, StateMoves, Step
from engine.protocol.worker_setup import WorkerSetup


class StateCache:
    def __init__(self, setup: WorkerSetup, device: torch.device, own_pages: int) -> None:
        ranks = setup.config.tensor_parallel_size
        sizes = [layer.state_rows(ranks) for layer in setup.spec.layers]
        self.backend = choose_recurrence(setup.config, device, getattr(torch, setup.dtype))
        self.layers = [LayerState(self.backend, row) for row in accumulate(sizes[:-1], initial=0)]
        self._state_pages = setup.cache_layout.state_pages
        self._own_pages = own_pages
        self._new: tuple[Tensor, Tensor] | None = None

    def lie_in(self, pool: Tensor) -> None:
        """`pool` is [planes, pages, elements]."""
        states = (pool.shape[1] - self._own_pages) // self._state_pages
        pages = pool.new_zeros(max(states, 1), self._state_pages, dtype=torch.int32)
        self.backend.pool = StatePool(pool.view(torch.float32).unflatten(2, (-1, STATE_ROW)), pages)

    def plan(self, step: Step, layout: Layout, first_tokens: np.ndarray, staging: Staging) -> None:
        self.backend.plan(layout.shape, _runs(step, layout, first_tokens), staging)

    def stage_new_states(self, step: Step, staging: Staging) -> None:
        """Their number varies, so they come after all that a graph reads."""
        if step.states is None or not (new := step.states.new_states):
            return
        pages = np.array(list(new.values()), np.int32) + self._own_pages
        self._new = staging.put_any(np.array(list(new), np.int32)), staging.put_any(pages)

    def write_new_states(self) -> None:
        if self._new is not None:
            (states, pages), self._new = self._new, None
            self.backend.pool.pages[states] = pages


def _runs(step: Step, layout: Layout, first_tokens: np.ndarray) -> Runs:
    """A row stops at its snapshots, before its draft to write its target, and at its end."""
    rows = np.arange(len(step.slots))
    nothing = np.full_like(rows, NO_STATE)
    moves = step.states or StateMoves(nothing, nothing, snapshots=[], new_states={})
    guesses = np.maximum(step.samples - 1, 0)
    stops = np.array([rows, step.counts - guesses, moves.targets])
    if moves.snapshots or guesses.any():
        snapshots = np.array(moves.snapshots, np.int64).reshape(-1, 3).T
        snapshots[1] -= step.starts[snapshots[0]]
        ends = np.array([rows, step.counts, nothing])[:, guesses > 0]
        stops = np.concatenate([snapshots, stops, ends], axis=1)
        stops = stops[:, np.argsort(stops[0], kind="stable")]
    owners, offsets, states = stops
    first_stops = np.searchsorted(owners, np.arange(len(rows) + 1))
    is_short = first_tokens < layout.decodes
    return Runs(first_tokens, moves.sources, is_short, first_stops, offsets, states)
