"""What a device keeps for each running sequence: one int32 row, so one kernel writes any change."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from engine.arithmetic import round_up
from engine.params import MAX_LOGIT_BIAS, MAX_STOP_IDS


class Setting(IntEnum):
    """A row's first columns. Those up to PRESENCE hold the bits of a float32."""

    TEMPERATURE = 0  # 0 is greedy.
    TOP_P = 1
    MIN_P = 2
    REPETITION = 3
    FREQUENCY = 4
    PRESENCE = 5
    TOP_K = 6  # 0 keeps every token.
    KEY_LOW = 7
    KEY_HIGH = 8
    PROMPT_LENGTH = 9
    MIN_LENGTH = 10  # No stop id is sampled at a lower position.
    STOP_COUNT = 11
    BIAS_COUNT = 12
    PENALISED = 13
    GUIDED = 14
    ADJUSTED = 15  # Any of the four before it is set, so it samples from changed logits.
    PROCESSED = 16  # Its scores are those of the distribution that it sampled from.
    ROPE_OFFSET = 17


# The columns at which the other parts of a row begin.
STOPS = 32
BIAS_IDS = STOPS + 2 * MAX_STOP_IDS  # The user's ids, and room for the model's.
BIAS_VALUES = BIAS_IDS + MAX_LOGIT_BIAS
PAGES = BIAS_VALUES + MAX_LOGIT_BIAS
ALIGNMENT = 16  # Columns. Triton compiles a kernel again for a pointer that is less aligned.


class Inputs(NamedTuple):
    """What the decoder needs of a batch's tokens. All are int32."""

    tokens: Tensor  # [tokens]
    rope_rows: Tensor  # [tokens] Rows of the RoPE table.
    locations: Tensor  # [cache groups, tokens] Where keys and values go: page * page_size + offset.


class History(NamedTuple):
    """Where a batch's tokens stand in their sequences, for a layer that reads earlier ids."""

    tokens: Tensor  # [slots, length] int32
    slots: Tensor  # [tokens] int32
    positions: Tensor  # [tokens] int32


class SlotTable:
    """Rows of settings, stop ids, biases, each cache group's pages, and tokens.

    The last row pads batches. It stays all zeros, so its keys and values go to page 0.
    """

    def __init__(
        self, slots: int, max_length: int, page_size: int, device: torch.device, groups: int = 1
    ) -> None:
        self.max_length = max_length
        self.page_size = page_size
        self.padding_slot = slots
        self.most_pages = round_up(max_length // page_size + 1, ALIGNMENT)  # Of one group.
        self.first_token = PAGES + groups * self.most_pages
        self.width = self.first_token + round_up(max_length + 1, ALIGNMENT)
        self.rows = torch.zeros(slots + 1, self.width, dtype=torch.int32, device=device)
        # For each group, [slots + 1, most_pages].
        self.pages = self.rows[:, PAGES : self.first_token].split(self.most_pages, dim=1)
        self.tokens = self.rows[:, self.first_token :]
