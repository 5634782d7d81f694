"""Fills a drafter: from a checkpoint of its own, or from its part of the model's."""

import torch
from torch import Tensor

from engine.errors import StartupError
from engine.models.checkpoint.files import open_tensors
from engine.models.checkpoint.source import find_weights
from engine.models.checkpoint.weights import fill_shard
from engine.models.drafters import Drafter, DraftModel, EagleHead
from engine.protocol.spec import unwrapped
from engine.protocol.speculation import DraftSpec, MtpSpec


def load_drafter(drafter: Drafter, draft: DraftSpec, load_format: str) -> None:
    tensors = None
    try:
        if load_format != "dummy":
            stored = open_tensors(find_weights(draft.model, draft.revision, load_format))
            tensors = _own(draft, stored)
        if isinstance(drafter, EagleHead):
            drafter.columns.fill(_take_ids(drafter, tensors))
        elif isinstance(drafter, DraftModel) and drafter.columns:
            drafter.columns.fill(torch.arange(draft.spec.vocab_size))
        fill_shard(drafter.shard, tensors)
    except StartupError as error:
        raise StartupError(f"can't draft with {draft.model}: {error}") from None


def _own(draft: DraftSpec, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    prefix = draft.head.prefix if isinstance(draft.head, MtpSpec) else ""
    return {
        name.replace("midlayer.", "layers.0."): tensor
        for name, tensor in stored.items()
        if unwrapped(name).startswith(prefix)
    }


def _take_ids(head: EagleHead, tensors: dict[str, Tensor] | None) -> Tensor:
    """The model's token for each of the head's. `d2t` holds the differences, and `t2d` no more."""
    size = head.spec.vocab_size
    vocab_size = head.shard.spec.vocab_size
    ids = torch.arange(size)
    if tensors is None:
        return ids
    tensors.pop("t2d", None)
    offsets = tensors.pop("d2t", torch.zeros_like(ids) if size == vocab_size else ids[:0])
    if offsets.shape == ids.shape:
        ids = ids + offsets
        if ids.min() >= 0 and ids.max() < vocab_size:
            return ids
    raise StartupError(f"d2t must lead each of its {size:,} tokens to one of the model's")
