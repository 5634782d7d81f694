"""Fill a decoder from a checkpoint: check every name and shape first, then copy in place."""

import logging
import math
import os
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from typing import Any

import psutil
import torch
from torch import Tensor

from engine.arithmetic import round_up
from engine.config import EngineConfig
from engine.errors import RequestError, StartupError
from engine.models.checkpoint.files import open_tensors
from engine.models.checkpoint.matching import Matched, match, some_of
from engine.models.checkpoint.source import find_model, find_weights
from engine.models.checkpoint.values import check_finite, check_tie
from engine.models.decoder import Decoder
from engine.models.families import read_spec
from engine.models.formats.host_table import HostTable
from engine.models.formats.plain import Plain
from engine.models.formats.sources import ALL, Coded, Source, Wide
from engine.models.parallel import Group
from engine.models.shard import Copy, Shard
from engine.progress import Progress
from engine.protocol.commands import REFUSED_ELSEWHERE
from engine.protocol.spec import ModelSpec

log = logging.getLogger("quire")
READERS = 8
CHUNK_ELEMENTS = 4 << 20
DUMMY_CHUNKS_AT_ONCE = 8
DUMMY_SPREAD = 1e-3
DUMMY_SEED = 1234


def load_weights(decoder: Decoder, config: EngineConfig) -> None:
    """Fill every weight, downloading the checkpoint if need be."""
    shard = decoder.shard
    _check_room(shard, config.model)
    if config.load_format == "dummy":
        _draw(shard)
    else:
        _copy(shard, _read(shard, config))
    if shard.device.type == "cuda":
        for table in shard.host_tables:
            table.pin()


def fill_shard(shard: Shard, tensors: Mapping[str, Tensor] | None) -> None:
    """From these tensors, which are rounded where it is quantized. None draws dummy weights."""
    if tensors is None:
        _draw(shard)
    else:
        _copy(shard, match(shard, tensors, shard.spec.quantization, complete=True))


def reload_weights(decoder: Decoder, config: EngineConfig) -> list[str]:
    """Fill every weight as at the start. After `RequestError` nothing changed."""
    shard = decoder.shard
    if config.load_format == "dummy":
        _draw(shard)
    else:
        with all_or_none(decoder.group), _naming_damage(config.model):
            matched = _read(shard, config)
        _copy(shard, matched)
    return list(shard.destinations)


def _read(shard: Shard, config: EngineConfig) -> Matched:
    tensors = open_tensors(find_weights(config.model, config.revision, config.load_format))
    matched = match(shard, tensors, shard.spec.quantization, complete=True)
    if config.quantization == "auto":
        _check_none_needs_rounding(shard, matched)
    _tell_of_widened(shard, matched)
    return matched


def update_weights(
    decoder: Decoder,
    weights: str | os.PathLike | Mapping[str, Tensor],
    hf_overrides: Mapping[str, Any] | None = None,
    *,
    written: Collection[str] = (),
) -> list[str]:
    """Copy in a whole checkpoint, or some named tensors. After `RequestError` nothing changed.

    Returns the weights' names. `written` are those that earlier buckets of this update had.
    """
    shard = decoder.shard
    if shard.device.type == "cuda":  # The tensors may come from another stream.
        torch.cuda.synchronize()
    with all_or_none(decoder.group):
        if isinstance(weights, str | os.PathLike):
            matched = _match_checkpoint(shard, str(weights), hf_overrides)
        elif isinstance(weights, Mapping) and weights:
            matched = match(shard, weights, shard.spec.quantization, complete=False)
        else:
            raise StartupError("weights must be a folder, a Hub name or a dict of named tensors")
        check_finite(shard, matched.sources)
        check_tie(shard, matched.sources, written)
    _copy(shard, matched)
    return list(matched.sources)


@contextmanager
def all_or_none(group: Group) -> Iterator[None]:
    """Ranks see other pieces and maybe other files. If one refuses, all raise `RequestError`."""
    refusal = None
    try:
        yield
    except (StartupError, RequestError) as error:
        refusal = str(error)
    if not group.minimum(int(refusal is None)):
        raise RequestError(refusal or REFUSED_ELSEWHERE, "weights")


def _match_checkpoint(shard: Shard, model: str, hf_overrides: Mapping[str, Any] | None) -> Matched:
    with _naming_damage(model):
        theirs = read_spec(find_model(model), overrides=hf_overrides)
        _check_same_model(shard.spec, theirs)
        tensors = open_tensors(find_weights(model))
        described = (theirs if theirs.quantization.origin else shard.spec).quantization
        return match(shard, tensors, described, complete=True)


@contextmanager
def _naming_damage(model: str) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # Nothing is copied yet, so no damaged file need end the engine.
        raise StartupError(f"can't read {model}: {error!r:.300}") from error


def _check_none_needs_rounding(shard: Shard, matched: Matched) -> None:
    formats = {
        name: copy.target.name
        for name, source in matched.sources.items()
        for copy in shard.destinations[name].copies
        if isinstance(source, Wide) and not copy.target.is_wide
    }
    if formats:
        kind = min(formats.values())
        other_way = ", or set quantization 'fp8' to convert them" if kind == "fp8" else ""
        raise StartupError(
            f"the checkpoint leaves {some_of(formats)} out of {kind.upper()}; "
            f"list them as unquantized in {shard.spec.quantization.origin}{other_way}"
        )


