"""Turns a step's admissions, pages and tokens into writes to the slot table."""

import numpy as np

from engine.kernels.slot_table import BIAS_IDS, BIAS_VALUES, PAGES, STOPS, Setting, SlotTable
from engine.protocol.steps import Admission, Step
from engine.runtime.cache import OWN_PAGES

GREEDY_BELOW = 1e-5  # Dividing by less would only overflow.
LEAST_TOP_P = 1e-20  # Stays above 0 in float32.


class SlotWriter:
    """Also keeps on the host what planning needs: each slot's pages and its k."""

    def __init__(
        self, table: SlotTable, long_rope_offset: int, vocab: int, lookback: int = 0
    ) -> None:
        # [slots, cache groups, pages], numbered as on the device.
        self.pages = np.zeros((len(table.rows), len(table.pages), table.most_pages), np.int32)
        self.ks = np.full(len(table.rows), -1, np.int32)  # -1 asks for no scores.
        self._most_pages = table.most_pages
        self._first_token = table.first_token
        self._long_rope_offset = long_rope_offset
        self._vocab = vocab
        self._lookback = lookback

    def changes(self, step: Step) -> np.ndarray | None:
        """[3, count]: slots, columns and values."""
        parts = [part for admission in step.admissions for part in self._admit(admission)]
        if step.new_pages:
            slots, groups, places, pages = np.array(step.new_pages, np.int32).T
            pages += OWN_PAGES
            self.pages[slots, groups, places] = pages
            parts.append(np.array([slots, PAGES + groups * self._most_pages + places, pages]))
        if step.new_tokens:
            slots, positions, tokens = np.array(step.new_tokens, np.int32).T
            parts.append(np.array([slots, self._first_token + positions, tokens]))
        return np.concatenate(parts, axis=1) if parts else None

    def _admit(self, admission: Admission) -> list[np.ndarray]:
        slot = admission.slot
        params = admission.params
        pages = np.array(admission.pages, np.int32) + OWN_PAGES
        self.pages[slot, :, : pages.shape[1]] = pages
        self.ks[slot] = -1 if params.logprobs is None else params.logprobs
        bias = params.logit_bias or {}
        settings = self._settings(admission)
        # Of the tokens that are computed already, penalties read all and n-grams the last few.
        skipped = 0 if settings[Setting.PENALISED] else max(admission.computed - self._lookback, 0)
        runs: dict[int, np.ndarray | list[int]] = {
            0: settings,
            STOPS: admission.early_stop_ids,
            BIAS_IDS: list(bias),
            BIAS_VALUES: np.array(list(bias.values()), np.float32).view(np.int32),
            self._first_token + skipped: admission.tokens[skipped:],
        }
        for group, own in enumerate(pages):
            runs[PAGES + group * self._most_pages] = own
        return [_run(slot, start, values) for start, values in runs.items() if len(values)]

    def _settings(self, admission: Admission) -> np.ndarray:
        params = admission.params
        row = np.zeros(len(Setting), np.int32)
        floats = row.view(np.float32)
        if params.temperature >= GREEDY_BELOW:
            floats[Setting.TEMPERATURE] = params.temperature
        floats[Setting.TOP_P] = max(params.top_p, LEAST_TOP_P)
        floats[Setting.MIN_P] = params.min_p
        floats[Setting.REPETITION] = params.repetition_penalty
        floats[Setting.FREQUENCY] = params.frequency_penalty
        floats[Setting.PRESENCE] = params.presence_penalty
        row[Setting.TOP_K] = params.top_k if 0 < params.top_k < self._vocab else 0
        row.view(np.uint32)[[Setting.KEY_HIGH, Setting.KEY_LOW]] = divmod(admission.key, 2**32)
        row[Setting.PROMPT_LENGTH] = admission.prompt_length
        row[Setting.MIN_LENGTH] = admission.prompt_length + params.min_tokens
        row[Setting.STOP_COUNT] = len(admission.early_stop_ids)
        row[Setting.BIAS_COUNT] = len(params.logit_bias or ())
        row[Setting.PENALISED] = bool(
            params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        )
        row[Setting.GUIDED] = admission.guided
        row[Setting.ADJUSTED] = row[Setting.STOP_COUNT : Setting.ADJUSTED].any()
        row[Setting.PROCESSED] = params.logprobs_mode == "processed" and params.logprobs is not None
        row[Setting.ROPE_OFFSET] = self._long_rope_offset if admission.long_rope else 0
        return row


def _run(slot: int, start: int, values: np.ndarray | list[int]) -> np.ndarray:
    """Writes to consecutive columns."""
    changes = np.empty((3, len(values)), np.int32)
    changes[0] = slot
    changes[1] = np.arange(start, start + len(values))
    changes[2] = values
    return changes
