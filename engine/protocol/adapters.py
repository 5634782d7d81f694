"""LoRA adapters as they travel: a front end reads one once, and hands it on without its files."""

from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

NO_ADAPTER = 0  # The number of the base model, where adapters go by number.


class Factor(NamedTuple):
    """A matrix in the type that it was saved in, which numpy may lack."""

    dtype: str  # As torch names it.
    shape: tuple[int, ...]
    data: np.ndarray  # uint8


class LowRank(NamedTuple):
    """A module's output gains `scale * x @ down.T @ up.T`."""

    down: Factor  # [rank, inputs]: PEFT's A
    up: Factor  # [outputs, rank]: PEFT's B
    scale: float


AdapterWeights = dict[str, LowRank]  # By module, as the adapter's file names it.


class AdapterCard(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    id: int | None = None  # vLLM's `lora_int_id`. An engine numbers one that comes without.
    path: str = ""  # As it was given. Empty for tensors.
    digest: str  # Of its weights and scales, so equal wherever it computes the same.


@dataclass(frozen=True)
class Adapter:
    card: AdapterCard
    weights: AdapterWeights


class Roster(msgspec.Struct, frozen=True, tag=True):
    """The adapters that requests can name."""

    cards: list[AdapterCard]
