"""Grammar masks for the samples that follow guesses. A copy of each cursor walks its draft."""

import time
from dataclasses import dataclass

import numpy as np

from engine.driver.choice import Choice
from engine.grammar.cursor import Cursor, advance_all
from engine.grammar.masks import MaskTable
from engine.protocol.steps import MASK_BITS
from engine.scheduling.drafts import UNSEEN


@dataclass(slots=True)
class Walk:
    choice: Choice
    cursor: Cursor
    draft: np.ndarray  # From where the walk ends, no sample can equal it.
    sample: int  # The last one that has a mask, among the step's guided ones.
    depth: int = 0

    @property
    def guess(self) -> int:
        return int(self.draft[self.depth])

    def end(self) -> None:
        self.draft[self.depth :] = UNSEEN


def mask_guesses(
    walks: list[Walk], table: MaskTable, mask_rows: np.ndarray, deadline: float
) -> None:
    """Add their masks to the table, and point `mask_rows` at them.

    Whatever would end a sequence or fail it is left to its own cursor, in a later step.
    """
    everyone = walks
    while time.monotonic() < deadline:
        masks = table.masks
        walks = [walk for walk in walks if _may_go_on(walk, masks[mask_rows[walk.sample]])]
        for walk in walks:
            if walk.depth == 0:  # It still holds its choice's own cursor.
                walk.cursor = walk.cursor.fork()
        advance_all([(walk.cursor, walk.guess) for walk in walks])
        if not (walks := [walk for walk in walks if _is_open(walk.cursor)]):
            break
        may_stop = [walk.choice.may_stop_after(walk.depth + 1) for walk in walks]
        rows = table.add([walk.cursor for walk in walks], may_stop)
        for row, walk in zip(rows, walks, strict=True):
            if _is_open(walk.cursor):
                walk.depth += 1
                walk.sample += 1
                mask_rows[walk.sample] = row
    for walk in everyone:
        walk.end()


def _is_open(cursor: Cursor) -> bool:
    return cursor.error is None and not cursor.is_finished


def _may_go_on(walk: Walk, mask: np.ndarray) -> bool:
    if walk.depth == len(walk.draft) or not _is_open(walk.cursor):
        return False
    word, bit = divmod(walk.guess, MASK_BITS)
    is_allowed = 0 <= word < len(mask) and int(mask[word]) >> bit & 1
    return bool(is_allowed) and walk.guess not in walk.choice.stop_ids
