"""The masks of one step: a row of bits for each cursor, in which a set bit allows a token."""

import time
from collections.abc import Sequence

import numpy as np
from llguidance.numpy import fill_next_token_bitmask_par

from engine.arithmetic import ceil_div
from engine.grammar.cursor import UNAIDED_SECONDS, Cursor, set_bits
from engine.protocol.steps import MASK_BITS


class MaskTable:
    """Cursors whose masks repeat from step to step, as they do inside strings, share a row.

    No row is left empty: a cursor that turns out to have no way on has `error` or `is_finished`.
    """

    def __init__(self, most_rows: int, vocab_size: int) -> None:
        # Kept from step to step, since fresh memory would cost a fault for each page.
        self._words = np.empty((most_rows, ceil_div(vocab_size, MASK_BITS)), np.uint32)
        # llguidance takes four times as long to return a mask as to write one here.
        self._latest = bytearray(self._words[0].nbytes)
        self._latest_words = np.frombuffer(self._latest, np.uint32)
        self._latest_address = self._latest_words.ctypes.data
        self.clear()

    @property
    def masks(self) -> np.ndarray:
        """[rows in use, words] int32"""
        return self._words[: self._used].view(np.int32)

    def clear(self) -> None:
        self._used = 0
        self._repeats: dict[bytes, tuple[int, bytes]] = {}  # A row, and the one copy of its key.
        self._unaided_until = time.monotonic() + UNAIDED_SECONDS

    def add(self, cursors: Sequence[Cursor], may_stop: Sequence[bool]) -> list[int]:
        """Each one's row. Stop ids are allowed where the output is complete and `may_stop`."""
        rows = []
        late = []
        for cursor, stops in zip(cursors, may_stop, strict=True):
            if cursor.next_forced is not None:
                row = self._new_row()
                self._words[row] = 0
                set_bits(self._words[row], [cursor.next_forced], allowed=True)
            elif time.monotonic() < self._unaided_until:
                row = self._add_one(cursor, stops)
            else:
                row = self._new_row()
                late.append((cursor, stops, row))
            rows.append(row)
        if late:
            self._fill_on_threads(late)
        return rows

    def _new_row(self) -> int:
        self._used += 1
        return self._used - 1

    def _add_one(self, cursor: Cursor, may_stop: bool) -> int:
        cursor.matcher.unsafe_compute_mask_ptr(self._latest_address, len(self._latest))
        if self._latest == cursor.last_mask:  # Bytes keep their hash, so the look-up is quick.
            if (found := self._repeats.get(cursor.last_mask)) is None:
                found = self._keep_latest(), cursor.last_mask
                self._repeats[cursor.last_mask] = found
            row, cursor.last_mask = found
            return row
        row = self._keep_latest()
        if self._has_stops(cursor, row):
            cursor.settle_stops(self._words[row], may_stop)
        else:
            cursor.last_mask = bytes(self._latest)
        return row

    def _keep_latest(self) -> int:
        row = self._new_row()
        self._words[row] = self._latest_words
        return row

    def _fill_on_threads(self, late: list[tuple[Cursor, bool, int]]) -> None:
        executor = late[0][0].grammar.vocabulary.executor
        matchers = [(cursor.matcher, row) for cursor, _, row in late]
        fill_next_token_bitmask_par(executor, matchers, self.masks)
        for cursor, may_stop, row in late:
            if self._has_stops(cursor, row):
                cursor.settle_stops(self._words[row], may_stop)

    def _has_stops(self, cursor: Cursor, row: int) -> bool:
        """The end token is also all that a failed matcher allows."""
        word, bit = divmod(cursor.grammar.vocabulary.end, MASK_BITS)
        return bool(self._words.item(row, word) >> bit & 1 or cursor.grammar.early_stops)