def _tell_of_widened(shard: Shard, matched: Matched) -> None:
    widened = {
        name
        for name, source in matched.sources.items()
        for copy in shard.destinations[name].copies
        if isinstance(source, Coded) and copy.target.is_wide
    }
    if widened and shard.group.rank == 0:
        log.warning("These quantized weights are held in %s: %s", shard.dtype, some_of(widened))


def _check_room(shard: Shard, model: str) -> None:
    """A CPU grants memory that it lacks, and kills some process once that is written to."""
    needed = sum(tensor.nbytes for tensor in shard.tensors if tensor.is_cpu)
    if needed > (free := psutil.virtual_memory().available):
        narrower = " or dtype 'bfloat16'" if shard.dtype == torch.float32 else ""
        raise StartupError(
            f"the weights of {model} take {needed / 2**30:.1f} GiB of host memory and "
            f"{free / 2**30:.1f} GiB is free; use a smaller model{narrower}"
        )


def _check_same_model(ours: ModelSpec, theirs: ModelSpec) -> None:
    theirs = replace(theirs, quantization=ours.quantization, checkpoint_dtype=ours.checkpoint_dtype)
    theirs = replace(theirs, has_head=ours.has_head)  # Its tensors tell.
    ours = ours.placing_experts(whole=False)
    if changed := dict.fromkeys(_differences("model", ours, theirs)):
        raise StartupError(f"the new config.json differs in {', '.join(changed)}; restart instead")


def _differences(name: str, ours: Any, theirs: Any) -> Iterator[str]:
    """The innermost fields in which two specs differ."""
    if is_dataclass(ours) and type(ours) is type(theirs):
        for inner in (field.name for field in fields(ours)):
            yield from _differences(inner, getattr(ours, inner), getattr(theirs, inner))
    elif isinstance(ours, tuple) and isinstance(theirs, tuple) and len(ours) == len(theirs):
        for pair in zip(ours, theirs, strict=True):
            yield from _differences(name, *pair)
    elif ours != theirs:
        yield name


@torch.inference_mode()
def _draw(shard: Shard) -> None:
    generator = torch.Generator(shard.device)
    for weight in shard.weights:
        generator.manual_seed(DUMMY_SEED)  # Weights that ranks repeat must be equal.
        if isinstance(weight, HostTable):  # No device has room for its values.
            weight.draw(DUMMY_SPREAD, DUMMY_SEED)
            continue
        values = torch.empty(weight.shape, device=shard.device, dtype=shard.dtype)
        values.uniform_(-DUMMY_SPREAD, DUMMY_SPREAD, generator=generator)
        values = values.flatten(0, -2) if values.ndim > 2 else values
        if weight.order is not None:  # It holds some of the columns, and may pick any.
            values = values.repeat(1, shard.group.size)
        whole = Copy(slice(0, len(values)), ALL, weight, first_row=0)
        for chunk in _cut(whole, DUMMY_CHUNKS_AT_ONCE * CHUNK_ELEMENTS):
            _fill(Wide(values), chunk)
    for name, (stored, copies) in shard.destinations.items():
        is_one = name in shard.kv_scale_names or name.endswith("scalar")
        # Biases of that size would outweigh the tokens, and send them all to the same experts.
        if is_one or name.endswith("bias"):
            for copy in copies:
                _fill(Wide(torch.full(stored.shape, float(is_one))), copy)


@torch.inference_mode()
def _copy(shard: Shard, matched: Matched) -> None:
    """Copy in chunks from several threads: one thread's page faults can't keep a disk busy."""
    for order, value in matched.orders:
        order.copy_(value)
    chunks = []
    for name, source in matched.sources.items():
        for copy in shard.destinations[name].copies:
            if _is_one_launch(source, copy):
                _fill(source, copy)
            else:
                chunks += [(source, chunk) for chunk in _cut(copy, CHUNK_ELEMENTS)]
    on_gpu = shard.device.type == "cuda"
    if on_gpu:  # The readers' stream doesn't wait for this thread's.
        torch.cuda.synchronize()
    if not chunks:
        return
    with ThreadPoolExecutor(READERS) as readers:
        copied = readers.map(lambda chunk: _fill(*chunk), chunks)
        list(Progress(copied, desc="Loading", total=len(chunks), disable=shard.group.rank > 0))
    if on_gpu:
        torch.cuda.synchronize()


def _is_one_launch(source: Source, copy: Copy) -> bool:
    """Whether it has nothing to unpack, and lies on the card already."""
    if not isinstance(source, Wide) or not isinstance(copy.target, Plain):
        return False
    return source.tensor.is_cuda and source.tensor.device == copy.target.weight.device


def _cut(copy: Copy, elements: int) -> Iterator[Copy]:
    rows, columns, target, first_row = copy
    width = target.shape[-1] if len(target.shape) > 1 else 1
    step = round_up(math.ceil(elements / width), target.row_step)
    for start in range(rows.start, rows.stop, step):
        piece = slice(start, min(start + step, rows.stop))
        yield Copy(piece, columns, target, first_row + start - rows.start)


@torch.inference_mode()
def _fill(source: Source, copy: Copy) -> None:
    copy.target.fill(copy.first_row, source, copy.rows, copy.columns)
