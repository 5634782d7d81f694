"""Looks at the values of new weights. One NaN among them would fail every request after it."""

from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor

from engine.errors import StartupError
from engine.kernels.packed import FP8
from engine.models.formats.sources import Source, Wide
from engine.models.shard import Copy, Shard

NAN_BYTE = 0xFF  # In FP8, and in the bytes that are MXFP4's scales.
POSITIVE_NAN_BYTE = 0x7F  # In FP8.


def check_finite(shard: Shard, sources: Mapping[str, Source]) -> None:
    """Of this rank's pieces. A GPU is waited for only after all of them are launched."""
    peaks = [
        (name, peak, limit)
        for name, source in sources.items()
        for copy in shard.destinations[name].copies
        for peak, limit in _peaks(source, copy)
    ]
    for name, peak, limit in peaks:
        if not abs(float(peak)) <= limit:
            raise StartupError(f"weight {name} holds a NaN, or a value too large for its type")


def check_tie(shard: Shard, sources: Mapping[str, Source], written: Collection[str]) -> None:
    """A tied head and its embedding must agree, even if one came in an earlier bucket."""
    names = shard.spec.names
    name = f"{names.embedding}.weight"
    if not (shard.spec.tied_head and name in sources and name in written):
        return
    for rows, columns, target, first_row in shard.destinations[name].copies:
        held = target.dequantize()[first_row : first_row + rows.stop - rows.start]
        if not torch.equal(held, sources[name].values(rows, columns, held.device).to(held)):
            raise StartupError(
                f"tie_word_embeddings is set, but {names.head}.weight differs from {name}"
            )


def _peaks(source: Source, copy: Copy) -> Iterator[tuple[Tensor | float, float]]:
    """Extreme values, each with the largest size that it may have."""
    if isinstance(source, Wide):
        held = copy.target.tensors[0].dtype if copy.target.is_wide else torch.float32
        yield from _extremes(source.tensor[copy.rows][..., copy.columns], held)
        return
    yield from _extremes(source.scales, torch.float32)
    if isinstance(source.codes, Tensor):
        yield from _extremes(source.codes[copy.rows, copy.columns], torch.float32)
    yield source.global_scale or 0.0, torch.finfo(torch.float32).max


def _extremes(tensor: Tensor, held: torch.dtype) -> Iterator[tuple[Tensor | float, float]]:
    """These reductions pass a NaN on, and need no memory."""
    if not tensor.numel():
        return
    if tensor.itemsize > 1:
        yield from ((peak, torch.finfo(held).max) for peak in (tensor.amin(), tensor.amax()))
        return
    yield tensor.view(torch.uint8).amax(), NAN_BYTE - 1
    if tensor.dtype == FP8:
        yield tensor.view(torch.int8).amax().clamp(min=0), POSITIVE_NAN_BYTE - 1
