"""Turns a step's hidden states into the sums and scores that pooling requests ask for."""

import numpy as np
import torch
from torch import Tensor

from engine.kernels.staging import Staging
from engine.models.decoder import Decoder
from engine.protocol.steps import Step
from engine.runtime.vocabulary import pick

VERDICTS_AT_ONCE = 64  # Each takes a row of logits.


class Pooler:
    def __init__(self, decoder: Decoder, hidden: Tensor, verdict_ids: tuple[int, ...]) -> None:
        self._decoder = decoder
        self._hidden = hidden
        self._verdict_ids = torch.tensor(verdict_ids, dtype=torch.int64, device=hidden.device)

    def stage(self, step: Step, first_tokens: np.ndarray, staging: Staging) -> Tensor:
        """Where each pooling begins among the batch's tokens."""
        return staging.put(np.array(_firsts(step, first_tokens)))

    def pool(self, step: Step, first_tokens: np.ndarray, firsts: Tensor) -> Tensor:
        """[poolings, values], on its way to the host. Float64 hides where a prompt was cut."""
        values = self._read(self._hidden.index_select(0, firsts)).double()
        places = zip(step.poolings, _firsts(step, first_tokens), strict=True)
        for index, (pooling, first) in enumerate(places):
            if pooling.count == 1 and not pooling.by_position:
                continue
            states = self._hidden[first : first + pooling.count]
            if pooling.by_position:
                weights = pooling.start + 1 + torch.arange(pooling.count, device=states.device)
                states = states * weights.float()[:, None]
            torch.sum(states, dim=0, dtype=torch.float64, out=values[index])
        return values.to("cpu", non_blocking=True)

    def _read(self, states: Tensor) -> Tensor:
        """A reranker's logits, and else the hidden states themselves."""
        decoder = self._decoder
        if decoder.classifier is not None:
            return (states.double() * decoder.classifier).sum(1, keepdim=True)
        if not len(self._verdict_ids):
            return states
        verdicts = []
        for part in states.split(VERDICTS_AT_ONCE):
            logits = part.new_empty(len(part), decoder.shard.vocab_rows, dtype=torch.float32)
            decoder.logits(part, logits)
            verdicts.append(pick(logits, self._verdict_ids.expand(len(part), -1), decoder.group))
        return torch.cat(verdicts)


def _firsts(step: Step, first_tokens: np.ndarray) -> list[int]:
    return [first_tokens[each.row] + each.start - step.starts[each.row] for each in step.poolings]
