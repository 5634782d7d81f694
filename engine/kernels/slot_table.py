"""What a device keeps for each running sequence: one int32 row, so one kernel writes any change."""

from enum import IntEnum

import torch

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
    ADJUSTED = 15  # Any of the last four is set, so it samples from changed logits.
    PROCESSED = 16  # Its scores are those of the distribution that it sampled from.
    ROPE_OFFSET = 17


STOPS = 32
BIAS_IDS = STOPS + 2 * MAX_STOP_IDS  # The user's ids, and room for the model's.
BIAS_VALUES = BIAS_IDS + MAX_LOGIT_BIAS
PAGES = BIAS_VALUES + MAX_LOGIT_BIAS


class SlotTable:
    """Rows of settings, stop ids, biases, pages and tokens. The last row pads batches."""

    def __init__(self, slots: int, max_length: int, page_size: int, device: torch.device) -> None:
        self.page_size = page_size
        self.padding_slot = slots
        self.first_token = PAGES + _aligned(max_length // page_size + 1)
        self.width = self.first_token + _aligned(max_length + 1)
        self.rows = torch.zeros(slots + 1, self.width, dtype=torch.int32, device=device)
        self.pages = self.rows[:, PAGES : self.first_token]
        self.tokens = self.rows[:, self.first_token :]


def _aligned(count: int) -> int:
    return -(-count // 16) * 16
