"""A table with a row for each token, of which each rank holds some (vocabulary-parallel)."""

import torch
from torch import Tensor
from torch.nn import functional

from engine.models.shard import Shard


class Embedding:
    def __init__(self, shard: Shard, module: str, width: int, *, scale: float) -> None:
        self.table = shard.by_vocabulary(f"{module}.weight", width)
        self._group = shard.group
        self._first_token = shard.vocab_start
        # Gemma was trained with this scale rounded to the model's type.
        self._scale = torch.tensor(scale, dtype=shard.dtype, device="cpu").item()

    def __call__(self, tokens: Tensor) -> Tensor:
        weight = self.table.weight
        if self._group.size == 1:
            x = functional.embedding(tokens, weight)
        else:
            rows = tokens - self._first_token
            held = rows.clamp(0, len(weight) - 1)
            x = functional.embedding(held, weight)
            x.masked_fill_((held != rows)[:, None], 0)
            self._group.all_reduce(x)
        if self._scale != 1:
            x *= self._scale
        return x
