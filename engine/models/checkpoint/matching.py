"""Matches a checkpoint's tensors to a shard's weights, and names whatever doesn't fit."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from engine.errors import StartupError
from engine.models.checkpoint.layouts import WIDE_TYPES, take
from engine.models.checkpoint.names import published
from engine.models.formats.sources import Coded, Source, Stored, Wide
from engine.models.shard import Shard
from engine.protocol.quantization import Quantization

NAMES_SHOWN = 3
# Some writers save these where the model has none. They change nothing if they are zero.
IDLE_IF_ZERO = (".bias", "_zero_point")


class Matched(NamedTuple):
    """All of it is known to fit."""

    sources: dict[str, Source]  # By their names in `shard.destinations`.
    orders: list[tuple[Tensor, Tensor]]  # A reordered matrix's `order`, and its new value.


def match(
    shard: Shard, given: Mapping[str, Tensor], quantization: Quantization, *, complete: bool
) -> Matched:
    """`quantization` describes the tensors given, which the shard may hold in another way."""
    tensors = published(shard.spec, given)
    _take_constants(shard, tensors)
    sources = _take_kv_scales(shard, tensors)
    optional = () if sources else shard.kv_scale_names  # A checkpoint has them all, or none.
    for name in _candidates(shard, tensors):
        stored, copies = shard.destinations[name]
        if name in shard.kv_scale_names or not (source := take(stored, tensors, quantization)):
            continue
        sources[name] = source
        for copy in copies:
            if obstacle := copy.target.obstacle(source, copy.rows, copy.columns):
                raise StartupError(f"weight {name} {obstacle}")
    unused = [
        name
        for name, tensor in tensors.items()
        if not (quantization.origin and name.endswith(IDLE_IF_ZERO)) or tensor.float().any()
    ]
    problems = []
    if unused:
        problems.append(f"the model has no use for {some_of(unused)}")
    if complete and (missing := shard.destinations.keys() - {*sources, *optional}):
        problems.append(f"the checkpoint lacks {some_of(missing)}")
    if problems:
        raise StartupError("; ".join(problems))
    return Matched(sources, _agree_on_orders(shard, sources))


def some_of(names: Collection[str]) -> str:
    hidden = len(names) - NAMES_SHOWN
    return ", ".join(sorted(names)[:NAMES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")


def _candidates(shard: Shard, tensors: Collection[str]) -> list[str]:
    """The weights that these tensors may be, or be part of. The time is that of the tensors."""
    names = (each for name in tensors for each in (name, f"{name.rpartition('.')[0]}.weight"))
    return [name for name in dict.fromkeys(names) if name in shard.destinations]


def _take_constants(shard: Shard, tensors: dict[str, Tensor]) -> None:
    for name, expected in shard.constants.items():
        if name in tensors and (found := tensors.pop(name).tolist()) != list(expected):
            raise StartupError(
                f"{name} is {found!s:.200} in the checkpoint, and config.json makes it "
                f"{list(expected)}; use the config that the checkpoint was saved with"
            )


def _take_kv_scales(shard: Shard, tensors: dict[str, Tensor]) -> dict[str, Source]:
    expected = [shard.destinations[name].stored for name in shard.kv_scale_names]
    return {
        stored.name: _kv_scale(stored, tensors.pop(stored.name))
        for stored in expected
        if stored.name in tensors
    }


def _kv_scale(stored: Stored, scale: Tensor) -> Wide:
    (kv_heads,) = stored.shape
    is_readable = scale.dtype in WIDE_TYPES and scale.numel() in (1, kv_heads)
    if not is_readable or not (scale.isfinite() & (scale > 0)).all():
        raise StartupError(
            f"{stored.name} must be a positive number, or one for each of {kv_heads} KV heads"
        )
    return Wide(scale.flatten().expand(kv_heads))


def _agree_on_orders(shard: Shard, sources: dict[str, Source]) -> list[tuple[Tensor, Tensor]]:
    """The parts of a fused product read one input, so they must order their columns alike."""
    touched = {
        copy.matrix: None
        for name in sources
        for copy in shard.destinations[name].copies
        if copy.target.order is not None
    }
    changes = []
    for target, index in touched:
        named = shard.reordered_parts[target, index]
        assert target.order is not None
        held = target.order[index]
        orders = []
        for name, (copy, *_) in named.items():
            if isinstance(source := sources.get(name), Coded):
                orders.append(source.order[copy.columns].to(held))
            elif source is None:
                orders.append(held)
        if any(not torch.equal(order, orders[0]) for order in orders):
            raise StartupError(
                f"{some_of(named)} run as one product, and must have the same g_idx; "
                "give them together"
            )
        changes += [(held, order) for order in orders[:1]]
    return changes
